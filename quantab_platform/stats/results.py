"""What a comparison gives back. Everything here is frozen, survives JSON, and loads without NumPy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from quantab_platform.domain.codec import Document, encode
from quantab_platform.domain.shown import Shown

Horizon = Literal["fixed", "anytime"]
Status = Literal["ok", "insufficient-data"]


@dataclass(frozen=True)
class Interval(Document):
    """An estimate and its bounds. An unbounded end is infinite here, and null in JSON."""

    estimate: float
    low: float
    high: float

    def __post_init__(self) -> None:
        for name in ("estimate", "low", "high"):
            object.__setattr__(self, name, float(getattr(self, name)))

    def contains(self, value: float) -> bool:
        return self.low <= value <= self.high

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        low, high = data["low"], data["high"]
        return cls(data["estimate"], -math.inf if low is None else low, math.inf if high is None else high)


@dataclass(frozen=True)
class Arm(Document):
    """One variant's data. `users` counts those with an event, and an empty arm has no estimate."""

    variant: str
    users: int
    events: int
    estimate: float | None


@dataclass(frozen=True)
class Note(Document):
    """A caveat: `code` is stable and for programs, `message` is for people."""

    code: str
    message: str


NO_ZEROS = Note("only-measured-users", "Only users with an event are compared, and the others are not zeros.")


@dataclass(frozen=True)
class Method(Document):
    """How a number was made. `unit` is what the method treats as independent."""

    name: str
    version: int = 1
    unit: Literal["user", "event"] = "user"
    valid: bool = True
    horizon: Horizon = "fixed"
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", encode(self.parameters))


@dataclass(frozen=True)
class MassPoint(Document):
    """Both arms' quantiles are this one value, so their shares of events are compared instead.

    `side` says which events the shares count: "at-or-above" the value, or strictly "above" it. Either
    way, a larger share means larger values.
    """

    value: float
    side: Literal["at-or-above", "above"]
    control: float
    treatment: float
    difference: Interval
    p_value: float


@dataclass(frozen=True, kw_only=True)
class Result(Document, Shown):
    """One statistic, compared between control and one treatment.

    `alpha` is the level of this comparison after any correction, so `p_value < alpha` is the verdict.
    `unadjusted` is the difference before variance reduction, where that was applied. `like_for_like` is the
    same comparison at the arms' common mix, where the variant changed the mix.
    """

    metric: str | None = None
    statistic: str
    status: Status = "ok"
    reason: str | None = None
    control: Arm
    treatment: Arm
    difference: Interval | None = None
    relative: Interval | None = None
    p_value: float | None = None
    alpha: float
    method: Method
    notes: tuple[Note, ...] = ()
    unadjusted: Interval | None = None
    mass_point: MassPoint | None = None
    like_for_like: "Result | None" = None

    @property
    def significant(self) -> bool:
        return self.p_value is not None and self.p_value < self.alpha

    def with_notes(self, *notes: Note) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def with_parameters(self, **parameters: Any) -> Self:
        return replace(self, method=replace(self.method, parameters={**self.method.parameters, **parameters}))

    def note(self, code: str) -> Note | None:
        return next((note for note in self.notes if note.code == code), None)


@dataclass(frozen=True, kw_only=True)
class Inference:
    """A method's findings. `compare` adds the arms and the method's name to make a `Result`."""

    difference: Interval
    relative: Interval | None
    p_value: float
    parameters: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    unadjusted: Interval | None = None


@dataclass(frozen=True)
class Insufficient:
    """A method's answer when the data cannot support a number. `reason` says what is missing."""

    reason: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    mass_point: MassPoint | None = None
