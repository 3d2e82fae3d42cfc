"""The experiments' series on `/metrics`, from what the monitor last stored."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import Connection

from quantab_platform.domain.experiment import Experiment, Stage
from quantab_platform.errors import StoreError
from quantab_platform.server.group_worker import GroupWorker
from quantab_platform.server.refusals import Limits
from quantab_platform.store.database import Store
from quantab_platform.store.monitor import alerts

# A gauge's name after `quantab_`, its labels and its value.
_Sample = tuple[str, dict[str, str], float]

_HELP = {
    "experiment_state": "1 for the state that the experiment is in.",
    "experiment_coverage_ratio": "The share of users who enter.",
    "experiment_trustworthy": "0 while a failed check withholds verdicts.",
    "experiment_look_timestamp_seconds": "When the monitor last read its events.",
    "experiment_fresh_timestamp_seconds": "Up to when that look had this metric from every variant.",
    "guardrail_state": "1 for the state that the guardrail is in.",
    "guardrail_harm": "The estimate of harm and its bounds: a fraction of control, or in the metric's unit.",
    "guardrail_tolerance": "The harm that is acceptable, on the same scale.",
    "rollout_state": "1 for the state that the rollout is in.",
    "rollout_hold_timestamp_seconds": "When the hold of its present step is over.",
    "alerts_open": "Alerts that are neither resolved nor acknowledged.",
    "jobs": "Scheduled jobs that are overdue or failing.",
    "status_readable": "0 if the store did not answer, so that the series from its looks are missing.",
}


class Series:
    """The source of those series. A store that is down or slow holds up no scrape."""

    def __init__(self, store: Store, limits: Limits) -> None:
        self._store, self._seconds = store, limits.status_seconds
        self._reader = GroupWorker("quantab-status", self._read, limits.open_requests)

    async def text(self, experiments: Collection[Experiment]) -> bytes:
        looked: list[_Sample] | None = None
        with suppress(StoreError, TimeoutError):
            looked = await self._reader.ask(experiments, self._seconds)
        now, samples = self._store.now(), list(looked or ())
        for each in experiments:
            labels = {"experiment": each.key}
            samples += _one_of("experiment_state", labels, each.state(now), get_args(Stage))
            samples.append(("experiment_coverage_ratio", labels, each.coverage))
        return generate_latest(_Gauges([*samples, ("status_readable", {}, looked is not None)]))

    def _read(self, callers: list[Collection[Experiment]]) -> list[list[_Sample]]:
        with self._store.read() as connection:
            return [list(_of_store(connection, callers[-1], self._store.now()))] * len(callers)


class _Gauges(Collector):
    """Samples as Prometheus's library takes them."""

    def __init__(self, samples: Iterable[_Sample]) -> None:
        self._families = {name: GaugeMetricFamily(f"quantab_{name}", text) for name, text in _HELP.items()}
        for name, labels, value in samples:
            self._families[name].add_sample(f"quantab_{name}", labels, float(value))

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def _one_of(name: str, labels: dict[str, str], present: str, states: Iterable[str]) -> list[_Sample]:
    return [(name, labels | {"state": state}, state == present) for state in states]


def _of_store(connection: Connection, experiments: Iterable[Experiment], now: datetime) -> Iterator[_Sample]:
    from quantab_platform.monitoring.jobs.service import statuses

    yield "alerts_open", {}, sum(alert.state == "open" for alert in alerts.find(connection, only_open=True))
    jobs = statuses(connection, now)
    for state in ("overdue", "failing"):
        yield "jobs", {"state": state}, sum(job.state == state for job in jobs)
    for experiment in experiments:
        if experiment.state(now) == "running":
            yield from _of_experiment(connection, experiment, now)


def _of_experiment(connection: Connection, experiment: Experiment, now: datetime) -> Iterator[_Sample]:
    from quantab_platform.analysis import model
    from quantab_platform.monitoring import rollout, status

    labels = {"experiment": experiment.key}
    look, guardrails = status.last_seen(connection, experiment, now)
    if look:
        yield "experiment_look_timestamp_seconds", labels, look.created.timestamp()
        yield "experiment_trustworthy", labels, look.trustworthy
        for metric, health in look.health.metrics.items():
            if until := health.whole_until:
                yield "experiment_fresh_timestamp_seconds", labels | {"metric": metric}, until.timestamp()
    if progress := rollout.progress(connection, experiment, now):
        yield from _one_of("rollout_state", labels, progress.state, get_args(rollout.RolloutState))
        yield "rollout_hold_timestamp_seconds", labels, progress.hold_until.timestamp()
    for each in guardrails:
        named = labels | {"measure": each.measure, "variant": each.variant}
        yield from _one_of("guardrail_state", named, each.state, (*get_args(model.State), "not-checked"))
        if each.harm and each.allowed_harm is not None:
            named |= {"scale": "relative" if each.harm_is_relative else "absolute"}
            yield "guardrail_tolerance", named, each.allowed_harm
            for bound in ("low", "estimate", "high"):
                yield "guardrail_harm", named | {"bound": bound}, getattr(each.harm, bound)
