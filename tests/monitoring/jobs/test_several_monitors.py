"""Monitors that share a store, die, stall, and run in the background."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler

from quantab_platform import Platform
from quantab_platform.domain.times import from_us
from quantab_platform.errors import ConflictError, StoreUnavailableError
from quantab_platform.monitoring.jobs import loop, pacing, schedule, tasks
from quantab_platform.monitoring.jobs.agenda import Agenda
from quantab_platform.monitoring.jobs.claims import Claims
from quantab_platform.monitoring.monitor import LEASE, Monitor
from quantab_platform.store.monitor import jobs
from tests.support.monitored import DAY, HOUR, MINUTE, SECOND, Watched, add_destination, on_sqlite
from tests.support.waiting import wait_until

# A real monitor, which says when it has found the breach and then lingers before storing it.
DOOMED = """
import sys, time
from quantab_platform import Platform
from quantab_platform.monitoring.jobs import pacing

def lingering(context, look_at=pacing.look_at):
    print(look_at(context).standings[0].state, flush=True)
    time.sleep(600)

pacing.look_at = lingering
Platform(sys.argv[1]).monitor.run()
"""


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr("quantab_platform.monitoring.monitor.POLL_SECONDS", 0.05)
    monkeypatch.setattr(loop, "STOP_SECONDS", 0.2)


@contextmanager
def running(monitor, **options):
    monitor.start(**options)
    try:
        yield
    finally:
        monitor.stop()


@contextmanager
def stuck(monkeypatch, name, module=tasks):
    """The first call of one of the jobs' functions hangs until the block ends."""
    entered, freed, work = threading.Event(), threading.Event(), getattr(module, name)

    def hang(*arguments):
        if not entered.is_set():
            entered.set()
            freed.wait()
        return work(*arguments)

    monkeypatch.setattr(module, name, hang)
    try:
        yield entered
    finally:
        freed.set()
        for thread in threading.enumerate():
            if thread.name in ("quantab-jobs", "quantab-guardrails"):
                thread.join()


def test_racing_monitors_run_each_tick_once(platform, database_url, clock, receiver):
    add_destination(platform.store, "ops", receiver.start().url)
    for key in ("a", "b", "c"):
        Watched(platform, key).feed(100, slowdown=2)
    with Platform(database_url, clock=clock) as other, ThreadPoolExecutor(2) as pool:
        for _ in range(5):
            passes = pool.map(lambda each: each.monitor.run_once(), (platform, other))
            assert sorted(run.job.experiment for done in passes for run in done.runs) == ["a", "b", "c"]
            clock.advance(MINUTE)
    assert sorted(each.json["data"]["experiment"] for each in receiver.requests) == ["a", "b", "c"]


def test_the_work_of_a_monitor_killed_mid_job_is_taken_over(platform, database_url, clock, receiver):
    clock.now = datetime.now(UTC)
    add_destination(platform.store, "ops", receiver.start().url)
    watched = Watched(platform).feed(100, slowdown=2)
    with subprocess.Popen(
        [sys.executable, "-c", DOOMED, database_url], stdout=subprocess.PIPE, text=True
    ) as doomed:
        try:
            assert doomed.stdout.readline() == "breached\n"
            clock.now = datetime.now(UTC)
            assert not platform.monitor.run_once().runs
            assert [job.state for job in platform.jobs.list()] == ["running"]
        finally:
            doomed.kill()
    clock.now = datetime.now(UTC)
    assert watched.alerts == []
    assert watched.tick(LEASE).delivered == 1
    taken_over, abandoned = platform.jobs.history()
    assert (abandoned.status, taken_over.status) == ("failed", "ok")
    assert f":{doomed.pid}:" in abandoned.monitor
    assert len(receiver.requests) == 1


@pytest.mark.parametrize("jump", [LEASE, -DAY])
def test_a_stalled_monitor_cannot_write_after_a_takeover(platform, jump):
    watched = Watched(platform).feed(100, slowdown=2)
    (job,) = Agenda(platform.store).due(sweep=True)
    stalled = Claims(platform.store, LEASE)
    claim = stalled.take(job)
    outcome = tasks.perform(platform.store, job, pacing.Pacer(platform.store))
    assert Claims(platform.store, LEASE).take(job) is None
    assert len(watched.tick(jump).runs) == 1
    stalled.renew()
    assert stalled.finish(claim, outcome) is None
    assert stalled.fail(claim, "Too late.") is None
    assert (len(platform.results.list()), len(watched.alerts)) == (1, 1)
    assert [job.state for job in platform.jobs.list()] == ["waiting"]


@on_sqlite
def test_a_slow_job_keeps_its_lease_and_is_handed_back_on_stop(platform, clock, monkeypatch):
    Watched(platform).feed(50)
    with stuck(monkeypatch, "look_at", pacing) as entered:
        with running(Monitor(platform.store, lease=0.4 * SECOND)):
            assert entered.wait(60)
            for _ in range(3):
                clock.advance(0.3 * SECOND)
                wait_until(lambda: lease_end(platform) > clock.now + 0.3 * SECOND)
            assert not platform.monitor.run_once().runs
        assert [run.status for run in platform.monitor.run_once().runs] == ["ok"]
    assert len(platform.jobs.history()) == 1


def lease_end(platform):
    with platform.store.read() as connection:
        (state,) = jobs.states(connection).values()
    return from_us(state.lease_us)


@on_sqlite
def test_a_hung_job_is_given_up_and_run_again(platform, clock, monkeypatch):
    watched = Watched(platform).feed(100, slowdown=2)
    with (
        stuck(monkeypatch, "look_at", pacing) as entered,
        running(Monitor(platform.store, lease=0.2 * SECOND)),
    ):
        assert entered.wait(60)
        with monkeypatch.context() as patch:
            patch.setattr(schedule.Job, "time_limit", 0 * SECOND)
            (failure,) = wait_until(platform.jobs.history)
        assert "did not finish" in failure.detail
        clock.advance(MINUTE)
        wait_until(lambda: watched.alerts)


def test_a_slow_analysis_holds_up_neither_new_guardrails_nor_delivery(platform, receiver, monkeypatch):
    add_destination(platform.store, "ops", receiver.start().url)
    Watched(platform, "slow", schedules={"aa": "off"}).feed(50)
    with (
        stuck(monkeypatch, "compute") as entered,
        running(platform.monitor, heartbeat_url=f"{receiver.url}/alive"),
    ):
        assert entered.wait(60)
        late = Watched(platform, "late", tolerance=None).feed(100, slowdown=2)
        platform.guardrails.add("late", late.measure, "5%")
        wait_until(
            lambda: any(each.json["data"]["kind"] == "guardrail-breached" for each in receiver.accepted("/"))
        )
        wait_until(lambda: receiver.accepted("/alive"))
        assert not platform.results.list("slow", kind="analysis")


@on_sqlite
def test_a_monitor_outlives_an_outage_but_sends_no_heartbeat_in_it(platform, receiver, monkeypatch, caplog):
    watched = Watched(platform).feed(100, slowdown=2)
    attempts = []

    def unavailable():
        attempts.append(1)
        raise StoreUnavailableError("The store is down.")

    with monkeypatch.context() as outage:
        outage.setattr(platform.store, "read", unavailable)
        with running(platform.monitor, heartbeat_url=receiver.start().url):
            wait_until(lambda: len(attempts) > 3)
            assert not receiver.requests
            outage.undo()
            wait_until(lambda: watched.alerts)
    assert caplog.text.count("The store is down.") == 1


@on_sqlite
def test_jobs_attach_to_a_hosts_scheduler_and_leave_no_trace(platform, tmp_path):
    watched = Watched(platform)
    scheduler = BackgroundScheduler(
        jobstores={"default": SQLAlchemyJobStore(f"sqlite:///{tmp_path}/host.db")}
    )
    platform.monitor.attach(scheduler)
    with pytest.raises(ConflictError, match="already running"):
        platform.monitor.attach(scheduler)
    scheduler.start()
    try:
        wait_until(platform.jobs.history)
        platform.monitor.stop()
        assert (scheduler.get_jobs(), scheduler.running) == ([], True)

        platform.monitor.attach(scheduler)
        # This is what the scheduler sees when the wall clock jumps back an hour.
        scheduler.modify_job("quantab", next_run_time=datetime.now(UTC) + HOUR)
        watched.feed(100, slowdown=2)
        platform.store.now.advance(MINUTE)
        wait_until(lambda: watched.alerts)
    finally:
        scheduler.shutdown()
    wait_until(
        lambda: (
            not any(thread.name in ("quantab-leases", "quantab-clock") for thread in threading.enumerate())
        )
    )


def test_the_command_runs_until_it_is_terminated(sqlite_url):
    with Platform(sqlite_url) as platform:
        watched = Watched(platform).feed(100, slowdown=2)
        program = "from quantab_platform.cli.main import main; main()"
        with subprocess.Popen(
            [sys.executable, "-c", program, "--db", sqlite_url, "monitor"], stderr=subprocess.PIPE, text=True
        ) as monitor:
            try:
                wait_until(lambda: watched.alerts)
            finally:
                monitor.send_signal(signal.SIGTERM)
            log = monitor.stderr.read()
    assert monitor.returncode == 0
    assert "guardrails of test: 1 breached" in log
    assert "Traceback" not in log
