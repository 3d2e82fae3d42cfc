"""A limit on the harm that a variant may do to one measure."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from quantab_platform.domain.codec import Document
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import check_choice, check_distinct, check_text, shell_word
from quantab_platform.domain.units import convert, plain_number, scaled, split_amount
from quantab_platform.errors import InputError

OnBreach = Literal["alert", "stop"]

# Stands for whatever a metric is measured in, for scores such as CLS that have no unit.
OWN_UNITS = "units"


@dataclass(frozen=True)
class Tolerance:
    """Acceptable harm as it was written: `5%` of control, `100ms`, or `0.5pp` of a share or a rate."""

    amount: float
    unit: str

    @classmethod
    def parse(cls, text: "str | Tolerance") -> Self:
        check_text("tolerance", str(text))
        amount, unit = split_amount(str(text)) or (0.0, "")
        if not unit:
            raise InputError(
                f"The tolerance {text!r} must be an amount of harm from 0 with a unit, such as 5%, 100ms "
                f"or 0.5pp. For a metric without a unit, write it like 0.02{OWN_UNITS}."
            )
        return cls(amount, unit)

    @property
    def relative(self) -> bool:
        return self.unit == "%"

    def margin(self, metric: Metric, statistic: Statistic) -> float:
        """The size of the harm, never negative: a fraction of control if `relative`, else a difference.

        A difference is in the metric's unit or, for `overN`, a fraction of users.
        """
        if self.relative:
            if metric.better == "higher" and self.amount >= 100:
                raise InputError(f"{metric.name!r} cannot fall by more than {self}. Use less than 100%.")
            return scaled(self.amount, 1, 100)
        if statistic.kind == "over":
            if self.unit != "pp" or self.amount >= 100:
                raise InputError(
                    f"{statistic} is a share of users, so a tolerance of {self} does not fit. "
                    "Use percentage points below 100, such as 0.5pp, or a relative one, such as 5%."
                )
            return scaled(self.amount, 1, 100)
        return self._points(metric, statistic) if self.unit == "pp" else self._in_unit_of(metric)

    def _points(self, metric: Metric, statistic: Statistic) -> float:
        if metric.unit == "%":
            return self.amount
        if statistic.kind != "mean" or metric.is_time_or_size:
            raise InputError(
                f"{self} fits only a share, such as over3000 or the mean of 0s and 1s. "
                "Use one like 5% or 100ms."
            )
        return scaled(self.amount, 1, 100)

    def _in_unit_of(self, metric: Metric) -> float:
        if self.unit == OWN_UNITS:
            return self.amount
        if not metric.unit:
            raise InputError(
                f"The unit of {metric.stream!r} is not known, so a tolerance of {self} cannot be applied. "
                f"Declare it with `quantab metric set {shell_word(metric.stream)} --unit UNIT`, "
                "or use a relative tolerance such as 5%."
            )
        converted = convert(self.amount, self.unit, metric.unit)
        if converted is None:
            raise InputError(
                f"{metric.name!r} is measured in {metric.unit}, so a tolerance of {self} does not fit. "
                f"Give it in {metric.unit}, or use a relative one such as 5%."
            )
        return converted

    def __str__(self) -> str:
        return f"{plain_number(self.amount)}{self.unit}"


@dataclass(frozen=True, kw_only=True)
class Guardrail(Document):
    """A limit on the harm to one measure. `notify` adds to the experiment's own destinations."""

    measure: Measure
    tolerance: Tolerance
    on_breach: OnBreach = "alert"
    notify: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_choice("action on a breach", self.on_breach, get_args(OnBreach))
        check_distinct("destination", self.notify)

    def to_dict(self) -> dict[str, Any]:
        body = super().to_dict()
        metric, _, statistic = body.pop("measure").rpartition(":")
        return {"metric": metric, "statistic": statistic, **body}

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        return super().from_dict({**body, "measure": f"{body['metric']}:{body['statistic']}"})
