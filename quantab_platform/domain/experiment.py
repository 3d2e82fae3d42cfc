"""An experiment: who is compared, on what, and over which windows of time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, get_args

from quantab_platform.domain.codec import Document
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.metric import Measure
from quantab_platform.domain.schedule import DEFAULT_SCHEDULES, JOBS, Schedule
from quantab_platform.domain.text import check_choice, check_distinct, check_name, check_text
from quantab_platform.domain.times import brief_time
from quantab_platform.domain.units import Share, format_share, plain_number
from quantab_platform.errors import InputError, NotFoundError

IdColumn = Literal["user_id", "anonymous_id"]
Stage = Literal["scheduled", "running", "stopped", "shipped", "ended"]
Steps = Annotated[tuple[float, ...], "rising coverages"]
OptOut = Annotated[str, "a measure, or all"]

MAX_PLANNED_EVENTS = 10**12
# Leaves room to divide alpha among many comparisons.
MIN_ALPHA = 1e-6
# The fields that record what happened to an experiment. They are no options: only its commands set them.
STEERED_FIELDS = (
    "phases",
    "pauses",
    "stopped_at",
    "stop_reason",
    "shipped",
    "unshipped_at",
    "end_moved",
    "inherited",
)
_DEFAULT_HOLD = timedelta(hours=1)

_SPELLINGS_OF_FALSE = {"false", "f", "no", "n", "off", "disabled", "0", "0.0", "none", ""}


@dataclass(frozen=True)
class Variant(Document):
    """One arm. Its `weight` is relative to the others', or None when the split is not known."""

    name: str
    weight: float | None = None

    def __post_init__(self) -> None:
        check_name("variant name", self.name)
        if self.weight is not None and not 1e-9 <= self.weight <= 1e15:
            raise InputError(f"The weight of {self.name!r} must be above 0, such as 50, not {self.weight}.")

    @classmethod
    def parse(cls, text: "str | Variant") -> "Variant":
        """Read `control=50`, or a bare name."""
        if isinstance(text, Variant):
            return text
        name, equals, weight = text.rpartition("=")
        if not equals:
            return cls(text.strip())
        try:
            number = float(weight.strip().removesuffix("%"))
        except ValueError:
            raise InputError(f"Cannot read the weight in {text!r}. Write it like control=50.") from None
        return cls(name.strip(), number)

    def __str__(self) -> str:
        return self.name if self.weight is None else f"{self.name}={plain_number(self.weight)}"


def shares(variants: Sequence[Variant]) -> tuple[float, ...] | None:
    """The variants' weights as fractions that sum to 1, or None when they have no weights."""
    weights = [variant.weight for variant in variants if variant.weight is not None]
    return tuple(weight / math.fsum(weights) for weight in weights) or None


@dataclass(frozen=True, kw_only=True)
class Phase(Document):
    """A change of the split: from `start`, the same variants have new weights."""

    start: datetime
    variants: tuple[Variant, ...]


@dataclass(frozen=True, kw_only=True)
class Pause(Document):
    """The time from a stop to its resumption, in which no user was assigned."""

    start: datetime
    end: datetime


@dataclass(frozen=True, kw_only=True)
class Window:
    """One phase, numbered from 1: times from `start` and before `end`, where None leaves that side open."""

    phase: int
    start: datetime | None
    end: datetime | None
    variants: tuple[Variant, ...]
    pauses: tuple[Pause, ...] = ()

    @property
    def weights(self) -> tuple[float, ...] | None:
        """Each variant's expected share of users, or None when no weights were declared."""
        return shares(self.variants)


@dataclass(frozen=True, kw_only=True)
class Experiment(Document):
    """The definition of an experiment, and the record of how it was steered.

    The first variant is the control. `variants` has the first phase's weights; `phases` are later ones.
    `planned_events` is the number of events at which always-valid intervals are tightest. `end_moved` says
    that the end was changed once there was data. `schedules` holds only those that differ from the defaults.
    `expect_fewer_events` says that a variant needs fewer pages by design, so missing events are no harm.

    `guardrails` are all that apply: its own, and those copied from the store's, whose measures `inherited`
    lists. A rollout raises the coverage through `steps`, and stays at each for `hold` or longer. A ship
    closes the window at `stopped_at`, as a stop does, and serves `shipped` to everyone until `unshipped_at`.
    """

    key: str
    variants: tuple[Variant, ...]
    measures: tuple[Measure, ...] = ()
    watch: tuple[Measure, ...] = ()
    guardrails: tuple[Guardrail, ...] = ()
    description: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    end_moved: bool = False
    coverage: Share = 1.0
    id_column: IdColumn = "user_id"
    lookback: timedelta = timedelta(0)
    phases: tuple[Phase, ...] = ()
    pauses: tuple[Pause, ...] = ()
    stopped_at: datetime | None = None
    stop_reason: str | None = None
    owner: str | None = None
    runbook: str | None = None
    notify: tuple[str, ...] = ()
    live_aa: bool = False
    schedules: Mapping[str, Schedule] = field(default_factory=dict, hash=False)
    quiet_after: timedelta = timedelta(hours=6)
    alpha: float = 0.05
    planned_events: int = 10_000
    variance_reduction: bool = True
    expect_fewer_events: bool = False
    source: str | None = None
    inherited: tuple[Measure, ...] = ()
    opt_out: tuple[OptOut, ...] = ()
    steps: Steps = ()
    hold: timedelta | None = None
    then: Literal["ship"] | None = None
    shipped: str | None = None
    unshipped_at: datetime | None = None

    def __post_init__(self) -> None:
        check_name("experiment key", self.key)
        check_choice("id", self.id_column, get_args(IdColumn))
        check_distinct("metric", (*self.measures, *self.watch))
        check_distinct("guardrail", (guardrail.measure for guardrail in self.guardrails))
        check_distinct("destination", self.notify)
        for what in ("description", "owner", "runbook", "stop_reason"):
            check_text(what.replace("_", " "), getattr(self, what))
        for job in self.schedules:
            check_choice("job", job, JOBS)
        self._check_variants()
        self._check_times()
        self._check_numbers()
        self._check_rollout()

    def _check_variants(self) -> None:
        if len(self.variants) < 2:
            raise InputError(
                f"{self.key!r} needs two or more variants, control first, "
                "as in `--variant control=50 --variant treatment=50`."
            )
        check_distinct("variant", self.variant_names)
        for variants in self.splits:
            if tuple(variant.name for variant in variants) != self.variant_names:
                raise InputError(f"Every phase of {self.key!r} must have the same variants. Use a new key.")
            if len({variant.weight is None for variant in variants}) > 1:
                raise InputError(f"Only some variants of {self.key!r} have a weight. Give all one, or none.")

    def _check_times(self) -> None:
        phases = [(f"phase {number}", phase.start) for number, phase in enumerate(self.phases, 2)]
        times = [(what, at) for what, at in [("the start", self.start), *phases, ("the end", self.end)] if at]
        for what, at in times:
            if at.tzinfo is None:
                raise InputError(f"The time of {what} has no zone. Pass an aware datetime.")
        for (first, earlier), (second, later) in pairwise(times):
            if later <= earlier:
                raise InputError(
                    f"In {self.key!r}, {second} ({brief_time(later)}) must come after "
                    f"{first} ({brief_time(earlier)})."
                )

    def _check_numbers(self) -> None:
        if not 0 <= self.coverage <= 1:
            raise InputError(f"The coverage must lie from 0% to 100%, not {self.coverage:.0%}.")
        if not MIN_ALPHA <= self.alpha < 0.5:
            raise InputError(f"alpha must lie from {MIN_ALPHA} to below 0.5, such as 0.05, not {self.alpha}.")
        if not 1 <= self.planned_events <= MAX_PLANNED_EVENTS:
            raise InputError(f"The planned events must number from 1 to {MAX_PLANNED_EVENTS:,}.")
        if self.lookback < timedelta(0):
            raise InputError("The lookback cannot be negative. Use one like 30s.")
        if self.quiet_after <= timedelta(0):
            raise InputError("The time after which a feed counts as quiet must be above 0, such as 1h.")

    def _check_rollout(self) -> None:
        if not self.steps and (self.hold is not None or self.then):
            raise InputError("`hold` and `then` belong to a rollout. Give its steps too, as in 1%,10%,100%.")
        if not all(lower < higher <= 1 for lower, higher in pairwise((0, *self.steps))):
            given = ",".join(map(format_share, self.steps))
            raise InputError(f"The steps must rise from above 0%, as in 1%,10%,50%,100%, unlike {given}.")
        if self.then and len(self.variants) > 2:
            raise InputError(
                f"{self.key!r} has several treatments, and a rollout does not choose between them. "
                "Leave out `then`, and ship the winner with `quantab experiment ship`."
            )
        if self.shipped is not None:
            check_choice("variant to ship", self.shipped, self.variant_names)

    @property
    def variant_names(self) -> tuple[str, ...]:
        return tuple(variant.name for variant in self.variants)

    @property
    def splits(self) -> tuple[tuple[Variant, ...], ...]:
        """The variants with their weights, for each phase in turn."""
        return (self.variants, *(phase.variants for phase in self.phases))

    @property
    def control(self) -> str:
        return self.variants[0].name

    @property
    def default_variant(self) -> str:
        """What a user gets who is not assigned: the shipped variant, or else the control."""
        return self.shipped or self.control

    @property
    def rolled_back_at(self) -> datetime | None:
        """The time since which no user should get a treatment, if it is stopped."""
        return None if self.shipped else self.unshipped_at or self.stopped_at

    @property
    def step_hold(self) -> timedelta:
        return _DEFAULT_HOLD if self.hold is None else self.hold

    @property
    def next_step(self) -> float | None:
        return next((step for step in self.steps if step > self.coverage), None)

    @property
    def own_guardrails(self) -> tuple[Guardrail, ...]:
        return tuple(each for each in self.guardrails if each.measure not in self.inherited)

    def inheriting(self, offered: Sequence[Guardrail]) -> Self:
        """The experiment with its own guardrails, and each of the store's that it has not declined."""
        own = self.own_guardrails
        declined = {*self.opt_out, *(str(each.measure) for each in own)}
        taken = [each for each in offered if declined.isdisjoint((str(each.measure), "all"))]
        return replace(self, guardrails=(*own, *taken), inherited=tuple(each.measure for each in taken))

    def shipping(self, variant: str, at: datetime) -> Self:
        """The experiment with `variant` shipped. A window that a stop has closed stays as it is."""
        check_choice("variant to ship", variant, self.variant_names)
        closed = self.stopped_at or at
        return replace(self, shipped=variant, stopped_at=closed, stop_reason=None, unshipped_at=None)

    @property
    def all_measures(self) -> tuple[Measure, ...]:
        """The experiment's deciding measures, its watched ones, then those that only a guardrail names."""
        return tuple(
            dict.fromkeys(
                [*self.measures, *self.watch, *(guardrail.measure for guardrail in self.guardrails)]
            )
        )

    @property
    def metric_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(measure.metric for measure in self.all_measures))

    @property
    def destination_names(self) -> tuple[str, ...]:
        """Every destination that the experiment or one of its guardrails notifies."""
        by_guardrails = [name for guardrail in self.guardrails for name in guardrail.notify]
        return tuple(dict.fromkeys([*self.notify, *by_guardrails]))

    @property
    def phase_count(self) -> int:
        return len(self.phases) + 1

    def window(self, phase: int | None = None) -> Window:
        """The given phase, or the latest. It closes at the declared end, the next phase or a stop."""
        number = self.phase_count if phase is None else phase
        if not 1 <= number <= self.phase_count:
            raise NotFoundError(f"{self.key!r} has no phase {phase}. Its latest is {self.phase_count}.")
        starts = [self.start, *(later.start for later in self.phases), None]
        start = starts[number - 1]
        end = min(filter(None, (starts[number], self.end, self.stopped_at)), default=None)
        pauses = tuple(
            pause
            for pause in self.pauses
            if (start is None or pause.end > start) and (end is None or pause.start < end)
        )
        return Window(phase=number, start=start, end=end, variants=self.splits[number - 1], pauses=pauses)

    def state(self, now: datetime) -> Stage:
        if self.stopped_at is not None:
            return "shipped" if self.shipped else "stopped"
        if self.end is not None and now >= self.end:
            return "ended"
        return "scheduled" if self.start is not None and now < self.start else "running"

    def is_finished(self, now: datetime) -> bool:
        return self.state(now) in ("stopped", "shipped", "ended")

    def horizon(self, now: datetime, phase: int | None = None) -> Literal["fixed", "anytime"]:
        """The kind of test: `fixed` only for a window that ran to an end chosen without sight of the data."""
        reached = self.end is not None and now >= self.end and self.window(phase).end == self.end
        return "fixed" if reached and not self.end_moved else "anytime"

    def schedule(self, job: str) -> Schedule:
        return self.schedules.get(job, DEFAULT_SCHEDULES[job])

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        """Read a stored body. Release 0.1.0 kept what Python callers passed, such as 1e5 or "no"."""
        meant = {
            name: str(body[name]).strip().lower() not in _SPELLINGS_OF_FALSE
            for name in ("live_aa", "variance_reduction")
        }
        return super().from_dict({**body, **meant, "planned_events": round(body["planned_events"])})
