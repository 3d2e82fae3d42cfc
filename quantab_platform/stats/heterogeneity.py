"""Whether an effect differs among segments, from their results alone.

Segments are taken as independent. Those that share users, such as pages or days, err in the same direction,
so for them the tests err on the safe side. The same 10% everywhere differs in milliseconds, and the same 100
ms in percent, so a difference must show on both scales.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from quantab_platform.stats import sequential
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Floats
from quantab_platform.stats.results import Result


def is_usable(result: Result) -> bool:
    return result.difference is not None and 0 < result.difference.high - result.difference.low < math.inf


def differ(results: Sequence[Result], options: Options) -> float:
    """Give the p-value of Cochran's Q for two or more usable results, made valid for the options' horizon."""
    from scipy.special import chdtrc

    tail = max(
        chdtrc(len(results) - 1, weights @ (effects - np.average(effects, weights=weights)) ** 2)
        for effects, weights in _scales(results, options)
    )
    return sequential.p_value(
        -NormalDist().inv_cdf(max(tail / 2, sequential.SMALLEST_P)), options, _events(results)
    )


def stands_out(results: Sequence[Result], sign: int, options: Options) -> list[float]:
    """Give each result's p-value for an effect further in one direction than that of the others together."""
    scores = []
    for effects, weights in _scales(results, options):
        rest = weights.sum() - weights
        others = (weights @ effects - weights * effects) / rest
        scores.append(sign * (effects - others) / np.sqrt(1 / weights + 1 / rest))
    return [sequential.p_value(max(z, 0), options, _events(results)) for z in np.min(scores, axis=0).tolist()]


def _scales(results: Sequence[Result], options: Options) -> Iterator[tuple[Floats, Floats]]:
    """Give the effects and their precisions: as differences, and as log ratios if all have one."""
    criticals = np.array(
        [
            sequential.critical_value(replace(options, alpha=result.alpha), _events([result]))
            for result in results
        ]
    )
    for name in ("difference", "relative"):
        if all(intervals := [getattr(result, name) for result in results]):
            ends = np.array([(each.estimate, each.low, each.high) for each in intervals]).T
            if name == "difference" or (np.isfinite(ends) & (ends > -1)).all():
                estimates, lows, highs = ends if name == "difference" else np.log1p(ends)
                yield estimates, (2 * criticals / (highs - lows)) ** 2


def _events(results: Sequence[Result]) -> int:
    return sum(result.control.events + result.treatment.events for result in results)
