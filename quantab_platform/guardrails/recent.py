"""The trailing windows in which a guardrail looks for new harm, and for an arm that has gone silent."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from quantab_platform.evidence.protocol import MINUTE_US, EventCounts, Exposed, Presence
from quantab_platform.stats import health
from quantab_platform.stats.reduce.protocol import Pair
from quantab_platform.stats.ties import FEWEST_USERS

LENGTHS_US = tuple(minutes * MINUTE_US for minutes in (1440, 360, 60, 15))
# Half of the windows' alpha is spent by this age, and the other half over all the time after.
_HALF_SPENT_US = 14 * 1440 * MINUTE_US
# Ratios of treatment's share of users seen to control's: below the first it is in doubt, and below the second
# it has all but stopped.
_LOW, _SILENT = 0.5, 0.25


class RecentWindow(NamedTuple):
    """The times from `start_us` and before `end_us`, at the end of an experiment that is `age_us` old."""

    start_us: int
    end_us: int
    age_us: int

    def alpha(self, budget: float) -> float:
        """Give the level for one look, such that all looks at all windows together spend `budget`.

        A z statistic over a sliding window of length w crosses a high level about z·φ(z) times in each w,
        which is z² times its tail probability.
        """
        length = self.end_us - self.start_us
        crossings = budget / len(LENGTHS_US) * length * _HALF_SPENT_US / (_HALF_SPENT_US + self.age_us) ** 2
        return crossings / (-2 * math.log(crossings))


class Silence(NamedTuple):
    """An arm with far fewer of its `exposed` users `seen` since some time, or ever, than the other has."""

    since_us: int | None
    seen: Pair[int]
    exposed: Pair[int]
    is_breach: bool


def windows(presence: Mapping[str, Presence], exposed: Exposed, arms: Pair[str]) -> list[RecentWindow]:
    """The windows that have enough users to test. They end at the newest data that both arms have."""
    control, treatment = (presence[arm] for arm in arms)
    if control.fresh_us is None or treatment.fresh_us is None:
        return []
    # A stray late event may stretch the end a little, but never so far as to empty the shortest window.
    end_us = min(
        min(int(arm.last_us[-1]), (arm.fresh_us or 0) + LENGTHS_US[-1] // 3) for arm in (control, treatment)
    )
    return [
        window
        for window in ending(end_us, exposed)
        if min(control.since(window.start_us), treatment.since(window.start_us)) >= FEWEST_USERS
    ]


def silences(
    counts: EventCounts, exposed: Exposed, arms: Pair[str], budget: float, usual: float
) -> Iterator[Silence]:
    """Compare the arms' shares of users seen. What hits both alike, such as the night, is no harm.

    Treatment may have as little as `usual` times control's share by design.
    """
    users = (counts.exposed[arms[0]], counts.exposed[arms[1]])
    if not all(users):
        return
    measured = (counts.users[arms[0]], counts.users[arms[1]])
    p_value = health.event_coverage(users, measured)
    if _ratio(measured, users) < _LOW and p_value is not None and p_value < health.ALPHA:
        yield Silence(None, measured, users, True)
    control, treatment = (counts.presence[arm] for arm in arms)
    for window in ending(max(control.fresh_us or 0, treatment.fresh_us or 0), exposed):
        seen = (control.since(window.start_us), treatment.since(window.start_us))
        ratio = _ratio(seen, users)
        if ratio < usual * _SILENT and _chance(seen, users, usual * _LOW) < window.alpha(budget):
            yield Silence(window.start_us, seen, users, True)
        elif (
            not usual * _LOW <= ratio <= 1 / _LOW
            and _chance(seen, users, usual if ratio < 1 else 1) < health.ALPHA
        ):
            yield Silence(window.start_us, seen, users, False)


def ending(last_us: int, exposed: Exposed) -> list[RecentWindow]:
    """The windows that end with this minute. One that holds the whole experiment would add nothing."""
    end_us = (last_us // MINUTE_US + 1) * MINUTE_US
    age_us = max(end_us - (exposed.opened_us or end_us), 0)
    return [
        RecentWindow(end_us - length, end_us, age_us)
        for length in LENGTHS_US
        if end_us - length > (exposed.first_us or end_us)
    ]


def _ratio(seen: Pair[int], users: Pair[int]) -> float:
    control, treatment = seen[0] / users[0], seen[1] / users[1]
    return treatment / control if control else math.inf if treatment else 1.0


def _chance(seen: Pair[int], users: Pair[int], ratio: float) -> float:
    """Chernoff's bound on a split this uneven, if treatment's users come at `ratio` times control's rate."""
    weights, total = (users[0], ratio * users[1]), sum(seen)
    pairs = zip(seen, weights, strict=True)
    return math.exp(
        -sum(count * math.log(count / total * sum(weights) / weight) for count, weight in pairs if count)
    )
