"""How many events users send: a limit that keeps a few of them from deciding, and a test between the arms."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats import sequential
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Activity, Pair, Reducer, WithHistory
from quantab_platform.stats.results import Note

# An ordinary user has at most this multiple of the 99th percentile of events a user.
_HEADROOM = 3
# With few events the headroom shrinks towards this share of them, or a capped bot could still own the tail.
_LARGEST_SHARE = 0.005
# In a small experiment, this many users are left out of that percentile, or a bot would set its own limit.
_SUSPECTS = 3
# Stricter than an analysis, so that the note stays rare enough to be read.
_NOTE_ALPHA = 0.01
_FEWEST_USERS = 30


class Limited(NamedTuple):
    """A reducer in which `users` were thinned to `limit` events each, if there is a limit."""

    reducer: Reducer
    limit: int | None = None
    users: int = 0

    @property
    def parameters(self) -> dict[str, int]:
        return {"events_per_user_cap": self.limit, "users_capped": self.users} if self.limit else {}

    @property
    def notes(self) -> tuple[Note, ...]:
        message = (
            f"{self.users:,} very active user{'s were' if self.users != 1 else ' was'} capped at "
            f"{self.limit or 0:,} evenly spaced events, so that a few cannot decide the comparison."
        )
        return (Note("activity-capped", message),) if self.limit else ()


def limited(reducer: Reducer, statistic: Statistic, options: Options) -> Limited:
    """Thin the busiest users. The limits come from both arms together, so they favour neither."""
    setting = options.max_events_per_user
    # A share of users already counts each of them once.
    if setting == "off" or statistic.kind == "over":
        return Limited(reducer)
    arms = reducer.activity()
    limit, past_limit = _limit(arms, setting), None
    if options.variance_reduction and isinstance(reducer, WithHistory):
        past = reducer.past_activity()
        past_limit = past and _limit(past, setting)
    if not (limit or past_limit):
        return Limited(reducer)
    users = sum(int(arm.counts[arm.sizes > (limit or math.inf)].sum()) for arm in arms)
    return Limited(reducer.thinned(limit, past_limit), limit, users)


def _limit(arms: Pair[Activity], setting: int | None) -> int | None:
    """Give the limit that was set, if it bites; or an automatic one, if that removes over half of Σnᵢ²."""
    if setting is not None:
        return setting if max(arm.busiest for arm in arms) > setting else None
    sizes, counts = np.concatenate([arm.sizes for arm in arms]), np.concatenate([arm.counts for arm in arms])
    order, users = np.argsort(sizes), int(counts.sum())
    if users <= 2 * _SUSPECTS:
        return None
    rank = min(math.ceil(0.99 * users), users - _SUSPECTS)
    busy = int(sizes[order][counts[order].cumsum().searchsorted(rank)])
    kept = np.minimum(sizes, _HEADROOM * busy).astype(np.float64)
    if 2 * float(kept**2 @ counts) >= sum(arm.squares for arm in arms):
        return None
    return int(np.clip(_LARGEST_SHARE * float(kept @ counts), busy, _HEADROOM * busy))


class Pace(NamedTuple):
    """Each arm's events for each of its users, and the standard error of their difference."""

    control: float
    treatment: float
    error: float

    @classmethod
    def of(cls, arms: Pair[Activity], users: Pair[int]) -> "Pace | None":
        """`users` may include some who have no event. With few of them there is no answer."""
        if min(users) < _FEWEST_USERS:
            return None
        control, treatment = (arm.events / count for arm, count in zip(arms, users, strict=True))
        # About each arm's own mean, and pooled: a small arm seldom holds its share of the busy users.
        squares = sum(arm.squares - arm.events**2 / count for arm, count in zip(arms, users, strict=True))
        return cls(
            control, treatment, math.sqrt(max(squares, 0) / (sum(users) - 2) * sum(1 / n for n in users))
        )


def pace_notes(arms: Pair[Activity], options: Options) -> tuple[Note, ...]:
    """Give a note if the variant changed how many events a user produces."""
    pace = Pace.of(arms, (arms[0].users, arms[1].users))
    if pace is None:
        return ()
    test = replace(options, alpha=_NOTE_ALPHA, alternative="two-sided")
    critical = sequential.critical_value(test, arms[0].events + arms[1].events)
    if abs(pace.treatment - pace.control) <= critical * pace.error:
        return ()
    message = (
        f"The variant changed the events per user from {pace.control:.2f} to {pace.treatment:.2f} (z-test on "
        "users). "
    )
    if pace.treatment > pace.control:
        message += (
            "More events give each user more chances of a bad one, and can move a statistic by themselves."
        )
    else:
        message += (
            "If the missing ones are the worst, as abandoned loads are, the variant looks better than it is."
        )
    return (Note("events-per-user", message),)
