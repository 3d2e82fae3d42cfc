"""A product's traffic as it really comes, in visits and daily cycles, and what goes wrong with it."""

from dataclasses import dataclass, field, replace
from datetime import timedelta

import numpy as np

from quantab_platform.domain.times import to_us
from tests.support.data import START, add_events, add_exposures

HOUR_US = 3_600_000_000
VARIANTS = np.array(["control", "treatment"])
VISITS, PAGES = 2, 2.2


def microseconds(hours):
    return to_us(START) + (np.asarray(hours) * HOUR_US).astype(np.int64)


def moment(hours):
    return START + timedelta(hours=float(hours))


@dataclass(frozen=True)
class Production:
    """`entry` and `arm` are by user, and the rest by event. Times are hours from the experiment's start."""

    entry: np.ndarray
    arm: np.ndarray
    user: np.ndarray
    hour: np.ndarray
    value: np.ndarray
    dimensions: dict = field(default_factory=dict)

    @classmethod
    def draw(cls, rng, users, hours, *, share=0.5, history=0, cycles=False):
        """Users make a few visits of a few pages. `history` is their mean number of events before entry."""
        arrival = rng.uniform(0, hours, users)
        visitor = np.repeat(np.arange(users), rng.geometric(1 / VISITS, users))
        returning = np.r_[False, np.diff(visitor) == 0]
        visit = arrival[visitor] + returning * rng.exponential(hours / 10, len(visitor))
        if cycles:
            # Nights have a fifth of the traffic of middays, and weekends half that of weekdays.
            clock = np.arange(0, 2 * hours, 0.25)
            pace = np.cumsum((1.5 + np.sin(2 * np.pi * clock / 24)) * np.where(clock % 168 < 120, 1, 0.5))
            arrival, visit = (
                np.interp(times, pace * 2 * hours / pace[-1], clock) for times in (arrival, visit)
            )
        pages = rng.geometric(1 / PAGES, len(visit))
        user, later = (
            np.repeat(visitor, pages),
            np.arange(pages.sum()) - np.repeat(pages.cumsum() - pages, pages),
        )
        hour = np.repeat(visit, pages) + later / 60
        past = np.repeat(np.arange(users), rng.poisson(history * np.bincount(user) / (VISITS * PAGES)))
        user, hour = np.r_[user, past], np.r_[hour, arrival[past] - rng.uniform(1, 300, len(past))]
        load = 0.15 * np.sin(2 * np.pi * hour / 24) * cycles
        value = 1400 * np.exp(rng.normal(0, 0.55, users)[user] + load + rng.normal(0, 0.45, len(user)))
        return cls(arrival, (rng.random(users) < share) * 1, user, hour, value).keeping(hour < hours)

    @property
    def treated(self):
        """The events of treatment's users, from their entry on."""
        return (self.arm[self.user] == 1) & (self.hour >= self.entry[self.user])

    def slower(self, factor, where=None):
        return replace(self, value=self.value * np.where(self.treated if where is None else where, factor, 1))

    def keeping(self, rows):
        columns = {name: getattr(self, name)[rows] for name in ("user", "hour", "value")}
        return replace(self, **columns, dimensions={name: own[rows] for name, own in self.dimensions.items()})

    def with_bot(self, arm, hours, values):
        return Production(
            np.r_[self.entry, hours.min()],
            np.r_[self.arm, arm],
            np.r_[self.user, np.full(len(hours), len(self.arm))],
            np.r_[self.hour, hours],
            np.r_[self.value, values],
        )

    def with_pages(self, rng, heavy_shares):
        """One page is three times as slow as the other, and each arm has its own share of views of it."""
        heavy = rng.random(len(self.user)) < np.where(self.treated, *heavy_shares[::-1])
        pages = np.where(heavy, "/search", "/")
        return replace(self, value=self.value * np.where(heavy, 3, 1), dimensions={"page": pages})

    def abandoned(self, rng, share, beyond=3500):
        """Treatment's users leave this share of their slow loads before they are reported."""
        return self.keeping(~(self.treated & (self.value > beyond) & (rng.random(len(self.user)) < share)))

    def failing(self, rng, rates):
        """Each event is 1 at its arm's rate, and otherwise 0."""
        return replace(self, value=1.0 * (rng.random(len(self.user)) < np.where(self.treated, *rates[::-1])))

    def store_in(self, store, key="test", metric="load"):
        add_exposures(store, key, np.arange(len(self.arm)), VARIANTS[self.arm], microseconds(self.entry))
        add_events(store, metric, self.user, self.value, microseconds(self.hour), **self.dimensions)
