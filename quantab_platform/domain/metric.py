"""A measured thing, and its pairing with a statistic."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Annotated, Literal, Self, get_args

from quantab_platform.domain.codec import Document
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import check_choice, check_distinct, check_name, check_text, shell_word
from quantab_platform.domain.units import convert
from quantab_platform.errors import InputError

Better = Literal["lower", "higher"]
Unit = Annotated[str, "without spaces around it"]
Filters = Annotated[Mapping[str, str], "a value for each dimension, named in lower case"]
FailureValue = float | Literal["none"] | None
PerUser = Literal["any", "count", "sum"]
EventLimit = int | Literal["off"] | None

MAX_UNIT_LENGTH = 32
MAX_EVENT_LIMIT = 10**9

# What a server's spans are stored as, and the units of metrics that nobody need register.
REQUEST_TIME, REQUEST_FAILED = "request_time", "request_failed"
KNOWN_UNITS = {REQUEST_TIME: "ms"}

# A derived metric takes these from its base, unless it sets its own.
_INHERITED = ("cap", "step", "failure_value", "max_events_per_user", "per_user", "window", "event_cap")
# More of something per user is taken to be better, unless its name says otherwise.
_UNWANTED = re.compile(
    r"error|fail|crash|exception|timeout|timed.?out|bounce|refund|cancel|churn|complain|abandon|unsubscri|retr[yi]|[45]xx",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class Metric(Document):
    """A measured thing. Values above `cap` count as the cap, and `step` is the grid that they lie on.

    A derived metric is the events of `base` whose dimensions equal `where`. `unit` is empty when unknown.
    `failure_value` counts as worse than any measurement; "none" says that zero and negative values are real,
    and None that nobody has said. `max_events_per_user` limits one user's weight, and None is automatic.

    With `per_user`, each exposed user has one value, made of their events up to `window` after their entry.
    `cap` is then for that value, and `event_cap` is the base's. With `within`, variants are compared at the
    same mix of those dimensions. `better_declared` tells a direction that was given from the default.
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
    per_user: PerUser | None = None
    window: timedelta | None = None
    within: tuple[str, ...] = ()
    event_cap: float | None = None
    better_declared: bool = False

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
        self._check_derivation()

    def _check_derivation(self) -> None:
        if (self.base is None) == bool(self.where or self.per_user or self.within or self.window):
            raise InputError(
                f"The derived metric {self.name!r} needs both a metric to come from and a way to derive it, "
                "as in `--from page_load --where page=checkout` or `--from order --per-user any`."
            )
        if self.per_user and self.within:
            raise InputError(
                f"{self.name!r} cannot be both per user and like for like: a user with no event has no "
                f"{self.within[0]}. Leave one of them out."
            )
        if self.window is not None and self.window <= timedelta(0):
            raise InputError(f"The window of {self.name!r} must be longer than 0, such as 7d.")
        check_distinct("dimension", self.within)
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

    @property
    def of_events(self) -> Self:
        """The metric of the single events behind a per-user one, or else this one."""
        if self.per_user is None:
            return self
        base = self.base if self.where or self.window else None
        return replace(
            self, name=self.name if base else self.stream, base=base, per_user=None, cap=self.event_cap
        )

    def derived_from(self, base: "Metric") -> Self:
        """This metric, with what it takes from its resolved `base`."""
        if self.per_user and not base.per_user:
            base = base._per_user(self)
        return replace(
            self,
            base=base.stream,
            where={**base.where, **self.where},
            within=tuple(dict.fromkeys((*base.within, *self.within))),
            unit=self.unit or base.unit,
            better=self.better if self.better_declared else base.better,
            better_declared=self.better_declared or base.better_declared,
            **{name: getattr(base, name) for name in _INHERITED if getattr(self, name) is None},
        )

    def _per_user(self, derived: "Metric") -> Self:
        """What this metric of events has to pass on to one per user."""
        summed = derived.per_user == "sum"
        unwanted = self.is_time_or_size or _UNWANTED.search(f"{self.name} {derived.name}")
        return replace(
            self,
            base=self.stream,
            per_user=derived.per_user,
            within=(),
            unit=self.unit if summed else "",
            better=self.better if self.better_declared or unwanted else "higher",
            cap=None,
            event_cap=self.cap,
            step=None,
            failure_value=self.failure_value if summed else None,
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
