"""Experiments with nothing to do cost nothing, and none is overlooked for that."""

import asyncio

import numpy as np
import pytest

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.settings import Settings
from quantab_platform.monitoring.jobs import inputs, schedule
from quantab_platform.monitoring.jobs.agenda import Agenda
from quantab_platform.server.refusals import Limits
from quantab_platform.server.store_cache import StoreCache
from quantab_platform.store import aa_checks, definitions
from tests.support.data import add_events, add_exposures
from tests.support.monitored import (
    DAY,
    HOUR,
    MINUTE,
    SECOND,
    Watched,
    add_ended,
    begin,
    on_sqlite,
    settle,
    statements,
)


@pytest.fixture
def decoded(monkeypatch):
    """The key of each definition that is decoded."""
    keys, decode = [], Experiment.from_dict
    monkeypatch.setattr(Experiment, "from_dict", lambda body: keys.append(body["key"]) or decode(body))
    return keys


def keys_due(agenda):
    return {job.id.experiment for job in agenda.due(sweep=True)}


def keep_for(store, retention):
    with store.write() as commit:
        definitions.save(commit, Settings(retention=retention))


def test_ended_experiments_add_no_statement_to_a_pass_or_a_prune(platform, clock):
    store, counts = platform.store, []
    keep_for(store, 10 * DAY)
    for keys in (["a"], ["b", "c", "d", "e"]):
        add_ended(platform, keys)
        clock.advance(2 * HOUR)
        settle(store, Agenda(store))
        add_events(store, "page_load", [1], [1.0], clock.now)
        with statements(store) as run:
            assert not platform.monitor.run_once().runs
            assert platform.db.prune().kept_for[-1] == keys[-1]
        counts.append(len(run))
    assert counts[0] == counts[1]


@on_sqlite
def test_a_poll_reads_only_the_experiments_that_changed_or_are_due(platform, clock, decoded):
    store, agenda = platform.store, Agenda(platform.store)
    add_ended(platform, ["a", "b"])
    Watched(platform, "running")
    clock.advance(2 * HOUR)
    settle(store, agenda)
    decoded.clear()
    clock.advance(SECOND)
    with statements(store) as run:
        assert not agenda.due(sweep=False)
    assert len(run) == 1
    clock.advance(MINUTE)
    assert (keys_due(agenda), decoded) == ({"running"}, [])
    platform.experiments.stop("running")
    decoded.clear()
    assert (keys_due(agenda), decoded) == ({"running"}, ["running"])


@on_sqlite
def test_the_collector_decodes_only_the_experiments_that_changed(platform, decoded):
    add_ended(platform, ["a", "c"])
    cache = StoreCache(platform.store, Limits())

    async def keys_before_and_after():
        before = await cache.refresh()
        add_ended(platform, ["b"])
        decoded.clear()
        return ["".join(state.experiments) for state in (before, await cache.refresh())]

    assert asyncio.run(keys_before_and_after()) == ["ac", "abc"]
    assert decoded == ["b"]


@on_sqlite
def test_late_data_that_comes_while_a_job_runs_is_noticed_by_another_monitor(platform, clock):
    store, during = platform.store, clock.now
    add_ended(platform, ["a"])
    clock.advance(2 * HOUR)
    endings = [begin(store, job) for job in Agenda(store).due(sweep=True)]
    add_events(store, "page_load", [1], [1.0], during)
    assert not keys_due(Agenda(store))
    for end in endings:
        end()
    assert keys_due(Agenda(store)) == {"a"}


@on_sqlite
def test_retention_does_not_wake_the_experiments_whose_data_it_keeps(platform, clock):
    store, agenda = platform.store, Agenda(platform.store)
    add_events(store, "page_load", [9], [1.0], clock.now - 100 * DAY)
    add_ended(platform, ["a"])
    keep_for(store, 30 * DAY)
    clock.advance(2 * HOUR)
    settle(store, agenda)
    assert platform.db.prune().events == 1
    assert not keys_due(agenda)


@on_sqlite
def test_an_erasure_wakes_only_the_experiments_that_ended_after_the_first_row_that_went(platform, clock):
    store, agenda = platform.store, Agenda(platform.store)
    add_ended(platform, ["a"])
    clock.advance(2 * DAY)
    add_events(store, "page_load", [9], [1.0], clock.now)
    add_ended(platform, ["b"])
    clock.advance(2 * HOUR)
    settle(store, agenda)
    platform.users.erase("u9")
    assert keys_due(agenda) == {"b"}


def due_by_reading_everything(store):
    now = store.now()
    with store.read() as connection:
        return {
            job.id
            for job in schedule.listing(connection, now)
            if (upcoming := job.next_run(now)) and upcoming <= now
            if not job.awaits_change
            or inputs.of(connection, job.experiment, job.id.kind, now) != job.state.inputs
        }


@on_sqlite
@pytest.mark.parametrize("seed", range(3))
def test_it_finds_what_reading_everything_finds(platform, clock, seed):
    store, rng, start = platform.store, np.random.default_rng(seed), clock.now
    platform.metrics.add("mobile", base="page_load", where={"device": "mobile"})
    for number, (key, metric) in enumerate({"a": "page_load", "b": "mobile", "c": "other"}.items()):
        window = {"start": start + number * HOUR, "end": start + (number + 1) * 2 * HOUR}
        platform.experiments.create(key, {"a": 50, "b": 50}, [f"{metric}:p50"], **window)

    def any_of(*choices):
        return choices[rng.integers(len(choices))]

    def any_time():
        return start + rng.random() * (clock.now - start)

    def check_splits():
        with store.write() as commit:
            aa_checks.record(commit, any_of(*"abc"), "page_load:p50", any_of("pass", "fail"), {"any": 1})

    changes = (
        lambda: add_events(store, any_of("page_load", "other"), [1], [1.0], any_time()),
        lambda: add_exposures(store, any_of(*"abc"), [1], "a", any_time()),
        lambda: clock.advance(any_of(SECOND, MINUTE, 3 * HOUR, DAY, -10 * MINUTE)),
        lambda: clock.advance(HOUR),
        lambda: keep_for(store, any_of(None, 400 * DAY)),
        lambda: platform.experiments.stop("a"),
        check_splits,
    )
    monitors = [Agenda(store), Agenda(store)]
    for _ in range(40):
        any_of(*changes)()
        due = any_of(*monitors, Agenda(store)).due(sweep=True)
        assert {job.id for job in due} == due_by_reading_everything(store)
        for job in due:
            if rng.random() < 0.8:
                begin(store, job)()
