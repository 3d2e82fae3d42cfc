"""Page loads and orders over time, from users who return."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from quantab_platform import History, Sample, compare
from quantab_platform.domain.metric import Metric
from quantab_platform.stats.planning.replay import Past, Reduction, Visits
from quantab_platform.stats.reduce.cells import Dimension

DAY_US = 86_400_000_000


@dataclass(frozen=True)
class Traffic:
    """Each user visits at a rate of their own, with a speed of their own.

    With `stay_days`, users come and go, `users` of them being around at any time. Otherwise all stay.
    `devices` multiply the times of equal shares of users. `bots` are slow users who send 100 events a day.
    """

    users: int = 3000
    visits_a_day: float = 0.3
    stay_days: float | None = None
    step: float = 0.0
    devices: tuple[float, ...] = (1.0,)
    bots: int = 0

    def draw(self, days, rng):
        """Each event's user, time in days and unrounded value, by user."""
        start, end = np.zeros(self.users), np.full(self.users, float(days))
        if self.stay_days:
            start = np.append(start, rng.uniform(0, days, rng.poisson(self.users * days / self.stay_days)))
            end = np.minimum(start + rng.exponential(self.stay_days, len(start)), days)
        rates = rng.exponential(self.visits_a_day, len(start))
        rates[: self.bots] = 100
        users = np.repeat(np.arange(len(start), dtype=np.int32), rng.poisson(rates * (end - start)))
        deviations = rng.normal(0, 0.55, len(start))[users] + rng.normal(0, 0.45, len(users))
        deviations += np.log(self.devices)[self.device(users).codes] + (users < self.bots)
        return users, start[users] + (end - start)[users] * rng.random(len(users)), 1400 * np.exp(deviations)

    def rounded(self, values):
        return np.round(values / self.step) * self.step if self.step else values

    def device(self, users):
        return Dimension([str(factor) for factor in self.devices], users % len(self.devices))

    def history(self, days, rng):
        users, times, values = self.draw(days, rng)
        return Past(users, microseconds(times), self.rounded(values), {"device": self.device(users)})

    def experiment(self, plan, horizon, rng):
        """Run a test as planned, with the effect that it was planned for, and history if it counts on any."""
        design, within = getattr(plan, horizon), plan.method.parameters.get("within", ())
        lead = 14 if design.variance_reduction and not within else 0
        users, times, values = self.draw(lead + design.days, rng)
        entered, treated = assign(plan, users.max() + 1, rng)
        entry = first_times(users, times, lead)
        values = self.rounded(values * (1 + design.relative * (treated[users] & (times >= lead))))
        before = (times < entry[users] - 1 / 48) & (times >= entry[users] - 14)

        def sample(members):
            rows, past = members[users] & (times >= lead), members[users] & before
            history = History(users[past], values[past]) if lead else None
            dimensions = {"device": self.device(users[rows])} if within else None
            return Sample(users[rows], values[rows], history=history, dimensions=dimensions)

        return run(plan, horizon, sample(entered & ~treated), sample(entered & treated), within=within)


@dataclass(frozen=True)
class Shop:
    """Visits that end in an order with the chance `buying`, and a metric of each user's orders."""

    traffic: Traffic
    per_user: str
    buying: float = 0.1
    window_days: float | None = None

    def draw(self, days, rng):
        """Each visit's user, time in days and amount spent."""
        users, times, _ = self.traffic.draw(days, rng)
        return users, times, rng.lognormal(3.5, 0.6, len(users)) * (rng.random(len(users)) < self.buying)

    def history(self, days, rng):
        users, times, spent = self.draw(days, rng)
        times, rows = microseconds(times), spent > 0
        window = self.window_days and timedelta(days=self.window_days)
        metric = Metric(name="orders", base="order", per_user=self.per_user, window=window)
        reduction = Reduction(metric, Visits(users, times))
        return Past(users[rows], times[rows], spent[rows], per_user=reduction)

    def experiment(self, plan, horizon, rng):
        """Run a test as planned. The variant makes orders larger, or converts users who would not have."""
        design = getattr(plan, horizon)
        lead = 14 if design.variance_reduction else 0
        users, times, spent = self.draw(lead + design.days, rng)
        entry = first_times(users, times, lead)
        entered, treated = assign(plan, len(entry), rng)
        since = times - entry[users]
        values, earlier = (
            np.bincount(users, spent * (since >= start) * (since < end))
            for start, end in [(0, self.window_days or np.inf), (-14, -1 / 48)]
        )
        values *= 1 + design.relative * treated
        if self.per_user == "any":
            swayed = treated & (rng.random(len(values)) < design.effect / (1 - design.baseline))
            values, earlier = 1.0 * ((values > 0) | swayed), 1.0 * (earlier > 0)

        def sample(arm):
            ids = np.flatnonzero(entered & (treated == arm) & np.isfinite(entry))
            return Sample(ids, values[ids], history=History(ids, earlier[ids]) if lead else None)

        return run(plan, horizon, sample(False), sample(True))


def microseconds(days):
    return (days * DAY_US).astype(np.int64)


def first_times(users, times, start):
    entry = np.full(users.max() + 1, np.inf)
    np.minimum.at(entry, users[times >= start], times[times >= start])
    return entry


def assign(plan, users, rng):
    """Who enters, and who is treated."""
    return rng.random((2, users)) < [[plan.coverage], [plan.split]]


def run(plan, horizon, *arms, **options):
    planned = plan.method.parameters["planned_events"]
    return compare(*arms, plan.statistic, horizon=horizon, planned_events=planned, **options)
