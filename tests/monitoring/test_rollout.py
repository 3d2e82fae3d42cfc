"""A rollout moves only on its step's own evidence, once, and never past a breach."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from quantab_platform import Platform
from quantab_platform.errors import ConflictError, InputError
from quantab_platform.monitoring import check, rollout
from quantab_platform.monitoring.alerts import outbox
from quantab_platform.monitoring.jobs import pacing
from tests.support.data import add_exposures
from tests.support.monitored import DAY, HOUR, MINUTE, SECOND, Watched, add_destination, on_sqlite, scans

FILE = """
[experiments.test]
variants = ["control=50", "treatment=50"]
metrics = ["test:p50"]
steps = ["10%", "50%", "100%"]
then = "ship"
"""


class Rolling(Watched):
    def __init__(self, platform, **options):
        super().__init__(platform, **{"steps": "10%,50%,100%", "hold": "1h", "then": "ship", **options})

    @property
    def experiment(self):
        return self.platform.experiments.get(self.key)

    @property
    def rollout(self):
        return self.platform.rollout(self.key)

    def tick(self, after=MINUTE, *, silent=False):
        """A few users come at the end of any long wait, unless the feed is `silent`."""
        self.platform.store.now.advance(after)
        if after > 5 * MINUTE and self.experiment.step_hold and not silent:
            self.feed(6)
        return super().tick(0 * MINUTE)

    def hold(self, *users, **traffic):
        """Send traffic at this step, let its hold run out, and give the coverage that follows."""
        self.platform.store.now.advance(MINUTE)
        self.feed(*users, **traffic).tick(HOUR)
        return self.experiment.coverage

    def acknowledge(self):
        for alert in self.platform.alerts.list(self.key, only_open=True):
            self.platform.alerts.acknowledge(alert.id)


def test_a_good_variant_is_ramped_and_shipped_unattended(platform, receiver):
    add_destination(platform.store, "hook", receiver.start().url)
    test = Rolling(platform)
    assert test.experiment.coverage == 0.1
    assert [test.hold(), test.hold(), test.hold()] == [0.5, 1.0, 1.0]
    assert (test.experiment.shipped, test.rollout) == ("treatment", None)
    test.tick(DAY)

    told = [request.json for request in receiver.requests]
    assert [(each["type"], each["data"]["coverage"], each["data"]["shipped"]) for each in told] == [
        ("rollout.advanced", 0.5, None),
        ("rollout.advanced", 1.0, None),
        ("rollout.shipped", 1.0, "treatment"),
    ]
    moves = [each.version for each in platform.experiments.history("test")[-3:]]
    for move, message in zip(moves, told, strict=True):
        evidence = message["data"]["analysis_id"]
        assert (move.author, move.note.partition(": ")[2]) == ("rollout", f"analysis {evidence}")
        assert platform.results.verify(evidence).confirmed
    assert platform.status().ok
    assert platform.check("test").passed


@on_sqlite
def test_a_step_lasts_its_hold_and_waiting_reads_no_events(platform, cli):
    test = Rolling(platform).feed()
    test.tick(50 * MINUTE)
    with scans(platform.store) as found:
        (run,) = test.tick(9 * MINUTE, silent=True).runs
    assert (run.status, found, test.experiment.coverage) == ("skipped", [], 0.1)
    assert test.rollout.reasons == ("The step is held until 2026-03-02 02:00:00 UTC.",)
    assert platform.status().experiments[0].rollout == test.rollout
    test.tick()
    assert test.experiment.coverage == 0.5
    for command in (["status"], ["experiment", "show", "test"]):
        assert "waiting at 50%, before going to 100%" in cli(*command).stdout


@on_sqlite
@pytest.mark.parametrize("options", [{}, {"start": "2026-03-02"}])
def test_the_first_hold_begins_with_the_first_user(platform, options):
    test = Rolling(platform, **options)
    test.tick(5 * HOUR, silent=True)
    test.feed().tick(30 * MINUTE)
    assert test.experiment.coverage == 0.1
    test.tick(30 * MINUTE)
    assert test.experiment.coverage == 0.5


@on_sqlite
def test_an_earlier_steps_evidence_passes_no_later_one(platform):
    test = Rolling(platform, hold="0s")
    assert test.hold(2000) == 0.5
    for _ in range(2):
        test.tick(HOUR)
    assert test.hold(5) == 0.5
    assert "the events since then are not yet safe" in test.rollout.summary
    assert test.hold() == 1.0


@on_sqlite
def test_a_stored_pass_that_went_stale_moves_nothing(platform):
    test = Rolling(platform, quiet_after="10m").feed()
    test.tick(50 * MINUTE)
    assert test.state == "safe"
    test.tick(20 * MINUTE, silent=True)
    assert (test.experiment.coverage, test.rollout.state) == (0.1, "waiting")
    assert "The feed may have stopped" in test.rollout.summary


@on_sqlite
def test_a_hold_without_data_does_not_count(platform):
    test = Rolling(platform).feed()
    test.tick(2 * HOUR, silent=True)
    assert (test.state, test.experiment.coverage) == ("safe", 0.1)
    assert "The hold needs test from every variant up to 2026-03-02 01:45" in test.rollout.summary
    test.feed(6).tick()
    assert test.experiment.coverage == 0.5


@on_sqlite
def test_without_guardrails_it_never_moves(platform):
    test = Rolling(platform, tolerance=None)
    assert "will not move without a guardrail" in platform.experiments.show("test").notes[0]
    assert test.hold() == 0.1
    assert "There are no guardrails" in test.rollout.summary
    assert any("health. The rollout is waiting" in run.detail for run in platform.jobs.history("test"))


@on_sqlite
def test_without_then_it_rests_at_the_last_step(platform):
    test = Rolling(platform, steps=["10%", "50%"], then=None)
    assert [test.hold(), test.hold()] == [0.5, 0.5]
    assert (test.experiment.shipped, test.rollout) == (None, None)


@on_sqlite
@pytest.mark.parametrize(("action", "state"), [("alert", "running"), ("stop", "stopped")])
def test_a_variant_that_turns_slow_at_a_later_step_goes_no_further(platform, receiver, action, state):
    add_destination(platform.store, "hook", receiver.start().url)
    test = Rolling(platform, guardrail={"on_breach": action})
    assert [test.hold(), test.hold(slowdown=2), test.hold(slowdown=2)] == [0.5, 0.5, 0.5]
    assert platform.experiments.show("test").state == state
    assert [each.json["type"] for each in receiver.requests[:2]] == ["rollout.advanced", "alert.opened"]
    if action == "alert":
        assert "rollout is halted at 50%" in receiver.requests[1].json["data"]["message"]
        assert test.rollout.state == "halted"
    else:
        assert platform.experiments.history("test")[-1].version.author == "guardrail"


@on_sqlite
def test_an_acknowledged_breach_that_has_passed_still_needs_a_person(platform):
    test = Rolling(platform)
    test.hold(100, slowdown=2)
    test.acknowledge()
    test.platform.store.now.advance(2 * DAY)
    assert test.hold(3000) == 0.1
    assert (test.state, test.rollout.state) == ("safe", "halted")
    assert "quantab experiment ramp test 50%" in platform.status().problems[0]
    platform.experiments.ramp("test", "50%")
    assert test.hold() == 1.0


@on_sqlite
@pytest.mark.parametrize(("steering", "expected"), [("ramp", [0.6, 1.0]), ("pause", [0.1, 0.5])])
def test_a_manual_ramp_or_a_resume_begins_a_new_hold(platform, steering, expected):
    test = Rolling(platform).feed()
    test.tick(50 * MINUTE)
    if steering == "ramp":
        platform.experiments.ramp("test", "60%")
    else:
        platform.experiments.stop("test")
        test.tick(2 * HOUR)
        assert test.rollout is None
        platform.experiments.resume("test")
    test.tick()
    test.feed().tick(50 * MINUTE)
    before = test.experiment.coverage
    test.tick(10 * MINUTE)
    assert [before, test.experiment.coverage] == expected


@on_sqlite
@pytest.mark.parametrize("coverage", ["", 'coverage = "10%"'])
def test_applying_the_same_file_disturbs_nothing(platform, tmp_path, coverage):
    (file := tmp_path / "file.toml").write_text(FILE + coverage)
    test = Rolling(platform, steps=(), hold=None, then=None)
    platform.apply(file)
    assert test.experiment.coverage == 0.1
    for expected in (0.5, 1.0, 1.0):
        assert test.hold() == expected
        assert platform.apply(file).changed == 0
    assert test.experiment.shipped == "treatment"


def test_racing_monitors_make_each_move_once(platform, database_url, clock):
    test = Rolling(platform, hold="0s")

    def monitor(_):
        with Platform(database_url, clock=clock) as other:
            assert not other.monitor.run_once().failed

    for expected in (0.5, 1.0):
        clock.advance(MINUTE)
        test.feed()
        clock.advance(MINUTE)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(monitor, range(8)))
        assert test.experiment.coverage == expected
    assert test.alerts == [("rollout-advanced", "resolved")] * 2


@on_sqlite
def test_a_move_and_its_announcement_are_one_commit(platform, clock, monkeypatch):
    test = Rolling(platform).feed()
    clock.advance(2 * HOUR)
    test.feed()
    with monkeypatch.context() as broken:
        broken.setattr(outbox, "tell", lambda *_: 1 / 0)
        assert platform.monitor.run_once().failed
    assert (test.experiment.coverage, test.alerts) == (0.1, [])
    test.tick(2 * MINUTE)
    assert (test.experiment.coverage, len(test.alerts)) == (0.5, 1)


@on_sqlite
@pytest.mark.parametrize(("looker", "name"), [(pacing, "look_at"), (check, "evaluate")])
def test_a_ramp_during_a_look_outdates_its_pass(platform, clock, monkeypatch, looker, name):
    test, evaluate = Rolling(platform, hold="0s").feed(), getattr(looker, name)

    def overtaken(*arguments):
        look = evaluate(*arguments)
        platform.experiments.ramp("test", "50%")
        return look

    monkeypatch.setattr(looker, name, overtaken)
    if looker is check:
        assert platform.check("test").decision == "undecided"
    else:
        test.tick()
    assert test.experiment.coverage == 0.5
    with platform.store.read() as connection:
        assert not rollout.is_ready(connection, test.experiment, clock())


@on_sqlite
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": "10%,5%"}, "must rise"),
        ({"steps": "0%,5%"}, "must rise"),
        ({"steps": "1,10,100"}, "Write a percentage"),
        ({"hold": "1h"}, "Give its steps"),
        ({"then": "ship"}, "Give its steps"),
        ({"steps": "50%", "then": "ship", "variants": ["a", "b", "c"]}, "several treatments"),
    ],
)
def test_a_rollout_that_makes_no_sense_is_refused(platform, options, message):
    with pytest.raises(InputError, match=message):
        platform.experiments.create("test", **{"variants": ["a", "b"], **options})


@on_sqlite
def test_new_steps_never_lower_a_coverage_that_is_in_use(platform, cli):
    test = Watched(platform, coverage="20%")
    assert platform.experiments.set("test", steps="5%,50%", then="ship").coverage == 0.05
    test.feed()
    assert platform.experiments.set("test", steps="1%,50%").coverage == 0.05
    assert cli("experiment", "set", "test", "--clear", "steps").exit_code == 0
    assert platform.rollout("test") is None


def test_a_ship_closes_the_window_and_only_a_stop_undoes_it(platform, clock):
    test, experiments = Watched(platform).feed(), platform.experiments
    shipped = experiments.ship("test", "treatment")
    assert (shipped.state(clock()), shipped.window().end) == ("shipped", clock())
    assert experiments.ship("test", "treatment") == shipped
    for refused in (experiments.resume, lambda key: experiments.ramp(key, "100%"), experiments.phase):
        with pytest.raises(ConflictError, match="has shipped 'treatment'"):
            refused("test")
    with pytest.raises(InputError, match="treatment"):
        experiments.ship("test", "treatmnet")

    clock.advance(HOUR)
    test.feed(slowdown=3).tick()
    assert (test.alerts, platform.check("test").decision) == ([], "pass")

    stopped = experiments.stop("test")
    assert (stopped.default_variant, stopped.window().end) == ("control", shipped.window().end)
    test.tick()
    assert (test.alerts, platform.check("test").decision) == ([], "fail")
    clock.advance(HOUR)
    add_exposures(platform.store, "test", ["late"], "treatment", clock() - SECOND)
    (alert,) = test.tick().alerts
    assert (alert.kind, alert.details["exposures"]) == ("exposures-after-stop", 1)
    assert experiments.resume("test").state(clock()) == "running"


@on_sqlite
def test_shipping_is_no_evidence_of_safety(platform):
    Watched(platform).feed(3)
    platform.experiments.ship("test", "treatment")
    assert platform.check("test").decision == "undecided"
    platform.experiments.ship("test", "control")
    assert platform.check("test").decision == "fail"


@on_sqlite
def test_a_breached_variant_ships_only_with_a_reason(platform, cli):
    Watched(platform, guardrail={"on_breach": "stop"}).feed(slowdown=2).tick()
    with pytest.raises(ConflictError, match="ship test treatment --reason"):
        platform.experiments.ship("test", "treatment")
    assert platform.experiments.ship("test", "control").shipped == "control"
    assert cli("experiment", "ship", "test", "treatment", "--reason", "Worth it").exit_code == 0
    assert "ship: Worth it" in cli("experiment", "history", "test").stdout
    assert platform.check("test").decision == "fail"


@on_sqlite
def test_shipping_after_the_end_keeps_the_final_result(platform, clock):
    Watched(platform, end=clock() + HOUR).feed()
    clock.advance(DAY)
    final = platform.analyze("test").results
    platform.experiments.ship("test", "treatment")
    assert platform.analyze("test").results == final
    assert final[0].method.horizon == "fixed"


@on_sqlite
def test_events_from_a_fast_clock_do_not_pass_a_step_that_has_only_begun(platform, clock):
    test = Watched(platform, coverage="10%").feed().feed(at=clock.now + HOUR)
    assert platform.check("test")
    clock.advance(MINUTE)
    platform.experiments.ramp("test", "50%")
    assert platform.check("test").decision == "undecided"
    clock.advance(MINUTE)
    test.feed()
    assert platform.check("test")
