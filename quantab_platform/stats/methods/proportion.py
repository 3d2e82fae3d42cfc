"""two-proportion: the share of users with at least one value above a threshold.

Each user gives one observation, so clustering does not arise.
"""

import math
from dataclasses import dataclass, replace
from numbers import Integral

from quantab_platform.domain.statistic import Statistic
from quantab_platform.errors import InputError
from quantab_platform.stats import registry, sequential
from quantab_platform.stats.methods.per_arm import difference_of, relative_of
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Pair, Reducer
from quantab_platform.stats.results import (
    NO_ZEROS,
    Arm,
    Inference,
    Insufficient,
    Interval,
    Method,
    Note,
    Result,
)

# With fewer users than this on either side of the threshold, the normal interval is too narrow. At none
# it has no width at all, which would pass a guardrail without evidence.
_FEWEST_FOR_NORMAL = 10
# Beyond this z a tail probability underflows.
_LARGEST_Z = 37.0
_MOST_USERS = 10**15


@dataclass(frozen=True)
class Share:
    """So many hits among so many users. Neither need be whole, if they are effective counts."""

    hits: float
    users: float

    @property
    def rate(self) -> float:
        return self.hits / self.users

    @property
    def variance(self) -> float:
        return self.rate * (1 - self.rate) / self.users

    def exact(self, z: float) -> Interval:
        """Give Clopper and Pearson's limits, each with the tail probability of z."""
        from scipy.special import betaincinv

        tail, misses = math.erfc(z / math.sqrt(2)) / 2, self.users - self.hits
        low = betaincinv(self.hits, misses + 1, tail) if self.hits else 0.0
        high = 1 - betaincinv(misses, self.hits + 1, tail) if misses else 1.0
        return Interval(self.rate, low, high)


def two_proportion(reducer: Reducer, statistic: Statistic, options: Options) -> Inference | Insufficient:
    first, second = reducer.activity()
    over = reducer.user_counts(([statistic.parameter], [statistic.parameter]))
    shares = Share(int(over[0].above[0]), first.users), Share(int(over[1].above[0]), second.users)
    if all(share.rate == 1 for share in shares):
        reason = f"Every user in both arms is above {statistic.parameter:g}, so nothing can be compared."
        return Insufficient(reason, notes=(NO_ZEROS,))
    return _infer(shares, options, first.events + second.events)


def compare_proportions(control: Pair[int], treatment: Pair[int], *, alpha: float = 0.05) -> Result:
    """Compare two shares, each given as (users affected, users in all)."""
    options = Options(alpha=alpha)
    shares = _checked("control", *control), _checked("treatment", *treatment)
    found = _infer(shares, options, control[1] + treatment[1])
    return Result(
        statistic="proportion",
        control=Arm("control", int(control[1]), int(control[1]), shares[0].rate),
        treatment=Arm("treatment", int(treatment[1]), int(treatment[1]), shares[1].rate),
        difference=found.difference,
        relative=found.relative,
        p_value=found.p_value,
        alpha=alpha,
        method=Method("two-proportion", registry.get("two-proportion").version, parameters=found.parameters),
        notes=found.notes,
    )


def _checked(variant: str, hits: int, users: int) -> Share:
    whole = all(isinstance(count, Integral) and not isinstance(count, bool) for count in (hits, users))
    if not (whole and 0 <= hits <= users and 0 < users <= _MOST_USERS):
        raise InputError(
            f"Got {hits!r}/{users!r} for {variant}. Give whole numbers of users, affected/all, like "
            f"1796/6000. The first cannot exceed the second, which runs from 1 to {_MOST_USERS:.0e}."
        )
    return Share(int(hits), int(users))


def _infer(shares: Pair[Share], options: Options, events: int) -> Inference:
    if any(min(share.hits, share.users - share.hits) < _FEWEST_FOR_NORMAL for share in shares):
        message = (
            f"An arm has fewer than {_FEWEST_FOR_NORMAL} users on one side of the threshold, so the interval "
            "and the p-value come from exact binomial limits, which err on the wide side."
        )
        return replace(exact_inference(shares, options, events), notes=(Note("sparse-counts", message),))
    control, treatment = shares
    difference = treatment.rate - control.rate
    pooled = (control.hits + treatment.hits) / (control.users + treatment.users)
    z = difference / math.sqrt(pooled * (1 - pooled) * (1 / control.users + 1 / treatment.users))
    error = math.sqrt(control.variance + treatment.variance)
    log_error = math.sqrt(sum(share.variance / share.rate**2 for share in shares))
    log_ratio = sequential.normal_interval(
        math.log(treatment.rate / control.rate), log_error, options, events
    )
    return Inference(
        difference=sequential.normal_interval(difference, error, options, events),
        relative=Interval(difference / control.rate, math.expm1(log_ratio.low), math.expm1(log_ratio.high)),
        p_value=sequential.p_value(z, options, events),
        parameters={"interval": "normal", "z": z},
    )


def exact_inference(shares: Pair[Share], options: Options, events: int) -> Inference:
    """Compare two shares by combining their exact limits."""
    critical = min(sequential.critical_value(options, events), _LARGEST_Z)
    control, treatment = (share.exact(critical) for share in shares)
    # The test's z is the one at which the interval would just reach zero.
    low, high = 0.0, _LARGEST_Z
    for _ in range(40):
        z = (low + high) / 2
        covers = difference_of(shares[0].exact(z), shares[1].exact(z)).contains(0)
        low, high = (low, z) if covers else (z, high)
    z = math.copysign(low, treatment.estimate - control.estimate)
    return Inference(
        difference=difference_of(control, treatment),
        relative=relative_of(control, treatment),
        p_value=sequential.p_value(z, options, events),
        parameters={"interval": "exact-limits", "z": z},
    )
