"""A measured thing, and its pairing with a statistic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self, get_args

from quantab_platform.domain.codec import Document
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import check_choice, check_name, check_text, shell_word
from quantab_platform.domain.units import convert
from quantab_platform.errors import InputError

Better = Literal["lower", "higher"]
Unit = Annotated[str, "without spaces around it"]
Filters = Annotated[Mapping[str, str], "a value for each dimension, named in lower case"]
FailureValue = float | Literal["none"] | None
EventLimit = int | Literal["off"] | None

MAX_UNIT_LENGTH = 32
MAX_EVENT_LIMIT = 10**9

# A derived metric takes these from its base, unless it sets its own.
_INHERITED = ("cap", "step", "failure_value", "max_events_per_user")


@dataclass(frozen=True, kw_only=True)
class Metric(Document):
    """A measured thing. Values above `cap` count as the cap, and `step` is the grid that they lie on.

    A derived metric is the events of `base` whose dimensions equal `where`. `unit` is empty when unknown.
    `failure_value` counts as worse than any measurement; "none" says that zero and negative values are real,
    and None that nobody has said. `max_events_per_user` limits one user's weight, and None is automatic.
    """

    name: str
    unit: Unit = ""
    better: Better = "lower"
    cap: float | None = None
    step: float | None = None
    failure_value: FailureValue = None
    max_events_per_user: EventLimit = None
    base: str | None = None
    where: Filters = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_name("metric name", self.name)
        check_text("unit", self.unit, MAX_UNIT_LENGTH)
        check_choice("direction", self.better, get_args(Better))
        if self.cap is not None and not math.isfinite(self.cap):
            raise InputError(f"The cap of {self.name!r} must be a finite number, not {self.cap}.")
        if self.step is not None and not 0 <= self.step < math.inf:
            raise InputError(f"The step of {self.name!r} must be a finite number from 0, not {self.step}.")
        if isinstance(self.failure_value, float) and not math.isfinite(self.failure_value):
            raise InputError(
                f"The failure value of {self.name!r} must be a finite number, such as -1, or none."
            )
        if isinstance(self.max_events_per_user, int) and not 1 <= self.max_events_per_user <= MAX_EVENT_LIMIT:
            raise InputError(
                f"The limit on events per user of {self.name!r} must be from 1 to {MAX_EVENT_LIMIT:,}, "
                "auto or off."
            )
        if (self.base is None) != (not self.where):
            raise InputError(
                f"The derived metric {self.name!r} needs both a metric to come from and a filter, "
                "as in `--from page_load --where page=checkout`."
            )
        if self.base is not None:
            check_name("metric name", self.base)
        for dimension, value in self.where.items():
            check_name("dimension", dimension)
            check_text(f"value of {dimension}", value)

    @property
    def stream(self) -> str:
        """The name that this metric's events are stored under."""
        return self.base or self.name

    @property
    def is_time(self) -> bool:
        return convert(1, self.unit, "s") is not None

    @property
    def is_time_or_size(self) -> bool:
        return self.is_time or convert(1, self.unit, "bytes") is not None

    def derived_from(self, base: "Metric") -> Self:
        """This metric with the stream, filters, unit and direction of its resolved `base`."""
        return replace(
            self,
            base=base.stream,
            where={**base.where, **self.where},
            unit=base.unit,
            better=base.better,
            **{name: getattr(base, name) for name in _INHERITED if getattr(self, name) is None},
        )


@dataclass(frozen=True)
class Measure:
    """A metric and the statistic that summarises it, written `page_load:p90`."""

    metric: str
    statistic: Statistic

    @classmethod
    def parse(cls, text: "str | Measure") -> Self:
        metric, colon, statistic = str(text).strip().rpartition(":")
        if not colon:
            raise InputError(f"{text!r} lacks a statistic. Write it like {shell_word(f'{text}:p90')}.")
        check_name("metric name", metric.strip())
        return cls(metric.strip(), Statistic.parse(statistic))

    def __str__(self) -> str:
        return f"{self.metric}:{self.statistic}"
