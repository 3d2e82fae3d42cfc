"""What an analysis may ask about an experiment's data, wherever that data lives.

Both sources apply the same rules. A user enters at their first exposure in the window. Those exposed to two
variants, or to an undeclared one, are left out. An event counts from its user's entry, less the lookback,
until the window's end. Nothing counts during a pause.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from quantab_platform.domain.metric import Metric
from quantab_platform.stats.low_values import LowValues
from quantab_platform.stats.planning.replay import Past
from quantab_platform.stats.reduce.arrays import ArmData
from quantab_platform.stats.reduce.protocol import Ints, Reducer

T = TypeVar("T")

# The segment of the events that lack a dimension. `where` matches them with the same empty text.
NOT_SET = ""
MAX_UNKNOWN_VARIANTS = 20
MINUTE_US = 60_000_000
# An event dated further ahead than this comes from a wrong clock, and says nothing of the feed.
CLOCK_SLACK_US = 5 * MINUTE_US
_MAX_BUCKETS = 32
# The share of entries at each end that may be misdated, and how much narrower buckets must get to be redrawn.
_STRAYS, _FINER = 0.05, 8
_WITNESSES = 5


@dataclass(frozen=True, kw_only=True)
class Exposed:
    """Who entered the experiment.

    Attributes:
        users: Those who count, for every declared variant.
        entries: The same users by time of entry: a row for each bucket with any, a column a variant.
        entry_starts_us: When each of those buckets begins.
        multiple: Users exposed to more than one variant, declared or not.
        unknown: Users exposed to each undeclared variant, for the commonest of those.
        missing_id: Exposures in the window that lack the id which the experiment randomizes.
        dropped: Exposures with a missing_variant or an unusable_time, which only a warehouse can hold.
        first_us, newest_us: The first and last exposure in the window that has that id.
        opened_us: When users began to enter in numbers, which a few misdated ones cannot move.
        after_stop, newest_after_stop_us: Exposures to anything but control, from the experiment's stop on.
    """

    users: Mapping[str, int]
    entries: Sequence[Sequence[int]] = ()
    entry_starts_us: Sequence[int] = ()
    multiple: int = 0
    unknown: Mapping[str, int] = field(default_factory=dict)
    missing_id: int = 0
    dropped: Mapping[str, int] = field(default_factory=dict)
    first_us: int | None = None
    newest_us: int | None = None
    opened_us: int | None = None
    after_stop: int = 0
    newest_after_stop_us: int | None = None


@dataclass(frozen=True, kw_only=True)
class Presence(LowValues):
    """One arm's measured users: when each was last seen, and how many sent a value that may be a failure.

    Attributes:
        last_us, users: For each minute in which some were last seen, in order: its latest time, and how many.
    """

    measured: int
    last_us: Ints
    users: Ints

    def since(self, start_us: int) -> int:
        """The users seen from the start of a minute on."""
        return int(self.users[self.last_us >= start_us].sum())

    @property
    def fresh_us(self) -> int | None:
        """The latest time since which several users have been seen, so that no one of them can set it."""
        seen = self.users[::-1].cumsum()
        if not len(seen):
            return None
        return int(self.last_us[::-1][seen.searchsorted(min(_WITNESSES, seen[-1] / 10))])


@dataclass(frozen=True, kw_only=True)
class EventCounts:
    """What became of one metric's events. `users`, `events` and `capped` have every declared variant.

    `dropped` has the first reason that fits each event: outside_window, missing_id, not_exposed,
    excluded_user, before_exposure, paused, after_window. The fortnight before the window is read for history,
    so it is not outside_window. A source may leave out a reason that it cannot count cheaply. `exposed` is
    from the same read as `users`, since a source may grow between two.
    """

    exposed: Mapping[str, int]
    users: Mapping[str, int]
    events: Mapping[str, int]
    capped: Mapping[str, int]
    dropped: Mapping[str, int]
    presence: Mapping[str, Presence]

    @property
    def newest_us(self) -> int | None:
        """The newest event that counts, unless it is dated ahead."""
        return max((int(arm.last_us[-1]) for arm in self.presence.values() if len(arm.last_us)), default=None)


class Events(Protocol):
    """One metric's events that count: filtered by its `where`, with its failures and its `cap` applied.

    The reducers and samples of a per-user metric have one value for each exposed user. Its counts are of the
    events.
    """

    @property
    def presence(self) -> Mapping[str, Presence]: ...

    def counts(self) -> EventCounts: ...

    def reduce(self, treatment: str, work: Callable[[Reducer], T]) -> T:
        """Run `work` on control against one treatment. It is pure, so it may be run more than once."""

    def sample(self, variant: str) -> tuple[ArmData, float]:
        """One arm as `reduce` sees it, for an A/A check, and the share of its users that were taken."""

    def one_user_in(self, stride: int) -> Past:
        """The single events of every variant, for one user in a power of two."""

    def during(self, start_us: int, end_us: int) -> "Events":
        """The events from one time and before another, with no history.

        For a per-user metric, they are those of the users who entered in that time.
        """

    def segments(self, dimensions: Sequence[str], limit: int) -> tuple[dict[tuple[str, ...], "Events"], int]:
        """The `limit` combinations of values with most events, largest first, and how many there are."""


class Evidence(Protocol):
    """One window of one experiment. What it gives must not be used after it is closed."""

    def exposed(self) -> Exposed: ...

    def events(self, metric: Metric) -> Events: ...

    def provenance(self) -> Mapping[str, Any]:
        """Where the data was read from, for the record. Asked last."""


def tenure_end_us(presence: Iterable[Presence]) -> int | None:
    """Until when users have been in the experiment, which scales their history."""
    fresh_us = max(filter(None, (arm.fresh_us for arm in presence)), default=None)
    # The extra second gives a weight to users whose events all came at the moment of their entry.
    return fresh_us and fresh_us + 1_000_000


def bucketed(
    tally: Callable[[int], tuple[Ints, Ints]], first_us: int, last_us: int
) -> tuple[Ints, Ints, int | None]:
    """Buckets that suit the bulk of the entries: their starts, their entries by arm, and when it began.

    `tally` takes a width, and gives the start of each bucket that has users, with a row of them by arm.
    """
    width = _bucket_us(first_us, last_us)
    while True:
        starts, table = tally(width)
        if not len(starts):
            return starts, table, None
        entered = table.sum(axis=1).cumsum()
        strays = min(max(_STRAYS * entered[-1], 2), entered[-1] // 4)
        first, last = starts[entered.searchsorted([strays + 0.5, entered[-1] - strays])].tolist()
        if (finer := _bucket_us(first, last + width - 1)) * _FINER > width:
            return starts, table, max(first, first_us)
        width = finer


def _bucket_us(first_us: int, last_us: int) -> int:
    """The width of the entry buckets, counted from the epoch: a power of two in seconds, so they stay put."""
    return 1_000_000 << ((last_us - first_us) // (1_000_000 * _MAX_BUCKETS)).bit_length()
