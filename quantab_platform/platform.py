"""The public facade: everything that the command line does, for Python callers."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import sqlalchemy as sa

from quantab_platform.store.database import Clock, Store, utc_now

if TYPE_CHECKING:
    from quantab_platform.analysis.model import Analysis
    from quantab_platform.analysis.results import Results
    from quantab_platform.catalog.experiments import Experiments
    from quantab_platform.catalog.guardrails import Guardrails
    from quantab_platform.catalog.keys import Keys
    from quantab_platform.catalog.metrics import Metrics
    from quantab_platform.ingest.service import Ingest
    from quantab_platform.lifecycle.database import Database
    from quantab_platform.lifecycle.users import Users
    from quantab_platform.monitoring.alerts import Alerts
    from quantab_platform.monitoring.jobs import Jobs
    from quantab_platform.monitoring.monitor import Monitor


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
        from quantab_platform.analysis.results import Results

        return Results(self.store)

    @cached_property
    def alerts(self) -> "Alerts":
        from quantab_platform.monitoring.alerts import Alerts

        return Alerts(self.store)

    @cached_property
    def jobs(self) -> "Jobs":
        from quantab_platform.monitoring.jobs import Jobs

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

    def apply(self, *args: Any, **options: Any) -> Any:
        from quantab_platform.catalog.apply import apply

        return apply(self.store, *args, **options)

    def analyze(self, *args: Any, **options: Any) -> Any:
        from quantab_platform.analysis.run import analyze

        return analyze(self.store, *args, **options)

    def check(self, *args: Any, **options: Any) -> Any:
        from quantab_platform.monitoring.check import check

        return check(self.store, *args, **options)

    def status(self, *args: Any, **options: Any) -> Any:
        from quantab_platform.monitoring.status import status

        return status(self.store, *args, **options)

    def aa(self, *args: Any, **options: Any) -> Any:
        from quantab_platform.analysis.aa import run_aa

        return run_aa(self.store, *args, **options)

    def plan(self, *args: Any, **options: Any) -> Any:
        from quantab_platform.analysis.planning import plan

        return plan(self.store, *args, **options)

    def report(self, *args: Any, **options: Any) -> Any:
        from quantab_platform.reporting.report import build_report

        return build_report(self.store, *args, **options)

    def export(self, *args: Any, **options: Any) -> Any:
        from quantab_platform.lifecycle.export import export

        return export(self.store, *args, **options)
