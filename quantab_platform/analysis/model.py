"""An analysis: its results, with the health of their data and all that is needed to compute them again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, ClassVar, Literal, Self

from quantab_platform.analysis.problems import effect
from quantab_platform.analysis.recommendation import Recommendation
from quantab_platform.domain.codec import Document
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.times import brief_time, parse_time
from quantab_platform.errors import InputError
from quantab_platform.stats.results import Interval, Note, Result

AnalysisKind = Literal["analysis", "exploratory", "guardrails"]
View = Literal["whole", "recent", "like-for-like", "unadjusted", "missing-as-worst"]
State = Literal["breached", "safe", "watching", "insufficient-data"]


@dataclass(frozen=True)
class HealthCheck(Document):
    status: Literal["pass", "fail", "not-checked"]
    p_value: float | None = None


@dataclass(frozen=True, kw_only=True)
class MetricHealth(Document):
    """One metric's counts by variant: users exposed, those with an event, events, and events above the cap.

    `measured_share` tests whether the variants have the same share of exposed users with an event.
    `fresh_until` is the latest time since which several of a variant's users have sent one.
    """

    exposed_users: Mapping[str, int]
    measured_users: Mapping[str, int]
    events: Mapping[str, int]
    capped: Mapping[str, int]
    dropped: Mapping[str, int]
    measured_share: HealthCheck
    newest_event: datetime | None
    fresh_until: Mapping[str, datetime | None] = field(default_factory=dict)

    @property
    def whole_until(self) -> datetime | None:
        """Up to when there are events from every variant."""
        times = list(self.fresh_until.values())
        return min(filter(None, times)) if times and all(times) else None

    @property
    def is_rare(self) -> bool:
        """Whether most users have no event in any variant, as with orders or errors."""
        return all(
            2 * self.measured_users[variant] < users for variant, users in self.exposed_users.items() if users
        )

    @property
    def compares_unlike_users(self) -> bool:
        """Whether the variant changed who is among those few. That spoils this metric's results alone."""
        return self.is_rare and self.measured_share.status == "fail"

    def would_have_brought(self, quiet: timedelta, age: timedelta) -> float:
        """The users that a quiet time would have had, at the pace of an experiment this old."""
        return sum(self.measured_users.values()) * min(quiet / age, 1) if age else 0.0


@dataclass(frozen=True, kw_only=True)
class Health(Document):
    """The state of an experiment's data, with a note in `problems` for each thing that is wrong.

    `importing` says that a file with this experiment's data was being loaded, so guardrails should wait.
    `unfinished_until` is the latest time in any such file that is not yet loaded in full.
    """

    srm: HealthCheck
    steady_split: HealthCheck
    exposed_users: Mapping[str, int]
    multiple_exposures: int
    unknown_variants: Mapping[str, int]
    exposures_missing_id: int
    exposures_dropped: Mapping[str, int] = field(default_factory=dict)
    exposures_after_stop: int
    newest_exposure: datetime | None
    newest_exposure_after_stop: datetime | None
    metrics: Mapping[str, MetricHealth]
    aa: Mapping[str, str]
    importing: bool
    unfinished_until: datetime | None = None
    first_exposure: datetime | None = None
    problems: tuple[Note, ...] = ()

    json_extras = ("events_before_exposure",)

    @property
    def codes(self) -> set[str]:
        return {problem.code for problem in self.problems}

    @property
    def withholding(self) -> tuple[Note, ...]:
        return tuple(problem for problem in self.problems if effect(problem.code).withholds)

    @property
    def trustworthy(self) -> bool:
        return not self.withholding

    @property
    def events_before_exposure(self) -> int:
        return sum(metric.dropped.get("before_exposure", 0) for metric in self.metrics.values())


@dataclass(frozen=True, kw_only=True)
class Standing(Document):
    """One guardrail for one treatment.

    `harm` and `detectable`, the smallest harm that would show by now, are fractions of control if `relative`,
    and otherwise in the statistic's own unit. `why` explains a state that the bounds alone do not. `view` is
    the way of looking at the events that decided, and `since` the start of a recent one.
    """

    guardrail: Guardrail
    result: Result
    state: State
    harm: Interval | None
    detectable: float | None
    relative: bool = False
    why: str | None = None
    view: View = "whole"
    since: datetime | None = None

    json_names: ClassVar = {"relative": "harm_is_relative"}

    @property
    def subject(self) -> tuple[str, str]:
        """The measure and the treatment."""
        return str(self.guardrail.measure), self.result.treatment.variant

    def allowed_harm(self, metric: Metric) -> float:
        """The tolerance, on the scale of `harm`."""
        tolerance = self.guardrail.tolerance
        margin = tolerance.margin(metric, self.guardrail.measure.statistic)
        # No ratio can be taken to a control of zero or less, so there the harm is a plain difference.
        rescaled = tolerance.relative and not self.relative
        return margin * abs(self.result.control.estimate or 0) if rescaled else margin

    def to_dict(self) -> dict[str, Any]:
        body = super().to_dict()
        return {**body.pop("result"), **body}

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        return super().from_dict({**body, "result": body})


@dataclass(frozen=True, kw_only=True)
class Segment(Document):
    """The results for one value of a dimension. The value is empty for events that lack it.

    Crossed dimensions and their values are joined by commas, and stand apart in `where`.
    """

    dimension: str
    value: str
    results: tuple[Result, ...]
    where: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class SegmentTest(Document):
    """Whether one measure's effect differs among the `segments` that have a result: it does if p < alpha."""

    measure: str
    variant: str
    segments: int
    p_value: float
    alpha: float


@dataclass(frozen=True, kw_only=True)
class Need(Document):
    """What a deciding measure that shows no change yet could show, for one treatment.

    The days are those until the change seen so far, or one `worth_finding`, would probably show. None is over
    a year. `detectable` would show by the declared end. Changes are in the statistic's own unit.
    """

    measure: str
    variant: str
    seen_days: int | None
    worth_finding: float | None
    worth_finding_days: int | None
    detectable: float | None

    @property
    def days(self) -> int | None:
        return min(
            (each for each in (self.seen_days, self.worth_finding_days) if each is not None), default=None
        )


@dataclass(frozen=True, kw_only=True)
class Outlook(Document):
    """About how many more `days` a running experiment needs, and `until` what."""

    until: Literal["end", "visible", "decided", "out-of-reach", "unknown"]
    days: float | None
    needs: tuple[Need, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Request(Document):
    """What was asked for. Empty `measures` are the experiment's own, and no `phase` is the latest.

    `by` names dimensions, or `day`, with commas between them.
    """

    measures: tuple[str, ...] = ()
    method: str | None = None
    by: str | None = None
    where: Mapping[str, str] = field(default_factory=dict)
    since: datetime | None = None
    until: datetime | None = None
    within: tuple[str, ...] = ()
    phase: int | None = None
    curves: bool = False
    resamples: int = 1000
    seed: int | None = None

    def __post_init__(self) -> None:
        tidy = {
            "measures": tuple(dict.fromkeys(str(Measure.parse(text)) for text in self.measures)),
            "by": self.by and ",".join(dict.fromkeys(name.strip() for name in self.by.lower().split(","))),
            "within": tuple(dict.fromkeys(name.lower() for name in self.within)),
            "where": {dimension.lower(): str(value) for dimension, value in self.where.items()},
        }
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        if self.since and self.until and self.since >= self.until:
            raise InputError(
                f"--since ({brief_time(self.since)}) must come before --until ({brief_time(self.until)})."
            )

    @classmethod
    def of(
        cls,
        by: str | Sequence[str] | None,
        where: Mapping[str, str] | None,
        since: str | datetime | None,
        until: str | datetime | None,
        **others: Any,
    ) -> Self:
        """A request from arguments as callers give them."""
        return cls(
            by=(by if isinstance(by, str) else ",".join(by or ())) or None,
            where=where or {},
            since=parse_time(since) if since else None,
            until=parse_time(until) if until else None,
            **others,
        )

    @property
    def dimensions(self) -> list[str]:
        return self.by.split(",") if self.by else []

    @property
    def is_narrowed(self) -> bool:
        """Whether it asks about other events than those that were declared, or weighs them otherwise."""
        return bool(self.where or self.since or self.until or self.within)


@dataclass(frozen=True, kw_only=True)
class Analysis(Document, Shown):
    """What one look at an experiment found. A look at the guardrails has a standing for each result.

    `id` is None until it is stored.
    `commit` is the last commit that it saw, and `definition` the experiment's version at that commit.
    `metrics` are the definitions that it used, by name. The window's `end` is None while it is open. `harmed`
    has the segment that carries a result's harm, where one stands out. `recommendation` is the one that was
    given with it, by `analyze` or a report. With curves, it lists the `dimensions` that its events have.
    """

    id: int | None = None
    kind: AnalysisKind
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
    segment_tests: tuple[SegmentTest, ...] = ()
    harmed: tuple[Segment, ...] = ()
    curves: tuple[Mapping[str, Any], ...] = ()
    notes: tuple[Note, ...] = ()
    dimensions: tuple[str, ...] = ()
    outlook: Outlook | None = None
    recommendation: Recommendation | None = None

    json_extras = ("trustworthy", "newest_event")

    @property
    def trustworthy(self) -> bool:
        return self.health.trustworthy

    @property
    def is_over(self) -> bool:
        """Whether its window had closed."""
        return self.end is not None and self.end <= self.created

    @property
    def is_provisional(self) -> bool:
        """Whether it saw half of a file, and no breach apart from that, so that nothing may act on it."""
        return self.health.importing and not any(standing.state == "breached" for standing in self.standings)

    @property
    def newest_event(self) -> datetime | None:
        return max(
            filter(None, (metric.newest_event for metric in self.health.metrics.values())), default=None
        )

    def to_dict(self) -> dict[str, Any]:
        body = super().to_dict()
        body["results"] = body.pop("standings") or body["results"]
        body["window"] = {name: body.pop(name) for name in ("phase", "start", "end")}
        return body

    @classmethod
    def from_dict(cls, body: Mapping[str, Any]) -> Self:
        standings = [entry for entry in body["results"] if "state" in entry]
        return super().from_dict({**body, **body["window"], "standings": standings})
