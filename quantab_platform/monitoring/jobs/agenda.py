"""Finding the jobs that are due, at a cost that follows the work to do and not the number of experiments."""

from collections.abc import Collection
from datetime import datetime, timedelta

from sqlalchemy import Connection

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import to_us
from quantab_platform.monitoring.alerts import kinds
from quantab_platform.monitoring.jobs import inputs, late, schedule
from quantab_platform.monitoring.jobs.schedule import KINDS, WHOLE_STORE, Job
from quantab_platform.store import definitions
from quantab_platform.store.database import Store, commit_number
from quantab_platform.store.definition_cache import ExperimentCache
from quantab_platform.store.monitor import alerts, jobs
from quantab_platform.store.monitor.jobs import Sweep

# Cron starts a process a little earlier or later each time, which must not cost a whole interval.
_JITTER = timedelta(seconds=5)


class Agenda:
    """When each experiment next needs attention. Until then, or until it changes, its rows are not read.

    Another monitor cannot bring that time forward, since it too runs only the jobs that are due.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache = ExperimentCache()
        self._retention: timedelta | None = None
        self._metrics_commit = 0
        self._plans: dict[str, tuple[str, str]] = {}
        # An experiment that only late data can wake has no entry.
        self._wakes: dict[str, datetime] = {}
        self._asked: datetime | None = None

    def due(self, *, sweep: bool, early: bool = False) -> list[Job]:
        """The jobs to run now, most urgent first.

        `sweep` looks for late data in experiments that are over. `early` includes what is all but due.
        """
        now = self._store.now()
        with self._store.read() as connection:
            self._catch_up(connection, now)
            soon = now + _JITTER if early else now
            last = jobs.last_sweep(connection) if sweep else None
            suspects = self._suspects(connection, last, now) if last else set()
            found = self._jobs(
                connection, suspects.union(key for key, at in self._wakes.items() if at <= soon), now
            )
            suspected = [job for job in found if job.id.experiment in suspects]
            stale = {job.id for job in suspected if _is_stale(connection, job, now)}
            # A job that is running, or is yet to, may have read its inputs before the data came.
            unsettled = frozenset(
                job.id.experiment for job in suspected if job.id in stale or not job.awaits_change
            )
            swept = Sweep(commit_number(connection), to_us(now), unsettled) if last else None
        # With the clock set back, an experiment may run and end a second time.
        if last and swept and (suspects or swept.at_us < last.at_us):
            with self._store.write() as commit:
                jobs.save_sweep(commit.connection, swept)
        due = [
            job for job in found if _is_time(job, now, early) and (job.id in stale or not job.awaits_change)
        ]
        return sorted(
            due, key=lambda job: (KINDS.index(job.id.kind), job.state.started_us if job.state else 0)
        )

    def _catch_up(self, connection: Connection, now: datetime) -> None:
        # If this fails halfway, the next call starts afresh.
        asked, self._asked = self._asked, None
        changed, shared = self._cache.refresh(connection), (self._retention, self._metrics_commit)
        if changed is not None or asked is None:
            self._retention = definitions.settings(connection).retention
            self._metrics_commit = definitions.last_commit_of(connection, "metric")
        # Either can make any experiment's jobs due.
        if asked is None or now < asked or shared != (self._retention, self._metrics_commit):
            changed = {WHOLE_STORE, *self._cache.experiments}
        for key in changed or ():
            self._wakes[key] = now
            self._plans.pop(key, None)
        self._asked = now

    def _suspects(self, connection: Connection, last: Sweep, now: datetime) -> set[str]:
        """The keys of the stored experiments that are over, and may have something to do."""
        over = [
            each for each in self._cache.experiments.values() if each.source is None and each.is_finished(now)
        ]
        keys = late.touched(connection, over, last) | last.unsettled if over else set()
        return keys.intersection(each.key for each in over)

    def _jobs(self, connection: Connection, keys: Collection[str], now: datetime) -> list[Job]:
        """The jobs of some experiments, noting when each experiment must be seen to again."""
        states, found = jobs.states(connection, keys) if keys else {}, []
        for key in sorted(keys):
            if experiment := self._cache.experiments.get(key):
                own = schedule.jobs_of(experiment, self._plan(experiment, now), states, self._retention, now)
                times = [at for at in (experiment.start, experiment.end) if at and at > now]
            else:
                own, times = schedule.store_jobs(states, self._retention) if key == WHOLE_STORE else [], []
            for job in own:
                if job.is_running(now):
                    times.append(now)
                elif not job.awaits_change and (upcoming := job.next_run(now)):
                    times.append(upcoming)
            if times:
                self._wakes[key] = min(times)
            else:
                self._wakes.pop(key, None)
            found += own
        return found

    def _plan(self, experiment: Experiment, now: datetime) -> str:
        stage, known = experiment.state(now), self._plans.get(experiment.key)
        if known is None or known[0] != stage:
            known = self._plans[experiment.key] = stage, schedule.plan_of(experiment, now)
        return known[1]


def _is_time(job: Job, now: datetime, early: bool) -> bool:
    slack = min(_JITTER, job.schedule.interval / 10) if early and job.schedule.interval else timedelta(0)
    upcoming = job.next_run(now)
    return upcoming is not None and upcoming <= now + slack


def _is_stale(connection: Connection, job: Job, now: datetime) -> bool:
    """Whether a job that awaits a change has had one."""
    if not (job.awaits_change and job.experiment and job.state):
        return False
    # An alert on exposures after a stop recovers by time alone, with no new data.
    if job.urgent and job.id.experiment in alerts.experiments_with_open(connection, kinds.AFTER_STOP):
        return True
    return inputs.of(connection, job.experiment, job.id.kind, now) != job.state.inputs
