"""The settings that a method receives, checked once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args

from quantab_platform.domain.metric import Metric
from quantab_platform.errors import InputError
from quantab_platform.stats.results import Horizon

Alternative = Literal["two-sided", "greater", "less"]

# A boundary tuned to many more events than have arrived is blind, while one tuned too low loses little.
PLANNED_EVENTS = 10_000
MAX_RESAMPLES = 1_000_000
SMALLEST_ALPHA = 1e-12
# Worse than any measurement, and small enough for sums of squares.
FAILED = 1e15


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to compare.

    Attributes:
        alpha: The false-positive rate allowed to this one comparison.
        horizon: "fixed" for a single look, or "anytime" for results that stay valid over many.
        planned_events: The events, in both arms together, at which "anytime" intervals are tightest.
        alternative: With "greater" or "less", the p-value is for treatment lying on that side of
            control, and each end of the interval is a one-sided bound at `alpha`.
        step: The spacing that values were rounded to. None detects it, and 0 says that there is none.
        cap: The value that larger ones were lowered to before they reached the reducer.
        resamples: How many times a resampling method draws.
        seed: Its seed. With None the method picks one and records it.
        variance_reduction: Whether to use history from before exposure, if the reducer has any.
        max_events_per_user: The most events that count for one user. None chooses, and "off" keeps all.
        within: Dimensions at whose common mix the arms are compared.
        failed: The value that failures were given before they reached the reducer, if it is ±`FAILED`.
        hit_value: What an event that is not 0 would be, if all are 0. None for a metric that is no rate.
        correction: The record of how `alpha` was lowered for multiplicity.
    """

    alpha: float = 0.05
    horizon: Horizon = "fixed"
    planned_events: int = PLANNED_EVENTS
    alternative: Alternative = "two-sided"
    step: float | None = None
    cap: float | None = None
    resamples: int = 1000
    seed: int | None = None
    variance_reduction: bool = True
    max_events_per_user: int | Literal["off"] | None = None
    within: tuple[str, ...] = ()
    failed: float | None = None
    hit_value: float | None = 1.0
    correction: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        alpha_ok = _is_number(self.alpha) and SMALLEST_ALPHA <= self.alpha < 0.5
        self._require("alpha", alpha_ok, f"at least {SMALLEST_ALPHA} and below 0.5, such as 0.05")
        self._require("horizon", self.horizon in get_args(Horizon), "'fixed' or 'anytime'")
        sides_ok = self.alternative in get_args(Alternative)
        self._require("alternative", sides_ok, "'two-sided', 'greater' or 'less'")
        self._require("planned_events", _is_whole(self.planned_events, 1), "a whole number, 1 or more")
        step_ok = self.step is None or (_is_number(self.step) and self.step >= 0)
        self._require("step", step_ok, "a finite number, 0 or more")
        self._require("cap", self.cap is None or _is_number(self.cap), "a finite number")
        resamples_ok = _is_whole(self.resamples, 1) and self.resamples <= MAX_RESAMPLES
        self._require("resamples", resamples_ok, f"a whole number from 1 to {MAX_RESAMPLES:,}")
        self._require("seed", self.seed is None or _is_whole(self.seed, 0), "a whole number, 0 or more")
        limit_ok = self.max_events_per_user in (None, "off") or _is_whole(self.max_events_per_user, 1)
        self._require("max_events_per_user", limit_ok, "a whole number from 1, 'off' or None")

    def of(self, metric: Metric) -> Self:
        """These options, with all that a metric's definition says of its values."""
        failed = failed_value(metric)
        return replace(
            self,
            step=metric.step,
            cap=metric.cap,
            within=metric.within,
            max_events_per_user=metric.max_events_per_user,
            failed=None if failed == metric.cap else failed,
            hit_value=None if metric.is_time_or_size else 100.0 if metric.unit == "%" else 1.0,
        )

    @property
    def one_sided(self) -> bool:
        return self.alternative != "two-sided"

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"{name} must be {rule}; got {getattr(self, name)!r}.")


def failed_value(metric: Metric) -> float | None:
    """Give what a metric's `failure_value` counts as, if it has one: its cap, or else the worst there is."""
    if metric.failure_value in (None, "none"):
        return None
    return -FAILED if metric.better == "higher" else FAILED if metric.cap is None else metric.cap


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_whole(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
