"""Each arm's own value of a statistic."""

import numpy as np

from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.reduce.protocol import Floats, Numbers, Pair, Reducer


def numpy_quantiles(reducer: Reducer, levels: Numbers) -> Pair[Floats]:
    """Give each arm's quantiles as `numpy.quantile` does, to the last bit. An empty arm gives none."""
    sizes = [activity.events for activity in reducer.activity()]
    positions = [np.asarray(levels if size else [], np.float64) * (size - 1) for size in sizes]
    wanted = [
        np.minimum(np.concatenate([np.floor(at), np.floor(at) + 1]) + 0.5, size) / max(size, 1)
        for at, size in zip(positions, sizes, strict=True)
    ]
    found = reducer.quantiles((wanted[0], wanted[1]))
    return _between(found[0], positions[0] % 1), _between(found[1], positions[1] % 1)


def estimates(reducer: Reducer, statistic: Statistic) -> Pair[float | None]:
    """Give each arm's estimate, or None for an arm without events."""
    activity = reducer.activity()
    if not (activity[0].events or activity[1].events):
        return None, None
    if statistic.kind == "quantile":
        found = [part.tolist() for part in numpy_quantiles(reducer, [statistic.parameter])]
    elif statistic.kind == "mean":
        found = [[moments.mean] for moments in reducer.mean_moments()]
    else:
        asked = [[statistic.parameter] if arm.events else [] for arm in activity]
        counts = reducer.user_counts((asked[0], asked[1]))
        found = [(counts[arm].above / max(activity[arm].users, 1)).tolist() for arm in (0, 1)]
    return found[0][0] if activity[0].events else None, found[1][0] if activity[1].events else None


def _between(neighbours: Floats, parts: Floats) -> Floats:
    low, high = neighbours[: len(parts)], neighbours[len(parts) :]
    return np.where(parts < 0.5, low + (high - low) * parts, high - (high - low) * (1 - parts))
