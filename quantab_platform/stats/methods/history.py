"""When a method may adjust for users' events from before their exposure."""

from dataclasses import replace

from quantab_platform.stats import sequential
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Activity, CovariateSums, Pair
from quantab_platform.stats.results import Note

_BALANCE_ALPHA = 0.005
FEWEST_USERS = 200
_LEAST_GAIN = 0.01
_CONVINCING_GAIN = 0.5
UNBALANCED = Note(
    "history-unbalanced",
    "The arms already differed before their exposures, so history may hold the treatment and was not used. "
    "Look for exposures that are logged late, times in the wrong zone, or a flag that ran before this key.",
)


def is_wanted(activity: Pair[Activity], options: Options) -> bool:
    return options.variance_reduction and sum(arm.users for arm in activity) >= FEWEST_USERS


def gain(activity: Pair[Activity], errors: tuple[float, float, float]) -> tuple[float, float] | None:
    """Give the share of variance that history removes, if enough, and the factor that undoes overfitting.

    The share is cross-validated: in the fit itself, useless history can seem to explain a few busy users.
    """
    before, after, left_out = errors
    if not 0 < left_out < before * (1 - _least_gain(activity)):
        return None
    return 1 - left_out / before, left_out / after


def is_balanced(sums: Pair[CovariateSums], options: Options, events: int) -> bool:
    """Say whether history differs between the arms by no more than random assignment explains."""
    users = sums[0].users + sums[1].users
    variance = float((sums[0].gram + sums[1].gram).sum()) * sums[0].users * sums[1].users / users**2
    test = replace(options, alpha=_BALANCE_ALPHA, alternative="two-sided")
    return float(sums[1].total.sum()) ** 2 <= sequential.critical_value(test, events) ** 2 * variance


def _least_gain(activity: Pair[Activity]) -> float:
    """Give the gain to beat. When k busy users hold most of the variance, luck alone explains about 1/k."""
    fourths = sum(arm.power_sum(4) for arm in activity)
    luck = fourths / sum(arm.squares for arm in activity) ** 2
    return min(max(luck, _LEAST_GAIN), _CONVINCING_GAIN)
