"""A/A checks: split the same users at random many times, and count the differences that a method finds."""

import math
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from quantab_platform.domain.statistic import Statistic
from quantab_platform.errors import InputError
from quantab_platform.stats import marginal, registry, sequential
from quantab_platform.stats.aa_result import AACheck, failing_hits, rate_interval
from quantab_platform.stats.arrays import ArmData, ArrayReducer, encode
from quantab_platform.stats.cluster_score import cluster_score, plan_adjustment
from quantab_platform.stats.compare import compare_reduced
from quantab_platform.stats.independent import naive_inference
from quantab_platform.stats.inversion import Search
from quantab_platform.stats.options import Options
from quantab_platform.stats.percentile import choose_seed
from quantab_platform.stats.reducer import Floats, Reducer
from quantab_platform.stats.results import Inference, Insufficient, Result
from quantab_platform.stats.sample import Sample
from quantab_platform.stats.screening import screen
from quantab_platform.stats.split_reducer import BeyondWindowError, Shared, SplitReducer
from quantab_platform.stats.splitting import Splitter, alone
from quantab_platform.stats.ties import find_ties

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


def check_sample(
    sample: Sample,
    statistic: str | Statistic,
    options: Options = _DEFAULTS,
    *,
    method: str | None = None,
    splits: int = 1000,
    metric: str | None = None,
) -> AACheck:
    """Do as `check` does, for a sample with ids of any type."""
    if not isinstance(sample, Sample):
        raise InputError(f"sample must be a Sample(users, values); got {type(sample).__name__}.")
    return check(encode(sample)[0], statistic, options, method=method, splits=splits, metric=metric)


class Trials:
    """The numbered splits that one seed gives."""

    def __init__(
        self, data: ArmData, statistic: str | Statistic, options: Options, method: str | None
    ) -> None:
        self._statistic, self._options = Statistic.parse(statistic), options
        self._spec = registry.choose(self._statistic, method)
        self.seed = choose_seed(options)
        data = _capped(data, options.cap)
        self._whole = alone(data)
        self._ties, bounds = None, (self._statistic.parameter, self._statistic.parameter)
        if self._statistic.kind == "quantile" and len(data.values):
            self._ties = find_ties(self._whole, self._statistic.parameter, options)
            bounds = _window(self._whole, self._statistic.parameter, self._ties.step)
        self.splitter = Splitter(data, bounds, self.seed)
        self._shared = Shared(self.splitter, self._whole)

    def blank(self) -> AACheck:
        """Describe the data and the method, with no verdict yet."""
        described = compare_reduced(self._whole, self._statistic, self._options, self._spec.name)
        parameters = dict(described.method.parameters)
        if self._ties is not None:
            parameters |= self._ties.parameters
            level, step = self._statistic.parameter, self._ties.step
            if self._spec.name == "cluster-score" and (
                plan := plan_adjustment(SplitReducer(self._shared, 0), level, step, self._options)
            ):
                parameters["variance_reduction"] = plan[1]
        return AACheck(
            statistic=described.statistic,
            status="insufficient-data",
            users=described.control.users,
            events=described.control.events,
            alpha=described.alpha,
            seed=self.seed,
            method=replace(described.method, parameters=parameters),
        )

    def compare(self, split: int) -> Result:
        """Compare a split's halves in full, from their events."""
        reducer = ArrayReducer(*self.splitter.arms(split))
        return compare_reduced(reducer, self._statistic, self.options(split), self._spec.name)

    def options(self, split: int) -> Options:
        return replace(self._options, seed=self.seed + split)

    def p_values(self, splits: int) -> tuple[Floats, Floats]:
        """Give the method's p-value in each split, and the naive method's. NaN stands for none."""
        found = np.array([self.test(split) for split in range(splits)])
        return found[:, 0], found[:, 1]

    def test(self, split: int) -> tuple[float, float]:
        options = self.options(split)
        # Another package's method may want more of a reducer than a split's can give.
        if str(self._spec.infer).startswith(f"{__package__}."):
            with suppress(BeyondWindowError):
                return self._test_on(SplitReducer(self._shared, split), options)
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
        centres = marginal.centres(reducer, level, step)
        return p_value, _p_value(naive_inference(reducer, level, step, centres, options))


def score_p_value(reducer: Reducer, statistic: Statistic, options: Options) -> float:
    """Give cluster-score's p-value without searching for its interval, or NaN if it has none."""
    level = statistic.parameter
    ties = screen(reducer, level, options)
    if isinstance(ties, Insufficient):
        return math.nan
    plan = plan_adjustment(reducer, level, ties.step, options)
    null = Search(reducer, ties.step, plan[0] if plan else None).null(level)
    # Whether so large an adjustment stands is only settled by the search.
    if abs(null.gap - null.offset) > min(level, 1 - level) / 2:
        return _p_value(cluster_score(reducer, statistic, options))
    events = sum(arm.events for arm in reducer.activity())
    return sequential.p_value(null.z, options, events)


def _p_value(found: Inference | Insufficient) -> float:
    return found.p_value if isinstance(found, Inference) else math.nan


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
