from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from quantab_platform.catalog.experiments import stop
from quantab_platform.errors import ConflictError, InputError, NotFoundError
from quantab_platform.store import definitions
from tests.support.data import START, add_exposures

DAY = timedelta(days=1)
END = START + 14 * DAY
INVALIDATING = [
    ({"variants": ["control=50", "other=50"]}, "new key"),
    ({"variants": ["treatment=50", "control=50"]}, "new key"),
    ({"variants": ["control=90", "treatment=10"]}, "quantab experiment phase test"),
    ({"id": "anonymous_id"}, "new key"),
    ({"start": START - DAY}, "new key"),
    ({"lookback": "1m"}, "new key"),
    ({"alpha": 0.1}, "new key"),
    ({"planned_events": 500}, "new key"),
    ({"variance_reduction": False}, "new key"),
    ({"coverage": "5%"}, "quantab experiment stop test"),
]


@pytest.fixture
def experiments(platform):
    platform.experiments.create(
        "test", {"control": 50, "treatment": 50}, ["lcp:p75"], coverage="10%", end=END
    )
    return platform.experiments


@pytest.fixture
def running(experiments, store):
    add_exposures(store, "test", [1, 2], ["control", "treatment"])
    return experiments


def test_anything_may_change_before_there_is_data(experiments):
    for change, _ in INVALIDATING:
        experiments.set("test", **change)
    assert experiments.show("test").version == 1 + len(INVALIDATING)


def test_changes_that_would_invalidate_data_are_refused_with_what_to_do(running):
    for change, advice in INVALIDATING:
        with pytest.raises(ConflictError, match=advice):
            running.set("test", **change)
    assert running.show("test").version == 1


def test_harmless_changes_are_allowed_with_data(running):
    changed = running.set("test", variants=["control=1", "treatment=1"], metrics=["lcp:p90"], owner="web")
    assert running.get("test") == changed
    assert (changed.owner, str(changed.measures[0])) == ("web", "lcp:p90")


def test_a_correction_mends_a_fact_but_not_the_choice_of_test(running):
    running.set("test", variants=["control=50", "lazy=50"], correct="the flag calls it lazy")
    assert running.history("test")[-1].version.note == "correct: the flag calls it lazy"
    with pytest.raises(ConflictError, match="alpha"):
        running.set("test", alpha=0.2, correct="it was nearly significant")
    with pytest.raises(InputError, match="needs a reason"):
        running.set("test", id="anonymous_id", correct=" ")


def test_an_end_that_has_passed_cannot_move_later(running, clock):
    clock.now = END
    for end in (END + DAY, None):
        with pytest.raises(ConflictError, match="cannot move later"):
            running.set("test", end=end)
    assert running.get("test").horizon(clock.now) == "fixed"


@pytest.mark.parametrize("end", [START + DAY, END + DAY])
def test_moving_the_end_after_seeing_data_does_not_buy_a_fixed_horizon(running, end):
    assert running.set("test", end=end).horizon(end) == "anytime"


def test_moving_the_end_before_there_is_data_costs_nothing(experiments):
    assert experiments.set("test", end=END + DAY).horizon(END + DAY) == "fixed"


def test_an_experiment_on_a_warehouse_has_data_from_its_start(platform, clock, tmp_path):
    file = tmp_path / "lake.toml"
    file.write_text('[sources.lake]\nurl = "env:LAKE"\nevents.table = "e"\nexposures.table = "x"')
    platform.apply(file)
    platform.experiments.create("far", ["a", "b"], source="lake", start=START + DAY)
    platform.experiments.set("far", alpha=0.01)
    clock.advance(DAY)
    with pytest.raises(ConflictError):
        platform.experiments.set("far", alpha=0.1)


def test_a_ramp_only_goes_up_and_keeps_the_window(running):
    window = running.get("test").window()
    assert running.ramp("test", "50%").window() == window
    with pytest.raises(ConflictError, match="cannot fall below 50%"):
        running.ramp("test", "20%")


def test_a_phase_opens_a_window_with_new_weights(running, clock):
    window = running.phase("test", ["treatment=90", "control=10"]).window()
    assert (window.phase, window.start, window.weights) == (2, clock.now, (0.1, 0.9))
    with pytest.raises(InputError, match="same variants"):
        running.phase("test", ["control=10", "other=90"])
    with pytest.raises(InputError, match="in the future"):
        running.phase("test", start=clock.now + DAY)
    with pytest.raises(InputError, match="must come after phase 2"):
        running.phase("test", start=START)


def test_a_second_stop_keeps_the_first_and_a_resume_records_the_pause(running, clock):
    stopped = running.stop("test", "slow\ncheckout")
    assert (stopped.window().end, stopped.stop_reason) == (clock.now, "slow\\ncheckout")
    clock.advance(DAY)
    assert running.stop("test", "again") == stopped
    with pytest.raises(ConflictError, match="experiment resume test"):
        running.ramp("test", "50%")
    window = running.resume("test").window()
    assert window.end == END
    assert [(pause.start, pause.end) for pause in window.pauses] == [(stopped.stopped_at, clock.now)]


def test_an_early_stop_cannot_become_a_fixed_horizon_by_resuming_after_the_end(running, clock):
    running.stop("test")
    clock.now = END
    with pytest.raises(ConflictError, match="ended"):
        running.resume("test")


def test_a_stop_is_part_of_the_callers_transaction(running, store):
    def stop_and_fail():
        with store.write() as commit:
            stop(commit, "test", "breach")
            raise KeyError

    with pytest.raises(KeyError):
        stop_and_fail()
    assert running.show("test").state == "running"


def test_history_has_every_version_with_its_time(running, platform, clock):
    created = clock.now
    clock.advance(DAY)
    running.ramp("test", "20%")
    running.ramp("test", "20%")
    first, second = running.history("test")
    assert (first.version.changed_at, second.version.changed_at) == (created, clock.now)
    assert list(map(str, second.differences)) == ["coverage: 10% -> 20%"]
    with platform.store.read() as connection:
        assert (
            definitions.experiment(connection, "test", as_of=second.version.commit_number - 1).coverage == 0.1
        )


def test_simultaneous_changes_lose_nothing(running, platform):
    measures = {f"lcp:p{level}" for level in range(10, 90, 10)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda measure: platform.guardrails.add("test", measure, "5%"), measures))
    assert {str(guardrail.measure) for _, guardrail in platform.guardrails.list("test")} == measures


def test_mistakes_are_named(experiments):
    with pytest.raises(NotFoundError, match="Did you mean 'test'"):
        experiments.get("tset\x00")
    with pytest.raises(ConflictError, match="already exists"):
        experiments.create("test", ["a", "b"])
    with pytest.raises(InputError, match="Did you mean 'coverage'"):
        experiments.set("test", coverag="5%")
    with pytest.raises(NotFoundError, match="no destination 'pager'"):
        experiments.set("test", notify=["pager"])
    with pytest.raises(InputError, match="cron line"):
        experiments.set("test", schedules={"aa": "99 * * * *"})


def test_an_unknown_metric_is_noted_until_it_is_known(experiments, platform):
    assert "'lcp' is not known yet" in experiments.show("test").notes[0]
    # With a unit, events that have no number would be rejected.
    assert "`quantab metric add lcp`, and a `--unit` if" in experiments.show("test").notes[0]
    platform.metrics.add("lcp", unit="ms")
    assert experiments.show("test").notes == ()


def test_a_guardrail_is_added_changed_and_removed_on_the_record(running, platform):
    guardrails = platform.guardrails
    guardrails.add("test", "lcp:p75", "5%", on_breach="stop")
    with pytest.raises(ConflictError, match="guardrail set test lcp:p75"):
        guardrails.add("test", "lcp:P75.0", "9%")
    with pytest.raises(InputError, match="--unit"):
        guardrails.set("test", "lcp:p75", "100ms")
    assert guardrails.set("test", "lcp:p75", "9%").on_breach == "stop"
    guardrails.remove("test", "lcp:p75")
    with pytest.raises(NotFoundError, match="no guardrail"):
        guardrails.remove("test", "lcp:p75")
    assert [revision.differences[0].after for revision in running.history("test")[1:]] == [
        "tolerance 5%, on breach stop",
        "tolerance 9%, on breach stop",
        None,
    ]


def test_fewer_events_may_be_expected_once_there_is_data(running, cli):
    assert (
        "expect fewer events: none -> on" in cli("experiment", "set", "test", "--expect-fewer-events").stdout
    )
    assert running.get("test").expect_fewer_events


def test_the_last_widening_is_the_later_of_a_rise_in_coverage_and_a_resumption(running, store, clock):
    def widened(as_of=None):
        with store.read() as connection:
            return definitions.last_widening(connection, "test", as_of)

    assert widened() is None
    running.set("test", coverage="60%")
    ramp, commit = (clock.now, "ramp"), running.history("test")[-1].version.commit_number
    clock.advance(DAY)
    running.ramp("test", "60%")
    running.stop("test")
    assert widened() == ramp
    running.resume("test")
    assert (widened(), widened(commit)) == ((clock.now, "resume"), ramp)
