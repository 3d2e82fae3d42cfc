"""The seed, the number of draws and the percentile intervals of the methods that resample."""

import math
import secrets
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from quantab_platform.errors import UnsupportedError
from quantab_platform.stats.options import MAX_RESAMPLES, Options
from quantab_platform.stats.reduce.protocol import Floats, Pair
from quantab_platform.stats.results import Inference, Interval, Note

# When the resamples asked for cannot reach an interval's end, enough are drawn to leave this many beyond it.
_IN_TAIL = 10


def choose_seed(options: Options) -> int:
    # 32 bits survive JSON in any language, and can be typed back in.
    return secrets.randbits(32) if options.seed is None else int(options.seed)


@dataclass(frozen=True)
class Draws:
    resamples: int
    seed: int
    notes: tuple[Note, ...] = ()

    @classmethod
    def plan(cls, options: Options, *, percentiles: bool = True) -> Self:
        """Settle the draws. Without `percentiles` they only have to give a standard error."""
        tail = _tail(options) if percentiles else 0.025
        if tail * (options.resamples + 1) >= 1:
            return cls(int(options.resamples), choose_seed(options))
        needed = math.ceil(_IN_TAIL / tail)
        if needed > MAX_RESAMPLES:
            raise UnsupportedError(
                f"Resampling at alpha {options.alpha:g} needs over {MAX_RESAMPLES:,} draws. "
                "Use cluster-score, the default."
            )
        message = f"{options.resamples:,} resamples are too few at this alpha, so {needed:,} were drawn."
        return cls(needed, choose_seed(options), (Note("more-resamples", message),))

    @property
    def parameters(self) -> dict[str, Any]:
        return {"resamples": self.resamples, "seed": self.seed}


def inference(centres: Pair[float], resampled: Pair[Floats], p_value: float, options: Options) -> Inference:
    """Give the percentile intervals of the difference and of the ratio. Resamples with a NaN are left out."""
    control, treatment = (arm[~np.isnan(resampled[0] + resampled[1])] for arm in resampled)
    changes, change = treatment - control, centres[1] - centres[0]
    relative = None
    if centres[0] > 0:
        # Where control is not positive, the ratio has gone through infinity.
        ratios = np.divide(changes, control, out=np.copysign(np.inf, changes), where=control > 0)
        relative = _interval(change / centres[0], ratios, options)
    return Inference(difference=_interval(change, changes, options), relative=relative, p_value=p_value)


def _interval(estimate: float, draws: Floats, options: Options) -> Interval:
    # The k-th of B draws leaves k / (B + 1) of their distribution below it, on average.
    index = max(math.floor(_tail(options) * (len(draws) + 1) + 1e-9), 1) - 1
    ordered = np.sort(draws)
    return Interval(estimate, min(ordered[index], estimate), max(ordered[-1 - index], estimate))


def _tail(options: Options) -> float:
    return options.alpha if options.one_sided else options.alpha / 2
