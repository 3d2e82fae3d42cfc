"""An analysis: its results, with the health of their data and all that is needed to compute them again."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, Literal, Self

from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.times import iso, optional_iso, optional_time, parse_time
from quantab_platform.stats.results import Interval, Note, Result, jsonable

Kind = Literal["analysis", "exploratory", "guardrails"]
GuardrailState = Literal["breached", "safe", "watching", "insufficient-data"]

# With one of these, the arms may differ for reasons other than the variant, so no verdict is given.
WITHHOLDING = frozenset(
    {"sample-ratio", "split-drift", "measured-share", "aa-failed", "live-aa-difference", "import-unfinished"}
)
BLOCKING_SAFE = WITHHOLDING | {"multiple-exposures"}


@dataclass(frozen=True)
class HealthCheck:
    status: Literal["pass", "fail", "not-checked"]
    p_value: float | None = None


@dataclass(frozen=True, kw_only=True)
class MetricHealth:
    """By variant: the users exposed, those with an event, their events, and the events above the cap.

    `measured_share` tests whether the variants have the same share of exposed users with an event.
    """

    exposed_users: Mapping[str, int]
    measured_users: Mapping[str, int]
    events: Mapping[str, int]
    capped: Mapping[str, int]
    dropped: Mapping[str, int]
    measured_share: HealthCheck
    newest_event: datetime | None

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "newest_event": optional_iso(self.newest_event)}

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        read = {
            "measured_share": HealthCheck(**body["measured_share"]),
            "newest_event": optional_time(body["newest_event"]),
        }
        return cls(**{**body, **read})


@dataclass(frozen=True, kw_only=True)
class Health:
    """`problems` has a note for each thing that is wrong; those outside BLOCKING_SAFE only warn.

    `importing` says that a file with this experiment's data was being loaded, so guardrails should wait.
    """

    srm: HealthCheck
    steady_split: HealthCheck
    exposed_users: Mapping[str, int]
    multiple_exposures: int
    unknown_variants: Mapping[str, int]
    exposures_missing_id: int
    exposures_after_stop: int
    newest_exposure: datetime | None
    newest_exposure_after_stop: datetime | None
    metrics: Mapping[str, MetricHealth]
    aa: Mapping[str, str]
    importing: bool
    problems: tuple[Note, ...] = ()

    @property
    def codes(self) -> set[str]:
        return {problem.code for problem in self.problems}

    @property
    def withholding(self) -> tuple[Note, ...]:
        return tuple(problem for problem in self.problems if problem.code in WITHHOLDING)

    @property
    def trustworthy(self) -> bool:
        return not self.withholding

    @property
    def blocks_safe(self) -> bool:
        return bool(self.codes & BLOCKING_SAFE)

    @property
    def events_before_exposure(self) -> int:
        return sum(metric.dropped.get("before_exposure", 0) for metric in self.metrics.values())

    def to_dict(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "newest_exposure": optional_iso(self.newest_exposure),
            "newest_exposure_after_stop": optional_iso(self.newest_exposure_after_stop),
            "metrics": {name: metric.to_dict() for name, metric in self.metrics.items()},
            "problems": [problem.to_dict() for problem in self.problems],
            "events_before_exposure": self.events_before_exposure,
        }

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        read = {
            "srm": HealthCheck(**body["srm"]),
            "steady_split": HealthCheck(**body["steady_split"]),
            "newest_exposure": optional_time(body["newest_exposure"]),
            "newest_exposure_after_stop": optional_time(body["newest_exposure_after_stop"]),
            "metrics": {name: MetricHealth.from_dict(metric) for name, metric in body["metrics"].items()},
            "problems": tuple(map(Note.from_dict, body["problems"])),
        }
        return cls(**{name: read.get(name, body[name]) for name in cls.__dataclass_fields__})


@dataclass(frozen=True, kw_only=True)
class Standing:
    """One guardrail for one treatment.

    `harm` and `detectable`, the smallest harm that would show by now, are fractions of control if `relative`,
    and otherwise in the statistic's own unit. `why` explains a state that the bounds alone do not.
    """

    guardrail: Guardrail
    result: Result
    state: GuardrailState
    harm: Interval | None
    detectable: float | None
    relative: bool = False
    why: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.result.to_dict(),
            "state": self.state,
            "guardrail": self.guardrail.to_dict(),
            "harm": self.harm and self.harm.to_dict(),
            "detectable": jsonable(self.detectable),
            "harm_is_relative": self.relative,
            "why": self.why,
        }

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        return cls(
            guardrail=Guardrail.from_dict(body["guardrail"]),
            result=Result.from_dict(body),
            state=body["state"],
            harm=body["harm"] and Interval.from_dict(body["harm"]),
            detectable=body["detectable"],
            relative=body["harm_is_relative"],
            why=body["why"],
        )


@dataclass(frozen=True, kw_only=True)
class Segment:
    """The results for one value of a dimension. The value is empty for events that lack it."""

    dimension: str
    value: str
    results: tuple[Result, ...]

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "results": [result.to_dict() for result in self.results]}

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        return cls(**{**body, "results": tuple(map(Result.from_dict, body["results"]))})


@dataclass(frozen=True, kw_only=True)
class Request:
    """What was asked for. Empty `measures` are the experiment's own, and no `phase` is the latest."""

    measures: tuple[str, ...] = ()
    method: str | None = None
    by: str | None = None
    where: Mapping[str, str] = field(default_factory=dict)
    phase: int | None = None
    curves: bool = False
    resamples: int = 1000
    seed: int | None = None

    def __post_init__(self) -> None:
        tidy = {
            "measures": tuple(dict.fromkeys(str(Measure.parse(text)) for text in self.measures)),
            "by": self.by and self.by.lower(),
            "where": {dimension.lower(): str(value) for dimension, value in self.where.items()},
        }
        for name, value in tidy.items():
            object.__setattr__(self, name, value)

    def to_dict(self) -> dict[str, Any]:
        return dict(jsonable(asdict(self)))

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        return cls(**body)


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """`id` is None until it is stored. A look at the guardrails has `standings`, one for each of its results.

    `commit` is the last commit that it saw, and `definition` the experiment's version at that commit.
    `metrics` are the definitions that it used, by name. The window's `end` is None while it is open.
    """

    id: int | None = None
    kind: Kind
    experiment: str
    definition: int
    commit: int
    created: datetime
    version: str
    request: Request
    source: Mapping[str, Any]
    phase: int
    start: datetime | None
    end: datetime | None
    metrics: Mapping[str, Metric]
    health: Health
    results: tuple[Result, ...]
    standings: tuple[Standing, ...] = ()
    segments: tuple[Segment, ...] = ()
    curves: tuple[Mapping[str, Any], ...] = ()
    notes: tuple[Note, ...] = ()

    @property
    def trustworthy(self) -> bool:
        return self.health.trustworthy

    @property
    def newest_event(self) -> datetime | None:
        return max(
            filter(None, (metric.newest_event for metric in self.health.metrics.values())), default=None
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": self.kind,
            "experiment": self.experiment,
            "trustworthy": self.trustworthy,
            "results": [entry.to_dict() for entry in self.standings or self.results],
            "segments": [segment.to_dict() for segment in self.segments],
            "curves": list(self.curves),
            "notes": [note.to_dict() for note in self.notes],
            "health": self.health.to_dict(),
            "window": {"phase": self.phase, "start": optional_iso(self.start), "end": optional_iso(self.end)},
            "newest_event": optional_iso(self.newest_event),
            "created": iso(self.created),
            "version": self.version,
            "commit": self.commit,
            "definition": self.definition,
            "metrics": {name: metric.to_dict() for name, metric in self.metrics.items()},
            "request": self.request.to_dict(),
            "source": dict(self.source),
        }

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        return cls(
            **{
                name: body[name]
                for name in ("id", "kind", "experiment", "definition", "commit", "version", "source")
            },
            created=parse_time(body["created"]),
            request=Request.from_dict(body["request"]),
            phase=body["window"]["phase"],
            start=optional_time(body["window"]["start"]),
            end=optional_time(body["window"]["end"]),
            metrics={name: Metric.from_dict(metric) for name, metric in body["metrics"].items()},
            health=Health.from_dict(body["health"]),
            results=tuple(map(Result.from_dict, body["results"])),
            standings=tuple(Standing.from_dict(entry) for entry in body["results"] if "state" in entry),
            segments=tuple(map(Segment.from_dict, body["segments"])),
            curves=tuple(body["curves"]),
            notes=tuple(map(Note.from_dict, body["notes"])),
        )
