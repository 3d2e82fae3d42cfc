"""What an analysis may ask about an experiment's data, wherever that data lives.

Both sources apply the same rules. A user enters at their first exposure in the window. Those exposed to two
variants, or to an undeclared one, are left out. An event counts from its user's entry, less the lookback,
until the window's end. Nothing counts during a pause.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from quantab_platform.domain.metric import Metric
from quantab_platform.stats.reduce.protocol import Reducer
from quantab_platform.stats.sample import Sample

T = TypeVar("T")

# The segment of the events that lack a dimension. `where` matches them with the same empty text.
NOT_SET = ""
MAX_UNKNOWN_VARIANTS = 20
_MAX_BUCKETS = 32


@dataclass(frozen=True, kw_only=True)
class Exposed:
    """Who entered the experiment.

    Attributes:
        users: Those who count, for every declared variant.
        entries: The same users by time of entry: a row for each bucket with any, a column a variant.
        multiple: Users exposed to more than one variant, declared or not.
        unknown: Users exposed to each undeclared variant, for the commonest of those.
        missing_id: Exposures in the window that lack the id which the experiment randomizes.
        first_us, newest_us: The first and last exposure in the window that has that id.
        after_stop, newest_after_stop_us: Exposures to anything but control, from the experiment's stop on.
    """

    users: Mapping[str, int]
    entries: Sequence[Sequence[int]] = ()
    multiple: int = 0
    unknown: Mapping[str, int] = field(default_factory=dict)
    missing_id: int = 0
    first_us: int | None = None
    newest_us: int | None = None
    after_stop: int = 0
    newest_after_stop_us: int | None = None


@dataclass(frozen=True, kw_only=True)
class EventCounts:
    """What became of one metric's events. `users`, `events` and `capped` have every declared variant.

    `dropped` has the first reason that fits each event: outside_window, missing_id, not_exposed,
    excluded_user, before_exposure, paused. The fortnight before the window is read for history, so it is not
    outside_window. A source may leave out a reason that it cannot count cheaply. `newest_us` is the newest
    event that counts. `exposed` is from the same read as `users`, since a source may grow between two.
    """

    exposed: Mapping[str, int]
    users: Mapping[str, int]
    events: Mapping[str, int]
    capped: Mapping[str, int]
    dropped: Mapping[str, int]
    newest_us: int | None


class Events(Protocol):
    """One metric's events that count, filtered by its `where` and lowered to its `cap`."""

    def counts(self) -> EventCounts: ...

    def reduce(self, treatment: str, work: Callable[[Reducer], T]) -> T:
        """Run `work` on control against one treatment. It is pure, so it may be run more than once."""

    def sample(self, variant: str) -> tuple[Sample, float]:
        """One arm's events, for an A/A check, and the share of the arm's users that were taken."""


class Evidence(Protocol):
    """One window of one experiment. Callers hold on to what they need, so nothing is remembered for them."""

    def exposed(self) -> Exposed: ...

    def events(self, metric: Metric) -> Events: ...

    def segments(self, metric: Metric, dimension: str, limit: int) -> tuple[dict[str, Events], int]:
        """The `limit` values with the most events, largest first, and how many values there are in all."""

    def provenance(self) -> Mapping[str, Any]:
        """Where the data was read from, for the record. Asked last."""


def bucket_us(first_us: int, last_us: int) -> int:
    """The width of the entry buckets, counted from the epoch: a power of two in seconds, so they stay put."""
    return 1_000_000 << ((last_us - first_us) // (1_000_000 * _MAX_BUCKETS)).bit_length()
