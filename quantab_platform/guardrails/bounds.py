"""Judge whether a treatment does more harm than is tolerated, in one set of events."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from quantab_platform.analysis.model import State
from quantab_platform.domain.metric import Better
from quantab_platform.domain.statistic import Statistic
from quantab_platform.errors import InputError
from quantab_platform.stats import activity
from quantab_platform.stats.compare import VARIANTS, compare_plainly
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Pair, Reducer
from quantab_platform.stats.results import Interval, MassPoint, Result
from quantab_platform.stats.sequential import critical_value
from quantab_platform.stats.ties import FEWEST_USERS, compare_shares, describe_shares, find_ties


@dataclass(frozen=True)
class Judgement:
    """A guardrail's state, and the result that decided it.

    Attributes:
        harm: The change in the bad direction, with a one-sided bound at each end. It is a fraction if
            `relative`, else in the statistic's unit, and None where the result has no difference.
        detectable: The harm, in the same terms, that would by now have an even chance of breaching.
        relative: False for an absolute tolerance, and for a relative one while control is not positive.
    """

    result: Result
    state: State
    harm: Interval | None = None
    detectable: float | None = None
    relative: bool = False


class _Allowance(NamedTuple):
    sign: int
    """1 if larger values are worse, else −1."""
    tolerance: float
    relative: bool


def judge(
    reducer: Reducer,
    statistic: str | Statistic,
    options: Options,
    *,
    better: Better = "lower",
    tolerance: float,
    relative: bool,
    metric: str | None = None,
    variants: Pair[str] = VARIANTS,
) -> Judgement:
    """Compare the bounds on harm with a tolerance: a fraction of control if `relative`, else an amount.

    The test is one-sided, whatever `options` says. The result's p-value is for any harm at all; the state
    comes from the bounds.
    """
    if better not in ("lower", "higher"):
        raise InputError(f"better must be 'lower' or 'higher'; got {better!r}.")
    if not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance must be a finite number, 0 or more; got {tolerance!r}.")
    parsed = Statistic.parse(statistic)
    sign = 1 if better == "lower" else -1
    options = replace(options, alternative="greater" if sign > 0 else "less")

    allowed = _Allowance(sign, tolerance, relative)
    judgement = _by_bounds(compare_plainly(reducer, parsed, options, None, metric, variants), allowed)
    if parsed.kind != "quantile" or judgement.state == "breached":
        return judgement
    fair = activity.limited(reducer, parsed, options).reducer
    if judgement.state != "insufficient-data":
        return _by_cap(judgement, fair, parsed.parameter, options) if sign > 0 else judgement
    return judgement if options.within else _by_excess(judgement, fair, parsed.parameter, options, allowed)


def _by_bounds(result: Result, allowed: _Allowance) -> Judgement:
    sign, tolerance, relative = allowed
    if result.difference is None:
        return Judgement(result, "breached" if _grew(result.mass_point, sign) else "insufficient-data")
    change = result.relative if relative else result.difference
    if change is None:
        # There is no ratio to a control of zero, yet a rise from zero must still breach.
        change, relative = result.difference, False
        tolerance *= abs(result.control.estimate or 0.0)
    harm = _towards(change, sign)
    state: State = "breached" if harm.low > tolerance else "safe" if harm.high < tolerance else "watching"
    detectable = tolerance + harm.estimate - harm.low
    return Judgement(result, state, harm, detectable if math.isfinite(detectable) else None, relative)


def _by_excess(
    judgement: Judgement, reducer: Reducer, level: float, options: Options, allowed: _Allowance
) -> Judgement:
    """Catch gross harm in a treatment too small for its own quantile, such as a canary that only times out.

    It breaches if far more of its events than the quantile allows lie beyond the worst that control's
    quantile, plus the tolerance, could be. Both bounds hold even if each user's events are all alike.
    """
    control, treatment = reducer.activity()
    if judgement.result.mass_point or min(control.users, treatment.users) < FEWEST_USERS:
        return judgement
    sign, tail = allowed.sign, 1 - level if allowed.sign > 0 else level
    critical = critical_value(options, control.events + treatment.events)
    doubt = critical * math.sqrt(level * (1 - level) * control.squares) / control.events
    if doubt >= tail:
        return judgement
    worst = float(reducer.quantiles(([level + sign * doubt], []))[0][0])
    worst += sign * allowed.tolerance * (abs(worst) if allowed.relative else 1)
    edge = worst if sign > 0 else math.nextafter(worst, -math.inf)
    below = float(reducer.moments(([], [edge]), 0.0)[1].total[0]) / treatment.events
    beyond = 1 - below if sign > 0 else below
    if beyond - critical * math.sqrt(treatment.squares) / 2 / treatment.events <= tail:
        return judgement
    reason = (
        f"There are too few users to size the harm, but it is past the tolerance: {beyond:.0%} of "
        f"treatment's events are {'above' if sign > 0 else 'below'} {worst:g}, where at most "
        f"{100 * tail:.3g}% may be."
    )
    return Judgement(replace(judgement.result, reason=reason), "breached")


def _by_cap(judgement: Judgement, reducer: Reducer, level: float, options: Options) -> Judgement:
    """A quantile that has reached the cap understates the harm by an unknown amount, so use the shares."""
    result, cap = judgement.result, options.cap
    if cap is None or result.treatment.estimate != cap:
        return judgement
    shares = compare_shares(reducer, cap, find_ties(reducer, level, options).resolution, options)
    if shares is not None:
        result = replace(result, mass_point=shares).with_notes(describe_shares(shares))
    return replace(judgement, result=result, state="breached" if _grew(shares, 1) else "watching")


def _grew(shares: MassPoint | None, sign: int) -> bool:
    return shares is not None and _towards(shares.difference, sign).low > 0


def _towards(change: Interval, sign: int) -> Interval:
    return change if sign > 0 else Interval(0 - change.estimate, 0 - change.high, 0 - change.low)
