"""One look at one experiment: its definitions and its evidence, from the same snapshot."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from quantab_platform.analysis.model import Analysis, AnalysisKind, Health, Request
from quantab_platform.catalog import hindsight
from quantab_platform.catalog.descriptions import differences
from quantab_platform.domain.experiment import Experiment, Window
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.times import from_us
from quantab_platform.errors import UnsupportedError
from quantab_platform.evidence.protocol import Evidence
from quantab_platform.evidence.stored.evidence import StoredEvidence
from quantab_platform.stats.options import Options
from quantab_platform.stats.results import Horizon, Note
from quantab_platform.store import definitions
from quantab_platform.store.cache import Cache
from quantab_platform.store.database import Store, commit_number
from quantab_platform.version import __version__


@dataclass(frozen=True, kw_only=True)
class Context:
    """All that one look reads: the experiment, its window and its evidence, in one snapshot of the store.

    `as_of` is the earlier commit that is being looked at again, or None for the present.
    `metrics` and `notes` fill up as the work goes on, and end in the analysis.
    """

    connection: sa.Connection
    experiment: Experiment
    window: Window
    evidence: Evidence
    request: Request
    now: datetime
    as_of: int | None
    metrics: dict[str, Metric] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    @contextmanager
    def beside(self, request: Request) -> Iterator["Context"]:
        """Another look in the same snapshot, which need not read a store's events again."""
        window = self.experiment.window(request.phase)
        # An analysis records how much it asked of a warehouse, so there each has its own connection.
        with (
            nullcontext(self.evidence)
            if window == self.window and self.experiment.source is None
            else open_evidence(self.connection, self.experiment, window, self.now, self.as_of)
        ) as evidence:
            yield replace(self, window=window, evidence=evidence, request=request, metrics={}, notes=[])

    @cached_property
    def widened(self) -> tuple[datetime, str] | None:
        """The time of the latest "ramp" or "resume", and which it was."""
        return definitions.last_widening(self.connection, self.experiment.key, self.as_of)

    @cached_property
    def choices(self) -> hindsight.Choices:
        first_us = self.evidence.exposed().first_us if self.experiment.source else None
        return hindsight.Choices(self.connection, self.experiment, first_us, self.as_of)

    @cached_property
    def horizon(self) -> Horizon:
        """The kind of test: `fixed` only for a window that ran to an end declared before there was data."""
        horizon = self.experiment.horizon(self.now, self.window.phase)
        if horizon == "fixed" and self.choices.end_is_late:
            self.notes.append(Note("end-declared-late", hindsight.LATE_END))
            return "anytime"
        return horizon

    def by_metric(self, measures: Sequence[Measure]) -> list[tuple[Metric, list[Measure]]]:
        """Measures grouped so that each metric's events are read once."""
        names = dict.fromkeys(measure.metric for measure in measures)
        if unread := [name for name in names if name not in self.metrics]:
            self._read_metrics(unread)
        return [
            (self.metrics[name], [measure for measure in measures if measure.metric == name])
            for name in names
        ]

    def _read_metrics(self, names: Sequence[str]) -> None:
        self.metrics.update(
            hindsight.metrics_of(self.connection, self.experiment, names, self.now, self.as_of)
        )
        for name in names:
            if changes := differences(
                self.metrics[name], definitions.metric(self.connection, name, self.as_of)
            ):
                message = (
                    f"The metric {name} has changed since this experiment finished "
                    f"({'; '.join(map(str, changes))}). These results keep its earlier definition."
                )
                self.notes.append(Note("metric-changed", message))

    def options(self, horizon: Horizon) -> Options:
        return Options(
            alpha=self.experiment.alpha,
            horizon=horizon,
            planned_events=self.experiment.planned_events,
            variance_reduction=self.experiment.variance_reduction,
            resamples=self.request.resamples,
            seed=self.request.seed,
        )

    def analysis(self, kind: AnalysisKind, health: Health, **findings: Any) -> Analysis:
        first_us = self.evidence.exposed().first_us
        return Analysis(
            kind=kind,
            experiment=self.experiment.key,
            definition=definitions.version(self.connection, "experiment", self.experiment.key, self.as_of),
            commit=commit_number(self.connection) if self.as_of is None else self.as_of,
            created=self.now,
            version=__version__,
            request=self.request,
            source=self.evidence.provenance(),
            phase=self.window.phase,
            start=self.window.start or (None if first_us is None else from_us(first_us)),
            end=self.window.end,
            metrics=self.metrics,
            health=health,
            notes=tuple(self.notes),
            **findings,
        )


@contextmanager
def open_context(
    store: Store, key: str, request: Request, earlier: Analysis | None = None
) -> Iterator[Context]:
    """With `earlier`, everything is read as it stood for that analysis."""
    now, as_of = (store.now(), None) if earlier is None else (earlier.created, earlier.commit)
    with store.read() as connection:
        experiment = definitions.experiment(connection, key, as_of)
        window = experiment.window(request.phase)
        with open_evidence(connection, experiment, window, now, as_of, store.cache) as evidence:
            yield Context(
                connection=connection,
                experiment=experiment,
                window=window,
                evidence=evidence,
                request=request,
                now=now,
                as_of=as_of,
                metrics={} if earlier is None else dict(earlier.metrics),
            )


@contextmanager
def open_evidence(
    connection: sa.Connection,
    experiment: Experiment,
    window: Window,
    now: datetime,
    as_of: int | None = None,
    cache: Cache | None = None,
) -> Iterator[Evidence]:
    """The experiment's data in this snapshot of the store, or at the commit `as_of`, or in its warehouse."""
    if experiment.source is None:
        if cache:
            cache.follow(connection)
        with closing(StoredEvidence(connection, experiment, window, now, as_of, cache)) as stored:
            yield stored
        return
    if as_of is not None:
        raise UnsupportedError(
            f"{experiment.key!r} reads from the source {experiment.source!r}, "
            "which keeps no history of its rows, "
            "so an earlier analysis cannot be recomputed. Run `quantab analyze` for the data as it is now."
        )
    from quantab_platform.evidence.warehouse.evidence import open_source

    with open_source(definitions.source(connection, experiment.source), experiment, window, now) as evidence:
        yield evidence
