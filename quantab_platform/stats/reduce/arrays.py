"""The reducer for events held in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.metric import Metric
from quantab_platform.errors import InputError
from quantab_platform.stats.options import FAILED
from quantab_platform.stats.reduce import cells, user_codes
from quantab_platform.stats.reduce.arm_columns import ArmColumns
from quantab_platform.stats.reduce.cells import Dimension, Dimensions, Placed
from quantab_platform.stats.reduce.covariates import (
    ArrayCovariates,
    residuals_about_mean,
    residuals_at_levels,
)
from quantab_platform.stats.reduce.distribution import Distribution, pooled_quantiles, scaled
from quantab_platform.stats.reduce.ordering import Weighted, distribution, selected
from quantab_platform.stats.reduce.passes import for_both, marked
from quantab_platform.stats.reduce.protocol import (
    Activity,
    Cells,
    CellTable,
    Covariates,
    Floats,
    MeanHistory,
    MeanMoments,
    Moments,
    Numbers,
    Pair,
    Score,
    UserCounts,
    ValueWindow,
    counted,
)
from quantab_platform.stats.reduce.repeats import common_values
from quantab_platform.stats.reduce.user_codes import Codes, Ids
from quantab_platform.stats.sample import Sample

T = TypeVar("T")

# So many quantiles, found one by one, cost about as much as a distribution that has them all.
_MOST_SELECTIONS = 4


@dataclass(frozen=True)
class ArmHistory:
    """An arm's events from before each user's entry, under the arm's own user codes.

    `tenure` gives each code's time since entry, in any unit that both arms share. None means equal times.
    """

    users: Codes
    values: Floats
    tenure: NDArray[Any] | None = None


@dataclass(frozen=True)
class ArmData:
    """An arm's events, taken on trust: finite values, and codes from 0 to `size` − 1.

    With `history`, the codes must be those of all exposed users, whether or not they sent an event since.
    """

    users: Codes
    values: Floats
    size: int
    history: ArmHistory | None = None
    dimensions: Dimensions = field(default_factory=dict)
    counts: NDArray[Any] | None = None
    """Each code's number of events, if that is known already."""
    activity: Activity | None = None
    """The tally of `counts`, if that is known too."""


class ArrayReducer:
    """Answers a `Reducer`'s questions with NumPy. Ask one instance about every statistic, to share work."""

    def __init__(self, control: ArmData, treatment: ArmData, *, cap: float | None = None) -> None:
        self.data, self._cap = (control, treatment), cap
        self._events = len(control.values) + len(treatment.values)
        self._arms = for_both(lambda arm: self._columns(self.data[arm], arm), self._events)
        self._sorted: Pair[Distribution] | None = None
        self._thinned: dict[tuple[int | None, int | None], ArrayReducer] = {}
        self._selections = 0
        self._places: dict[tuple[str, ...], tuple[list[tuple[str, ...]], Pair[Placed]]] = {}
        self._tables: dict[tuple[tuple[str, ...], Score], CellTable] = {}
        self._reweighted: dict[tuple[tuple[str, ...], bytes], Pair[Distribution]] = {}

    @classmethod
    def from_samples(cls, control: Sample, treatment: Sample, *, cap: float | None = None) -> Self:
        samples = (control, treatment)
        for name, sample in zip(("control", "treatment"), samples, strict=True):
            if not isinstance(sample, Sample):
                raise InputError(f"{name} must be a Sample(users, values); got {type(sample).__name__}.")
        encoded = for_both(lambda arm: encode(samples[arm]), len(control) + len(treatment))
        reducer = cls(encoded[0][0], encoded[1][0], cap=cap)
        used = [arm.counts > 0 for arm in reducer._arms]
        if both := user_codes.shared((encoded[0][1], encoded[1][1]), (used[0], used[1])):
            raise InputError(
                f"{len(both):,} user id(s) are in both arms, such as {min(both)!r}. Remove users who "
                "saw both variants; or, if each arm numbers its own users, make the ids distinct."
            )
        return reducer

    def activity(self) -> Pair[Activity]:
        return self._arms[0].activity, self._arms[1].activity

    def quantiles(self, levels: Pair[Numbers], step: float = 0.0) -> Pair[Floats]:
        if self._selects(step):
            control, treatment = self._each(lambda arm, index: selected([arm.values], levels[index]))
            if control is not None and treatment is not None:
                return control, treatment
        parts = self._distributions()
        events = 0 if parts[0].is_open_at(levels[0]) or parts[1].is_open_at(levels[1]) else self._events
        return for_both(lambda arm: parts[arm].quantiles(levels[arm], step), events)

    def pooled_quantiles(self, levels: Numbers, step: float = 0.0) -> Floats:
        found = selected([arm.values for arm in self._arms], levels) if self._selects(step) else None
        return pooled_quantiles(self._distributions(), levels, step) if found is None else found

    def common_values(self, low: float, high: float, *, origin: float, width: float, least: int) -> Cells:
        self._distributions()  # Made side by side here, and not in turn there.
        return common_values(self._arms, low, high, origin, width, least)

    def moments(self, thresholds: Pair[Numbers], level: float, step: float = 0.0) -> Pair[Moments]:
        return self._each(lambda arm, i: arm.moments(np.asarray(thresholds[i], np.float64), level, step))

    def mean_moments(self) -> Pair[MeanMoments]:
        return self._each(lambda arm, _: arm.mean_moments())

    def user_counts(self, thresholds: Pair[Numbers]) -> Pair[UserCounts]:
        def count(arm: ArmColumns, index: int) -> UserCounts:
            sides = [
                (np.count_nonzero(below), np.count_nonzero(below < arm.counts))
                for below in map(arm.at_or_below, thresholds[index])
            ]
            return UserCounts(*np.array(sides, np.int64).reshape(-1, 2).T)

        return self._each(count)

    def window(self, bounds: Pair[tuple[float, float]]) -> Pair[ValueWindow]:
        return self._each(lambda arm, index: arm.window(*bounds[index]))

    def thinned(self, limit: int | None, past_limit: int | None = None) -> "ArrayReducer":
        def thin(arm: ArmColumns, index: int) -> ArmData:
            data = self.data[index]
            if limit is not None:
                labels = (column.codes for column in data.dimensions.values())
                users, values, *codes = marked(arm.kept(limit), data.users, data.values, *labels)
                dimensions = {
                    name: Dimension(column.names, own)
                    for (name, column), own in zip(data.dimensions.items(), codes, strict=True)
                }
                activity = arm.activity.thinned(limit)
                counts = np.empty(data.size, np.min_scalar_type(activity.busiest))
                np.minimum(arm.counts, activity.busiest, out=counts, casting="unsafe")
                data = ArmData(users, values, data.size, data.history, dimensions, counts, activity)
            if past_limit is not None and data.history and self._past:
                past = data.history
                users, values = marked(self._past[index].kept(past_limit), past.users, past.values)
                data = replace(data, history=replace(past, users=users, values=values))
            return data

        if (limit, past_limit) not in self._thinned:
            self._thinned[limit, past_limit] = ArrayReducer(*self._each(thin), cap=self._cap)
        return self._thinned[limit, past_limit]

    def past_activity(self) -> Pair[Activity] | None:
        return self._past and (self._past[0].activity, self._past[1].activity)

    def covariates(self, levels: Numbers) -> Covariates | None:
        return self._past and self._described(residuals_at_levels(self._past, levels))

    def mean_history(self) -> MeanHistory | None:
        return self.mean_covariate.mean_history() if self.mean_covariate else None

    @cached_property
    def mean_covariate(self) -> ArrayCovariates | None:
        if self._past is None:
            return None
        control, treatment = residuals_about_mean(self._past)
        return self._described((control[None], treatment[None]))

    def _described(self, rows: Pair[Floats]) -> ArrayCovariates:
        control, treatment = (data.history.tenure if data.history else None for data in self.data)
        return ArrayCovariates(self._arms, rows, (control, treatment))

    @property
    def dimensions(self) -> list[str]:
        return [name for name in self.data[0].dimensions if name in self.data[1].dimensions]

    def cells(self, dimensions: Sequence[str], score: Score) -> CellTable:
        names = tuple(dimensions)
        if (names, score) not in self._tables:
            labels, placed = self._placed(names)
            thresholds = score.thresholds or (None, None)
            totals = self._each(lambda arm, i: placed[i].totals(arm, thresholds[i], score.step))
            events = np.array([arm.events for arm in placed])
            self._tables[names, score] = CellTable(names, labels, events, np.array(totals))
        return self._tables[names, score]

    def cell_moments(
        self, table: CellTable, score: Score, slopes: Floats, offsets: Floats
    ) -> Pair[MeanMoments]:
        def answer(columns: ArmColumns, arm: int) -> MeanMoments:
            def terms(chunk: slice) -> Floats:
                places, scores = placed[arm].places[chunk].astype(np.intp), columns.values[chunk]
                if score.thresholds is not None:
                    scores = counted(scores, score.thresholds[arm], score.step)
                found: Floats = slopes[arm].take(places) * scores - offsets[arm].take(places)
                return found

            return columns.moments_of(terms)

        _, placed = self._placed(table.dimensions)
        return self._each(answer)

    def reweighted(self, table: CellTable, weights: Floats) -> Pair[Distribution]:
        def answer(columns: ArmColumns, arm: int) -> Distribution:
            own = scaled(weights[arm], weights[arm] @ table.events[arm], len(columns.values))
            return distribution(Weighted(columns.values, placed[arm].places, own))

        _, placed = self._placed(table.dimensions)
        # Only the latest is kept, which serves every statistic of a like-for-like metric.
        if (key := (table.dimensions, weights.tobytes())) not in self._reweighted:
            self._reweighted.clear()
            self._reweighted[key] = self._each(answer)
        return self._reweighted[key]

    def _placed(self, names: tuple[str, ...]) -> tuple[list[tuple[str, ...]], Pair[Placed]]:
        def column(data: ArmData, name: str) -> Dimension:
            return data.dimensions.get(name) or Dimension([""], np.zeros(len(data.values), np.uint8))

        if names not in self._places:
            control, treatment = ([column(data, name) for name in names] for data in self.data)
            self._places[names] = cells.place((control, treatment))
        return self._places[names]

    @cached_property
    def _past(self) -> Pair[ArmColumns] | None:
        control, treatment = (data.history for data in self.data)
        if control is None or treatment is None or not (len(control.values) and len(treatment.values)):
            return None
        return for_both(lambda arm: self._columns((control, treatment)[arm], arm), self._events)

    def _columns(self, data: ArmData | ArmHistory, arm: int) -> ArmColumns:
        values = data.values if self._cap is None else np.minimum(data.values, self._cap)
        known = (data.counts, data.activity) if isinstance(data, ArmData) else (None, None)
        return ArmColumns(data.users, values, self.data[arm].size, *known)

    def _selects(self, step: float) -> bool:
        """Say whether to try a question alone. Once events are thinned, little is asked of the whole."""
        self._selections += 1
        return (
            bool(self._thinned) and self._sorted is None and not step and self._selections <= _MOST_SELECTIONS
        )

    def _distributions(self) -> Pair[Distribution]:
        if self._sorted is None:
            self._sorted = self._each(lambda arm, _: arm.distribution)
        return self._sorted

    def _each(self, work: Callable[[ArmColumns, int], T]) -> Pair[T]:
        return for_both(lambda arm: work(self._arms[arm], arm), self._events)


class Undivided(ArrayReducer):
    """A reducer whose control is all of the data."""

    def __init__(self, data: ArmData) -> None:
        super().__init__(data, ArmData(data.users[:0], data.values[:0], 0))

    @property
    def columns(self) -> ArmColumns:
        return self._arms[0]

    @cached_property
    def _past(self) -> Pair[ArmColumns] | None:
        history = self.data[0].history
        if history is None or not len(history.values):
            return None
        return ArmColumns(history.users, history.values, self.columns.size), self._arms[1]


def subset(data: ArmData, chosen: NDArray[np.bool_]) -> ArmData:
    """Give the data of the users whose codes are marked, under new codes."""
    codes = chosen.cumsum(dtype=np.int32) - 1

    def rows_of(source: ArmData | ArmHistory) -> NDArray[np.intp]:
        return np.flatnonzero(chosen.take(source.users))

    def events(source: ArmData | ArmHistory, rows: NDArray[np.intp]) -> tuple[Codes, Floats]:
        return codes.take(source.users.take(rows)), source.values.take(rows)

    history, rows = data.history, rows_of(data)
    if history is not None:
        tenure = None if history.tenure is None else history.tenure[chosen]
        history = ArmHistory(*events(history, rows_of(history)), tenure)
    return ArmData(*events(data, rows), int(chosen.sum()), history, cells.take(data.dimensions, rows))


def per_user(metric: Metric, users: Codes, values: Floats, size: int) -> Floats:
    """Each user's value of a per-user metric, before its own cap."""
    if metric.per_user != "sum":
        counts = np.bincount(users, minlength=size)
        return (counts > 0 if metric.per_user == "any" else counts).astype(np.float64)
    capped = values if metric.event_cap is None else np.minimum(values, metric.event_cap)
    return np.asarray(np.bincount(users, capped, size), np.float64).clip(-FAILED, FAILED)


def encode(sample: Sample) -> tuple[ArmData, Ids]:
    """Give a sample's data under user codes, and the id of each code."""
    dimensions = sample.dimensions
    if sample.history is None:
        encoded = user_codes.encode(sample.users)
        return ArmData(encoded.codes, sample.values, len(encoded.labels), None, dimensions), encoded.labels
    encoded = user_codes.encode(user_codes.joined(sample.users, sample.history.users))
    used = np.bincount(encoded.codes, minlength=len(encoded.labels)) > 0
    codes = (np.cumsum(used, dtype=np.int32) - 1)[encoded.codes]
    history = ArmHistory(codes[len(sample) :], sample.history.values)
    data = ArmData(codes[: len(sample)], sample.values, int(used.sum()), history, dimensions)
    return data, user_codes.listed(encoded.labels)[used]
