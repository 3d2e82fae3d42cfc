"""The public facade: everything that the command line does, for Python callers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import sqlalchemy as sa

from quantab_platform.store.database import Clock, Store, utc_now

if TYPE_CHECKING:
    from quantab_platform.analysis.aa import AAReport, Progress
    from quantab_platform.analysis.model import Analysis
    from quantab_platform.analysis.planning import PlanReport
    from quantab_platform.catalog.apply import Applied
    from quantab_platform.catalog.experiments import Experiments
    from quantab_platform.catalog.guardrails import Guardrails
    from quantab_platform.catalog.keys import Keys
    from quantab_platform.catalog.metrics import Metrics
    from quantab_platform.domain.experiment import IdColumn
    from quantab_platform.guardrails.gate import Gate
    from quantab_platform.ingest.service import Ingest
    from quantab_platform.lifecycle.database import Database
    from quantab_platform.lifecycle.export import Export
    from quantab_platform.lifecycle.users import Users
    from quantab_platform.monitoring.alerts.service import Alerts
    from quantab_platform.monitoring.jobs.service import Jobs
    from quantab_platform.monitoring.monitor import Monitor
    from quantab_platform.monitoring.rollout import Rollout
    from quantab_platform.monitoring.status import Status, StatusReader
    from quantab_platform.reporting.report import Report
    from quantab_platform.results import Results


class Platform:
    """One store, by URL or through the host application's Engine. Safe to share between threads.

    Each part is imported on first use, so that a command pays only for what it runs.
    """

    def __init__(
        self, database: str | sa.URL | sa.Engine = "sqlite:///quantab.db", *, clock: Clock = utc_now
    ) -> None:
        self.store = Store(database, clock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.store.close()

    @cached_property
    def metrics(self) -> "Metrics":
        from quantab_platform.catalog.metrics import Metrics

        return Metrics(self.store)

    @cached_property
    def experiments(self) -> "Experiments":
        from quantab_platform.catalog.experiments import Experiments

        return Experiments(self.store)

    @cached_property
    def guardrails(self) -> "Guardrails":
        from quantab_platform.catalog.guardrails import Guardrails

        return Guardrails(self.store)

    @cached_property
    def keys(self) -> "Keys":
        from quantab_platform.catalog.keys import Keys

        return Keys(self.store)

    @cached_property
    def ingest(self) -> "Ingest":
        from quantab_platform.ingest.service import Ingest

        return Ingest(self.store)

    @cached_property
    def results(self) -> "Results":
        from quantab_platform.results import Results

        return Results(self.store)

    @cached_property
    def alerts(self) -> "Alerts":
        from quantab_platform.monitoring.alerts.service import Alerts

        return Alerts(self.store)

    @cached_property
    def jobs(self) -> "Jobs":
        from quantab_platform.monitoring.jobs.service import Jobs

        return Jobs(self.store)

    @cached_property
    def monitor(self) -> "Monitor":
        from quantab_platform.monitoring.monitor import Monitor

        return Monitor(self.store)

    @cached_property
    def users(self) -> "Users":
        from quantab_platform.lifecycle.users import Users

        return Users(self.store)

    @cached_property
    def db(self) -> "Database":
        from quantab_platform.lifecycle.database import Database

        return Database(self.store)

    def acting_as(self, author: str) -> AbstractContextManager[None]:
        """A `with` block whose changes to definitions the history credits to `author`."""
        from quantab_platform.store.definitions import acting_as

        return acting_as(author)

    def apply(self, path: str | Path, dry_run: bool = False) -> "Applied":
        """Make the store match a TOML file of definitions."""
        from quantab_platform.catalog.apply import apply

        return apply(self.store, path, dry_run)

    def analyze(
        self,
        key: str,
        *,
        measures: Sequence[str] = (),
        method: str | None = None,
        by: str | Sequence[str] | None = None,
        where: Mapping[str, str] | None = None,
        since: str | datetime | None = None,
        until: str | datetime | None = None,
        within: Sequence[str] = (),
        phase: int | None = None,
        curves: bool = False,
        resamples: int = 1000,
        seed: int | None = None,
    ) -> "Analysis":
        """Analyse an experiment and store it. Other measures, methods and segments are exploratory."""
        from quantab_platform.analysis.model import Request
        from quantab_platform.analysis.run import analyze
        from quantab_platform.reporting.advising import advised

        request = Request.of(
            by,
            where,
            since,
            until,
            measures=tuple([measures] if isinstance(measures, str) else measures),
            method=method,
            within=tuple([within] if isinstance(within, str) else within),
            phase=phase,
            curves=curves,
            resamples=resamples,
            seed=seed,
        )
        return analyze(self.store, key, request, advised)

    def check(self, key: str, wait: str | timedelta | None = None) -> "Gate":
        """Judge the guardrails now, or until they are decided. The answer is true only if all are safe."""
        from quantab_platform.monitoring.check import check

        return check(self.store, key, wait)

    def rollout(self, key: str) -> "Rollout | None":
        """Where an experiment's rollout stands and what it waits for, or None if it has none under way."""
        from quantab_platform.monitoring.rollout import progress
        from quantab_platform.store.definitions import experiment

        with self.store.read() as connection:
            return progress(connection, experiment(connection, key), self.store.now())

    @cached_property
    def _status(self) -> "StatusReader":
        from quantab_platform.monitoring.status import StatusReader

        return StatusReader(self.store)

    def status(self) -> "Status":
        """What is wrong now, and the experiments, feeds and jobs at a glance."""
        return self._status.read()

    def aa(
        self,
        key: str | None = None,
        measures: Sequence[str] = (),
        method: str | None = None,
        splits: int = 1000,
        seed: int | None = None,
        progress: "Progress | None" = None,
    ) -> "AAReport":
        """Measure the false-positive rate on random splits of one arm or, without `key`, of all users."""
        from quantab_platform.analysis.aa import run_aa

        return run_aa(self.store, key, measures, method, splits, seed, progress)

    def plan(
        self,
        measure: str,
        effect: str | None = None,
        days: float | None = None,
        power: str | float = 0.8,
        alpha: float = 0.05,
        split: str | float = 0.5,
        coverage: str | float = 1.0,
        history: str | timedelta = "4w",
        id_column: "IdColumn | None" = None,
        *,
        users_from: str | None = None,
        variance_reduction: bool = True,
    ) -> "PlanReport":
        """The days that an effect needs, or the effect that some days can show, from recent history."""
        from quantab_platform.analysis.planning import plan

        design = power, alpha, split, coverage
        return plan(
            self.store, measure, effect, days, *design, history, id_column, users_from, variance_reduction
        )

    def report(
        self,
        key: str,
        by: str | Sequence[str] | None = None,
        phase: int | None = None,
        *,
        where: Mapping[str, str] | None = None,
        since: str | datetime | None = None,
        until: str | datetime | None = None,
        keep: bool = True,
    ) -> "Report":
        """Analyse an experiment for a report, which `.write(path)` saves as HTML, CSV or JSON."""
        from quantab_platform.analysis.model import Request
        from quantab_platform.reporting.report import build_report

        return build_report(self.store, key, Request.of(by, where, since, until, phase=phase), keep=keep)

    def export(
        self,
        folder: str | Path,
        format: str = "parquet",
        advance: Callable[[int], object] = lambda rows: None,
    ) -> "Export":
        """Write all events and exposures as files that `ingest` reads back."""
        from quantab_platform.lifecycle.export import export

        return export(self.store, folder, format, advance)
