"""The questions that methods may ask of the data: reduce, then infer.

A method never scans events. It asks a `Reducer` a few batched questions with small answers, so the same
method runs on arrays in memory and on tables in a warehouse.

Notation: user i has nᵢ events, and sᵢ(t) of them count as at or below a threshold t. With `step` 0, an
event of value x counts 1 if x ≤ t. With a positive `step`, every event is spread evenly over x ± step/2,
so it counts clip((t − x)/step + 1/2, 0, 1). An arm's share at t is F(t) = Σsᵢ(t) / Σnᵢ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from quantab_platform.stats.reduce.distribution import Distribution

T = TypeVar("T")
Pair: TypeAlias = tuple[T, T]
"""Control's, then treatment's."""
Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Numbers: TypeAlias = Sequence[float] | Floats

# The floor on 1 − leverage. A user who alone fixes a coefficient cannot be predicted from the others.
LEAST_SLACK = 1e-9


def counted(values: Floats, threshold: float | Floats, step: float) -> Floats:
    """Give the part of each event that counts as at or below a threshold."""
    if step:
        return ((threshold - values) / step + 0.5).clip(0, 1)
    return (values <= threshold).astype(np.float64)


@dataclass(frozen=True)
class Activity:
    """How active an arm's users are: `counts[j]` users have `sizes[j]` events. Sizes rise from 1."""

    sizes: Ints
    counts: Ints

    @classmethod
    def of(cls, histogram: NDArray[Any]) -> Self:
        """Build from the number of users with 0 events, with 1, and so on."""
        sizes = np.flatnonzero(histogram[1:]) + 1
        return cls(sizes, histogram[sizes].astype(np.int64))

    def thinned(self, limit: int) -> "Activity":
        """Give the activity once no user has more than `limit` events."""
        sizes, starts = np.unique(np.minimum(self.sizes, min(limit, self.busiest)), return_index=True)
        return Activity(sizes, np.add.reduceat(self.counts, starts))

    @cached_property
    def users(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def events(self) -> int:
        return int(self.sizes @ self.counts)

    @cached_property
    def squares(self) -> float:
        """Σnᵢ²."""
        return self.power_sum(2)

    def power_sum(self, power: int) -> float:
        """Give the sum over users of nᵢ to a power."""
        return float(np.power(self.sizes, power, dtype=np.float64) @ self.counts)

    @property
    def busiest(self) -> int:
        return int(self.sizes[-1]) if len(self.sizes) else 0


class Sums(NamedTuple):
    """One threshold's entry in `Moments`."""

    total: float
    squares: float
    by_events: float
    largest: float = 0.0
    by_covariates: Floats = np.empty(0)


@dataclass(frozen=True)
class Moments:
    """Sums over an arm's users of rᵢ = sᵢ(t) − level·nᵢ, with one entry for each threshold t."""

    total: Floats
    """Σrᵢ, so the arm's share is level + total / events."""
    squares: Floats
    """Σrᵢ²."""
    by_events: Floats
    """Σrᵢnᵢ."""
    largest: Floats
    """The largest rᵢ²."""
    by_covariates: Floats = field(default_factory=lambda: np.empty((0, 0)))
    """Σrᵢxᵢ, with a row for each threshold. Only `Covariates.moments` gives it columns."""

    @classmethod
    def of(cls, entries: Sequence[Sums], covariates: int = 0) -> Self:
        own = np.array([(at.total, at.squares, at.by_events, at.largest) for at in entries])
        total, squares, by_events, largest = own.reshape(-1, 4).T
        products = np.array([at.by_covariates for at in entries]).reshape(len(entries), covariates)
        return cls(total, squares, by_events, largest, products)


@dataclass(frozen=True)
class MeanMoments:
    """An arm's mean over events, and sums over its users of eᵢ = (sum of the user's values) − mean·nᵢ."""

    mean: float
    squares: float
    """Σeᵢ²."""
    by_events: float
    """Σeᵢnᵢ."""
    largest: float
    """The largest eᵢ²."""
    only: float | None = None
    """The value of every event that is not 0, as in an error rate: 0 if all are, and None if they vary."""


@dataclass(frozen=True)
class UserCounts:
    """For each threshold, how many users have an event at or below it, and how many have one above it."""

    at_or_below: Ints
    above: Ints


@dataclass(frozen=True)
class Cells:
    """Narrow cells of values that hold many events, in rising order."""

    values: Floats
    """The smallest value in each cell."""
    counts: Ints


@dataclass(frozen=True)
class ValueWindow:
    """An arm's events with low ≤ value ≤ high, and just enough about its users to resample them whole.

    Users are listed by kind. Those of one kind have the same number of events, the same number below
    `low`, and the same values inside the window, so they are interchangeable. Every user with an event
    belongs to one kind. A reducer must merge users who have nothing inside the window, and should merge
    the others, since ties would otherwise make the answer as large as the data.
    """

    events: Ints
    """By kind: nᵢ."""
    below: Ints
    """By kind: the events with value < low."""
    copies: Ints
    """By kind: how many such users there are."""
    values: Floats
    """The events inside the window of one user of each kind, in rising order."""
    kinds: Ints
    """For each of `values`, the index of its kind."""

    def at_or_below(self, threshold: float, step: float = 0.0) -> Floats:
        """Give sᵢ for each kind. The window must hold the threshold ± half a step."""
        inside = np.bincount(self.kinds, counted(self.values, threshold, step), len(self.events))
        return np.add(self.below, inside, dtype=np.float64)

    def residuals(self, threshold: float, level: float, step: float) -> Floats:
        """Give rᵢ = sᵢ − level·nᵢ for each kind."""
        return self.at_or_below(threshold, step) - level * self.events

    def sides(self, threshold: float, copies: Ints) -> tuple[int, int]:
        """Among `copies` of each kind, count the users with an event at or below a threshold, then above."""
        below = self.at_or_below(threshold)
        return int(copies @ (below > 0)), int(copies @ (below < self.events))


class Reducer(Protocol):
    """One metric's events for control and one treatment. No user is in both arms.

    Every answer is exact to rounding, and describes the same events: an implementation over a growing
    table must pin what it reads. Values are finite, and already lowered to the metric's cap. Levels and
    thresholds come in any order, may repeat and may be empty; answers are in the order asked. An arm
    without events is only ever asked about none. Callers repeat questions, `activity` above all, so an
    implementation for which they are dear should remember its answers.
    """

    def activity(self) -> Pair[Activity]:
        """Count each arm's users by their number of events."""

    def quantiles(self, levels: Pair[Numbers], step: float = 0.0) -> Pair[Floats]:
        """For each arm and each of its levels p in [0, 1], find the smallest t with F(t) ≥ p.

        With `step` 0 that is the event of rank `distribution.ranks(p, events)`, and `numpy_quantiles`
        interpolates between two of those. With a step, it lies within step/2 of that
        event, and depends only on events within one step of it; `distribution.Distribution` finds it
        from their distinct values and counts.
        """

    def pooled_quantiles(self, levels: Numbers, step: float = 0.0) -> Floats:
        """Do as `quantiles` does, for both arms' events together."""

    def common_values(self, low: float, high: float, *, origin: float, width: float, least: int) -> Cells:
        """Find repeated values among both arms' events with low ≤ value ≤ high, which may be infinite.

        An event belongs to the cell floor((value − origin) / width), computed in double precision. Give
        the cells that hold at least `least` of those events.
        """

    def moments(self, thresholds: Pair[Numbers], level: float, step: float = 0.0) -> Pair[Moments]:
        """Sum each arm's per-user residuals at each of its thresholds: a few dozen at most, as a rule."""

    def mean_moments(self) -> Pair[MeanMoments]:
        """Sum each arm's per-user residuals about its mean. An arm without events gives zeros."""

    def user_counts(self, thresholds: Pair[Numbers]) -> Pair[UserCounts]:
        """Count each arm's users with an event on either side of each of its thresholds."""

    def window(self, bounds: Pair[tuple[float, float]]) -> Pair[ValueWindow]:
        """Fetch each arm's events between its (low, high), both included. Either may be infinite."""

    def thinned(self, limit: int | None, past_limit: int | None = None) -> "Reducer":
        """Return a reducer in which no user has more than `limit` events, or `past_limit` in history.

        A user with n > limit events keeps evenly spaced ones: ranked from 1 by value, the j-th stays if
        (2·j·limit + n) // (2n) > (2·(j − 1)·limit + n) // (2n).
        """


@dataclass(frozen=True)
class CovariateSums:
    """Sums over all of an arm's exposed users of their covariates xᵢ, which add to zero over both arms."""

    users: int
    total: Floats
    """Σxᵢ."""
    by_events: Floats
    """Σxᵢnᵢ."""
    gram: Floats
    """Σxᵢxᵢᵀ."""

    def less(self, mean: Floats, events: int) -> "CovariateSums":
        """Give the sums of xᵢ − mean, for an arm with so many events."""
        total = self.total - self.users * mean
        gram = self.gram - np.outer(self.total, mean) - np.outer(mean, total)
        return CovariateSums(self.users, total, self.by_events - events * mean, gram)


@dataclass(frozen=True)
class MeanHistory:
    """One covariate for a mean: a user's Σ(value − mean) before entry, times their time since entry."""

    sums: Pair[CovariateSums]
    products: Pair[float]
    """Σeᵢxᵢ, with eᵢ taken about both arms' pooled mean."""
    errors: tuple[float, float, float]
    """As `Covariates.errors`."""


class Covariates(Protocol):
    """What each user's history says about them, as a few numbers."""

    @property
    def sums(self) -> Pair[CovariateSums]: ...

    def moments(self, thresholds: Pair[Numbers], level: float, step: float) -> Pair[Moments]:
        """Do as `Reducer.moments` does, and fill `by_covariates` too."""

    def errors(self, thresholds: Pair[float], level: float, step: float) -> tuple[float, float, float]:
        """Regress both arms' rᵢ on xᵢ. Give the sum of squares before, after, and leaving each user out."""


@runtime_checkable
class WithHistory(Protocol):
    """A reducer that can also reduce variance. Implementing this is optional."""

    def past_activity(self) -> Pair[Activity] | None:
        """Do as `activity` does for the events before entry, or give None if an arm has none."""

    def covariates(self, levels: Numbers) -> Covariates | None:
        """Describe each user by their history, or give None if an arm has none.

        There is one covariate for each level: the user's residual sᵢ − F·nᵢ among the events before
        entry, at those events' pooled quantile, times the user's time since entry, less the mean of that.
        """


@runtime_checkable
class WithMeanHistory(Protocol):
    """A reducer that can also reduce the variance of a mean. Implementing this is optional."""

    def mean_history(self) -> MeanHistory | None:
        """Describe each user by their history, or give None if an arm has none."""


class Score(NamedTuple):
    """A number for each event: how far it counts as at or below its arm's threshold, or else its value."""

    thresholds: Pair[float] | None = None
    step: float = 0.0


MAX_CELLS = 200


@dataclass(frozen=True)
class CellTable:
    """Events by the values of some dimensions, with a row for each arm and a column for each cell.

    `labels` has the `MAX_CELLS` cells with most events, largest first. One more column holds all the others.
    """

    dimensions: tuple[str, ...]
    labels: Sequence[tuple[str, ...]]
    events: Ints
    totals: Floats
    """The sums of a `Score`."""


@runtime_checkable
class WithDimensions(Protocol):
    """A reducer that can compare like for like. Implementing this is optional."""

    @property
    def dimensions(self) -> Sequence[str]:
        """Those that the events may differ in."""

    def cells(self, dimensions: Sequence[str], score: Score) -> CellTable: ...

    def cell_moments(
        self, table: CellTable, score: Score, slopes: Floats, offsets: Floats
    ) -> Pair[MeanMoments]:
        """Do as `mean_moments` does for slope·score − offset, each given by arm and cell."""

    def reweighted(self, table: CellTable, weights: Floats) -> Pair["Distribution"]:
        """Give each arm's distribution under weights by arm and cell, scaled to its number of events."""
