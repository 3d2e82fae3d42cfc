"""Which jobs run when."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from quantab_platform.domain.settings import Settings
from quantab_platform.monitoring.jobs import pacing, tasks
from quantab_platform.monitoring.jobs.agenda import Agenda
from quantab_platform.store import definitions
from quantab_platform.store.monitor import jobs
from tests.support.data import add_events
from tests.support.monitored import (
    DAY,
    GUARDRAILS_ONLY,
    HOUR,
    MINUTE,
    SECOND,
    Watched,
    on_sqlite,
    scans,
    settle,
)


def ran(done):
    return [(run.job.kind, run.status) for run in done.runs]


@on_sqlite
def test_new_jobs_are_due_at_once_and_then_keep_their_intervals(platform):
    watched = Watched(platform, schedules={}).feed(60)
    assert ran(watched.tick(SECOND)) == [("guardrails", "ok"), ("aa", "ok"), ("analysis", "ok")]
    watched.feed(10)
    assert ran(watched.tick(30 * SECOND)) == []
    assert ran(watched.tick(30 * SECOND)) == [("guardrails", "ok")]
    assert ran(watched.tick(HOUR)) == [("guardrails", "skipped"), ("analysis", "ok")]
    assert ran(watched.tick(DAY)) == [("guardrails", "skipped"), ("aa", "ok"), ("analysis", "skipped")]
    assert len(platform.results.list("test", kind="analysis")) == 2


@on_sqlite
def test_cron_that_starts_a_second_early_does_not_lose_a_tick(platform):
    watched = Watched(platform)
    watched.tick()
    assert len(watched.tick(59 * SECOND).runs) == 1


@on_sqlite
def test_a_cron_schedule_runs_at_its_times_and_missed_runs_collapse(platform, clock):
    watched = Watched(platform, schedules={"guardrails": "30 6 * * 3", "aa": "off", "analysis": "off"})
    watched.tick()
    wednesday = datetime(2026, 3, 4, 6, 30, tzinfo=UTC)
    assert [job.next_run for job in platform.jobs.list()] == [wednesday]
    assert not watched.tick(wednesday - SECOND - clock.now).runs
    assert len(watched.tick(SECOND).runs) == 1
    assert len(watched.tick(30 * DAY).runs) == 1
    assert not watched.tick().runs


@on_sqlite
def test_an_experiment_is_left_alone_until_its_start(platform, clock):
    watched = Watched(platform, start=clock.now + HOUR)
    assert not watched.tick().runs
    assert watched.tick(HOUR).runs


def test_a_tick_without_new_data_reads_no_events(platform):
    watched = Watched(platform, schedules={"aa": "off"}).feed()
    with scans(platform.store) as first:
        watched.tick()
    add_events(platform.store, "another_metric", [1], [1.0])
    with scans(platform.store) as later:
        assert ran(watched.tick(7 * HOUR)) == [("guardrails", "skipped"), ("analysis", "skipped")]
    assert first
    assert not later
    assert watched.alerts == [("feed-quiet", "open")]


@pytest.mark.parametrize("change", ["tolerance", "metric"])
@on_sqlite
def test_a_changed_definition_is_judged_without_new_data(platform, change):
    watched = Watched(platform, tolerance="20%" if change == "metric" else "60%")
    watched.feed(slowdown=0.5 if change == "metric" else 1.4).tick()
    assert watched.state == "safe"
    if change == "metric":
        platform.metrics.set("test", better="higher")
        watched.tick()
    else:
        platform.guardrails.set("test", watched.measure, "5%")
        assert watched.state == "not-checked"
        watched.tick(SECOND)
    assert watched.state == "breached"


def advice(platform):
    return platform.status().experiments[0].recommendation.action


@pytest.mark.parametrize("ends", [False, True])
@on_sqlite
def test_a_changed_metric_is_analysed_at_once_though_the_numbers_are_the_same(platform, clock, ends):
    watched = Watched(platform, tolerance=None, schedules={"aa": "off"}, end=clock.now + 2 * MINUTE)
    watched.feed(slowdown=0.8)
    # A finished experiment keeps a direction that was known.
    platform.metrics.set("test", unit="points", correct="It is a score")
    watched.tick(HOUR if ends else SECOND)
    platform.metrics.set("test", better="higher")
    assert {job.state for job in platform.jobs.list()} == {"due"}
    watched.tick(SECOND)
    assert advice(platform) == "do-not-ship"


def test_a_running_monitor_wakes_for_a_changed_metric_and_only_for_its_experiments(platform):
    platform.metrics.add("mobile", base="test", where={"device": "mobile"})
    Watched(platform, schedules={})
    Watched(platform, "other")
    platform.experiments.create("derived", {"a": 1, "b": 1}, ["mobile:p50"], schedules=GUARDRAILS_ONLY)
    settle(platform.store, agenda := Agenda(platform.store))
    platform.metrics.set("test", cap=5000)
    due = {str(job.id) for job in agenda.due(sweep=False)}
    assert due == {"guardrails of test", "aa of test", "analysis of test", "guardrails of derived"}


@on_sqlite
def test_a_metric_that_was_changed_back_is_analysed_again(platform):
    watched = Watched(platform, schedules={"aa": "off"}).feed(slowdown=0.8)
    watched.tick()
    platform.metrics.set("test", better="higher")
    platform.analyze("test")
    platform.metrics.set("test", better="lower")
    watched.tick(SECOND)
    assert advice(platform) == "ship"


@on_sqlite
def test_an_end_that_changes_no_number_still_gets_its_final_analysis(platform, clock):
    watched = Watched(platform, schedules={"aa": "off"}).feed(slowdown=0.8)
    platform.experiments.set("test", end=clock.now + 10 * MINUTE)
    watched.tick()
    watched.tick(HOUR)
    assert advice(platform) == "ship"


def test_the_final_analysis_runs_at_the_end_and_again_only_for_late_events(platform, clock):
    end = clock.now + 10 * MINUTE
    watched = Watched(platform, end=end, schedules={"aa": "off"}).feed()
    watched.tick()
    assert ("analysis", "ok") in ran(watched.tick(end - clock.now))
    final, running = platform.results.list("test", kind="analysis")
    assert [each.results[0].method.horizon for each in (running, final)] == ["anytime", "fixed"]

    clock.advance(DAY)
    add_events(platform.store, "test", [1], [1.0], clock.now)
    with scans(platform.store) as scanned:
        assert not watched.tick().runs
    assert not scanned
    assert {job.state for job in platform.jobs.list()} == {"finished"}

    watched.feed(20, at=end - MINUTE).tick(SECOND)
    assert platform.results.latest("test").results[0].control.users == 320
    assert not watched.tick().runs


@on_sqlite
def test_the_final_analysis_runs_even_with_scheduled_analyses_off(platform):
    watched = Watched(platform).feed(50)
    watched.tick()
    assert not platform.results.list("test", kind="analysis")
    platform.experiments.stop("test")
    assert "Stored final analysis" in watched.tick(SECOND).runs[-1].detail


def test_retention_runs_daily_and_never_spoils_a_final_analysis(platform, clock):
    watched = Watched(platform, end=clock.now + MINUTE).feed(50)
    with platform.store.write() as commit:
        definitions.save(commit, Settings(retention=2 * DAY))
    assert ran(watched.tick())[-1] == ("retention", "ok")
    final = platform.results.latest("test")
    assert not watched.tick(HOUR).runs
    assert [run.detail for run in watched.tick(3 * DAY).runs] == ["Deleted 200 events and 100 exposures."]
    assert not watched.tick().runs
    assert platform.results.latest("test").id == final.id


@pytest.mark.parametrize("jump", [-30 * DAY, 30 * DAY])
def test_a_jump_of_the_clock_costs_one_run_and_no_gap(platform, jump):
    watched = Watched(platform)
    watched.tick()
    assert [len(watched.tick(step).runs) for step in (jump, SECOND, MINUTE)] == [1, 0, 1]


@on_sqlite
def test_a_monitor_whose_clock_lags_a_little_does_not_repeat_a_tick(platform):
    watched = Watched(platform)
    watched.tick()
    assert not watched.tick(-30 * SECOND).runs


def test_a_failing_job_stops_no_other_and_alerts_once_until_it_recovers(platform, clock, monkeypatch, caplog):
    broken, sound = Watched(platform, "broken").feed(20), Watched(platform, "sound").feed(slowdown=2)
    look_at = pacing.look_at

    def unless_broken(context):
        if context.experiment.key == "broken":
            raise RuntimeError("cannot reach postgresql://app:hunter2@db/events\x1b[2J")
        return look_at(context)

    with monkeypatch.context() as patch:
        patch.setattr(pacing, "look_at", unless_broken)
        for attempt in range(1, 6):
            clock.advance(MINUTE)
            assert platform.monitor.run_once().failed
            assert broken.alerts == ([("job-failing", "open")] if attempt >= 3 else [])
    assert sound.state == "breached"
    assert "1 failing job. See `quantab jobs --failed`." in platform.status().problems
    failures = platform.jobs.history(failed=True)
    assert len(failures) == 5
    assert failures[0].detail == r"RuntimeError: cannot reach postgresql://app:***@db/events\x1b[2J"
    assert "hunter2" not in caplog.text + str(platform.status().to_dict())
    broken.tick()
    assert broken.alerts == [("job-failing", "resolved")]


@on_sqlite
def test_a_failed_daily_job_is_retried_soon_and_then_less_often(platform, clock, monkeypatch):
    Watched(platform, schedules={"guardrails": "off", "aa": "off", "analysis": "1d"}).feed(20)
    monkeypatch.setattr(tasks, "compute", lambda *_: 1 / 0)
    waits = []
    for _ in range(8):
        assert platform.monitor.run_once().failed
        waits.append((platform.jobs.list()[0].next_run - clock.now) / MINUTE)
        clock.advance(waits[-1] * MINUTE)
    assert waits == [1, 2, 4, 8, 16, 32, 60, 60]


def test_history_is_bounded_and_quiet_ticks_do_not_push_out_errors(platform, monkeypatch):
    monkeypatch.setattr(jobs, "RUNS_KEPT", 3)
    watched = Watched(platform)
    (first,) = watched.tick().runs
    with platform.store.write() as commit:
        jobs.add_run(commit.connection, replace(first, status="failed"))
    for _ in range(6):
        watched.tick()
    assert [run.status for run in platform.jobs.history()] == ["skipped"] * 3 + ["failed", "ok"]


def test_status_notices_that_no_monitor_is_running(platform, clock):
    watched = Watched(platform)
    assert platform.status().ok
    clock.advance(10 * MINUTE)
    assert "1 overdue job" in platform.status().problems[0]
    watched.tick()
    clock.advance(MINUTE)
    assert platform.status().ok
    clock.advance(10 * MINUTE)
    assert [job.state for job in platform.status().jobs] == ["overdue"]


def test_an_aa_check_that_ran_before_the_data_runs_again_once_it_is_there(platform):
    test = Watched(platform, schedules={})

    def statuses():
        test.tick()
        test.tick()
        return [run.detail for run in platform.jobs.history() if run.job.kind == "aa"]

    assert statuses() == ["test:p50 insufficient-data"]
    test.feed()
    assert len(statuses()) == 2
    assert platform.analyze("test").health.aa == {"test:p50": "pass"}
    test.feed(900)
    assert len(statuses()) == 2


@on_sqlite
def test_an_analysis_that_lacked_data_is_not_left_for_an_hour_once_it_is_there(platform):
    watched = Watched(platform, schedules={"aa": "off"}, quiet_after="10m")
    watched.tick()
    watched.feed(2).tick()
    assert "No exposure" not in repr(platform.status())
    watched.feed(slowdown=0.8).tick()
    assert advice(platform) == "ship"
    watched.tick(11 * MINUTE)
    platform.analyze("test")
    watched.feed(20, slowdown=0.8).tick()
    assert advice(platform) == "ship"
    assert ran(watched.feed(900, slowdown=0.8).tick()) == [("guardrails", "ok")]


@on_sqlite
def test_a_job_that_is_made_due_is_overdue_only_five_minutes_later(platform, clock):
    Watched(platform, schedules={"guardrails": "1d", "aa": "off", "analysis": "off"}).tick()
    clock.advance(HOUR)
    for better, state in (("higher", "due"), ("lower", "overdue")):
        platform.metrics.set("test", better=better)
        clock.advance(4 * MINUTE)
        assert [job.state for job in platform.jobs.list()] == [state]
