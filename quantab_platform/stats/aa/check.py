"""A/A checks: split the same users at random many times, and count the differences that a method finds."""

import math
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, cast

import numpy as np

from quantab_platform.domain.statistic import Statistic
from quantab_platform.errors import InputError
from quantab_platform.stats import activity, registry, sequential
from quantab_platform.stats.aa.batched import SplitScores, adjustment_stands
from quantab_platform.stats.aa.result import AACheck, failing_hits, rate_interval
from quantab_platform.stats.aa.splits import (
    BeyondWindowError,
    SplitReducer,
    Splitter,
    sample_users,
)
from quantab_platform.stats.compare import compare_plainly
from quantab_platform.stats.methods import history, per_arm
from quantab_platform.stats.methods.cluster_score.inversion import Search
from quantab_platform.stats.methods.cluster_score.method import cluster_score, plan_adjustment
from quantab_platform.stats.methods.independent import naive_inference
from quantab_platform.stats.methods.resampling import choose_seed
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.arrays import ArmData, ArrayReducer, Undivided
from quantab_platform.stats.reduce.protocol import Floats, Reducer
from quantab_platform.stats.results import Inference, Insufficient, Result
from quantab_platform.stats.ties import find_ties, screen

FEWEST_SPLITS, MOST_SPLITS = 20, 100_000
_BINS = 20
# In standard errors of the pooled share. A half's quantile strays by up to 4, and its density is read 4
# further out. The rare split that needs more is worked out from its events.
_REACH = 8.0
_DEFAULTS = Options()


def check(
    data: ArmData,
    statistic: str | Statistic,
    options: Options = _DEFAULTS,
    *,
    method: str | None = None,
    splits: int = 1000,
    metric: str | None = None,
) -> AACheck:
    """Measure a method's false-positive rate on random halves of these users.

    This tests the method on this data. It cannot test the product's own assignment, which a live A/A does.
    """
    if (
        isinstance(splits, bool)
        or not isinstance(splits, Integral)
        or not FEWEST_SPLITS <= splits <= MOST_SPLITS
    ):
        raise InputError(
            f"splits must be a whole number from {FEWEST_SPLITS} to {MOST_SPLITS:,}; got {splits!r}."
        )
    trials = Trials(data, statistic, options, method)
    p_values, naive = trials.p_values(splits)
    usable = ~np.isnan(p_values)
    found = replace(trials.blank(), metric=metric)
    # Splits that only just have enough data are not a fair sample of splits.
    if 2 * usable.sum() < splits:
        example = trials.compare(int(usable.argmin()))
        return replace(found, reason=f"Most splits gave no result. In one of them: {example.reason}")
    return replace(found, **_verdict(p_values[usable], naive[usable], options.alpha))


class Trials:
    """The numbered splits that one seed gives."""

    def __init__(
        self, data: ArmData, statistic: str | Statistic, options: Options, method: str | None
    ) -> None:
        self._statistic, self._options = Statistic.parse(statistic), options
        self._spec = registry.choose(self._statistic, method)
        self.seed = choose_seed(options)
        data = _capped(data, options.cap)
        # The limit on a user's events comes from both halves together, so every split has the same.
        everything = Undivided(data)
        self._limited = (
            activity.Limited(everything)
            if self._spec.independent
            else activity.limited(everything, self._statistic, options)
        )
        data = cast(ArrayReducer, self._limited.reducer).data[0]
        # No shortcut knows of cells or failures, so each split of those costs a whole comparison.
        self._in_full = bool(options.within or options.failed)
        data, self._share = sample_users(data, self.seed) if self._in_full else (data, 1.0)
        self._options = options = replace(options, max_events_per_user="off")
        self._whole, level = (
            everything if data is everything.data[0] else Undivided(data),
            self._statistic.parameter,
        )
        self._ties, self._plan, bounds = None, None, (level, level)
        if self._statistic.kind == "quantile" and len(data.values):
            self._ties = find_ties(self._whole, level, options)
            bounds = _window(self._whole, level, self._ties.step)
            if self._spec.name == "cluster-score":
                self._plan = plan_adjustment(self._whole, level, self._ties.step, options)
        self.splitter = Splitter(data, self._whole, bounds, self.seed)

    def blank(self) -> AACheck:
        """Describe the data and the method, with no verdict yet."""
        described = compare_plainly(self._whole, self._statistic, self._options, self._spec.name)
        parameters = {**described.method.parameters, **(self._ties.parameters if self._ties else {})}
        parameters |= self._limited.parameters
        if self._share < 1:
            parameters["user_sample"] = self._share
        if gain := self._plan[1] if self._plan else self._gain_of_a_mean():
            parameters["variance_reduction"] = gain
        return AACheck(
            statistic=described.statistic,
            status="insufficient-data",
            users=described.control.users,
            events=described.control.events,
            alpha=described.alpha,
            seed=self.seed,
            method=replace(described.method, parameters=parameters),
        )

    def _gain_of_a_mean(self) -> float | None:
        arms = self._whole.activity()
        wanted = self._statistic.kind == "mean" and history.is_wanted(arms, self._options)
        past = self.splitter.mean_history() if wanted else None
        gain, _ = (history.gain(arms, past.errors) if past else None) or (None, None)
        return gain

    def compare(self, split: int) -> Result:
        """Compare a split's halves in full, from their events."""
        reducer = ArrayReducer(*self.splitter.arms(split))
        return compare_plainly(reducer, self._statistic, self.options(split), self._spec.name)

    def options(self, split: int) -> Options:
        return replace(self._options, seed=self.seed + split)

    def p_values(self, splits: int) -> tuple[Floats, Floats]:
        """Give the method's p-value in each split, and the naive method's. NaN stands for none."""
        found = np.full((splits, 2), np.nan)
        if self._in_full:
            return np.array([_p_value(self.compare(split)) for split in range(splits)]), found[:, 1]
        if self._spec.name == "cluster-score" and self._ties:
            level, adjustment = self._statistic.parameter, self._plan[0] if self._plan else None
            found = SplitScores(
                self.splitter, self._whole, level, self._ties, self._options, adjustment
            ).p_values(splits)
        for split in np.flatnonzero(np.isnan(found[:, 0])).tolist():
            found[split] = self._test(split)
        return found[:, 0], found[:, 1]

    def _test(self, split: int) -> tuple[float, float]:
        options = self.options(split)
        # A split's reducer has no history for quantiles, and another package's method may want more still.
        if registry.is_built_in(self._spec.name) and not self._plan:
            with suppress(BeyondWindowError):
                return self._test_on(SplitReducer(self.splitter, split), options)
        return self._test_on(ArrayReducer(*self.splitter.arms(split)), options)

    def _test_on(self, reducer: Reducer, options: Options) -> tuple[float, float]:
        if min(arm.users for arm in reducer.activity()) < 2:
            return math.nan, math.nan
        if self._spec.name == "cluster-score":
            p_value = score_p_value(reducer, self._statistic, options)
        else:
            p_value = _p_value(self._spec.load()(reducer, self._statistic, options))
        if math.isnan(p_value) or self._ties is None:
            return p_value, math.nan
        level, step = self._statistic.parameter, self._ties.step
        centres = per_arm.centres(reducer, level, step)
        return p_value, _p_value(naive_inference(reducer, level, step, centres, options))


def score_p_value(reducer: Reducer, statistic: Statistic, options: Options) -> float:
    """Give cluster-score's p-value without searching for its interval, or NaN if it has none."""
    level = statistic.parameter
    ties = screen(reducer, level, options)
    if isinstance(ties, Insufficient):
        return math.nan
    plan = plan_adjustment(reducer, level, ties.step, options)
    events = sum(arm.events for arm in reducer.activity())
    balanced = plan and history.is_balanced(plan[0].covariates.sums, options, events)
    null = Search(reducer, ties.step, plan[0] if plan and balanced else None).null(level)
    if not adjustment_stands(null.gap - null.offset, level):
        return _p_value(cluster_score(reducer, statistic, options))
    return sequential.p_value(null.z, options, events)


def _p_value(found: Inference | Insufficient | Result) -> float:
    return math.nan if isinstance(found, Insufficient) or found.p_value is None else found.p_value


def _capped(data: ArmData, cap: float | None) -> ArmData:
    if cap is None:
        return data
    history = data.history and replace(data.history, values=np.minimum(data.history.values, cap))
    return replace(data, values=np.minimum(data.values, cap), history=history)


def _window(whole: Reducer, level: float, step: float) -> tuple[float, float]:
    """Give the range of values that decides almost every split."""
    events = whole.activity()[0].events
    squares = whole.moments((whole.pooled_quantiles([level], step), []), level, step)[0].squares[0]
    # The naive method reads its density as far out as independent events would put it.
    reach = _REACH * math.sqrt(max(squares, events * level * (1 - level))) / events
    low, high = whole.pooled_quantiles(np.clip([level - reach, level + reach], 0, 1), step).tolist()
    return (
        low - step / 2 if level > reach else -math.inf,
        high + step / 2 if level + reach < 1 else math.inf,
    )


def _verdict(p_values: Floats, naive: Floats, alpha: float) -> dict[str, Any]:
    splits, hits = len(p_values), int((p_values < alpha).sum())
    fails_at, naive = failing_hits(splits, alpha), naive[~np.isnan(naive)]
    return {
        "status": "fail" if hits >= fails_at else "pass",
        "splits": splits,
        "hits": hits,
        "fails_at": fails_at,
        "false_positive_rate": hits / splits,
        "rate_interval": rate_interval(hits, splits),
        "histogram": tuple(np.histogram(p_values, _BINS, (0, 1))[0].tolist()),
        "naive_rate": float((naive < alpha).mean()) if len(naive) else None,
    }
