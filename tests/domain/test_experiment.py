import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from quantab_platform.domain.experiment import Experiment, Pause, Phase, Variant
from quantab_platform.domain.guardrail import Guardrail, Tolerance
from quantab_platform.domain.metric import Measure
from quantab_platform.domain.schedule import Schedule
from quantab_platform.errors import InputError, NotFoundError

EVEN = (Variant("control", 50), Variant("treatment", 50))
UNEVEN = (Variant("control", 3), Variant("treatment", 1))


def day(number):
    return datetime(2026, 3, number, tzinfo=UTC)


PLAIN = Experiment(key="test", variants=EVEN, start=day(1), end=day(15))
PHASED = replace(PLAIN, phases=(Phase(start=day(5), variants=UNEVEN),))


def test_each_phase_has_its_own_window_and_weights():
    first, latest = PHASED.window(1), PHASED.window()
    assert (first.start, first.end, first.weights) == (day(1), day(5), (0.5, 0.5))
    assert (latest.phase, latest.start, latest.end, latest.weights) == (2, day(5), day(15), (0.75, 0.25))
    with pytest.raises(NotFoundError, match="latest is 2"):
        PHASED.window(3)


def test_a_stop_closes_only_the_window_that_it_falls_in():
    stopped = replace(PHASED, stopped_at=day(8))
    assert [stopped.window(phase).end for phase in (1, 2)] == [day(5), day(8)]


def test_a_window_has_the_pauses_that_overlap_it():
    pause = Pause(start=day(6), end=day(7))
    paused = replace(PHASED, pauses=(pause,))
    assert [paused.window(phase).pauses for phase in (1, 2)] == [(), (pause,)]


@pytest.mark.parametrize(
    ("experiment", "now", "phase", "horizon"),
    [
        (PLAIN, day(15), None, "fixed"),
        (PLAIN, day(14), None, "anytime"),
        (replace(PLAIN, end=None), day(30), None, "anytime"),
        (replace(PLAIN, stopped_at=day(10)), day(30), None, "anytime"),
        (replace(PLAIN, stopped_at=day(20)), day(30), None, "fixed"),
        (replace(PLAIN, end_moved=True), day(30), None, "anytime"),
        (PHASED, day(30), 1, "anytime"),
        (PHASED, day(30), 2, "fixed"),
    ],
)
def test_the_horizon_is_fixed_only_at_the_declared_end(experiment, now, phase, horizon):
    assert experiment.horizon(now, phase) == horizon


def test_states():
    later = replace(PLAIN, start=day(3))
    assert [later.state(day(number)) for number in (2, 3, 15)] == ["scheduled", "running", "ended"]
    assert replace(later, stopped_at=day(4)).state(day(5)) == "stopped"


def test_a_full_definition_survives_json():
    guardrail = Guardrail(
        measure=Measure.parse("lcp:over2500.5"), tolerance=Tolerance.parse("0.5pp"), notify=("a",)
    )
    experiment = replace(
        PHASED,
        measures=(Measure.parse("lcp:p99.9"),),
        guardrails=(guardrail,),
        pauses=(Pause(start=day(6), end=day(7)),),
        stopped_at=day(9),
        lookback=timedelta(seconds=1.5),
        schedules={"aa": Schedule.parse("0 6 * * 1"), "analysis": Schedule.parse("off")},
    )
    assert Experiment.from_dict(json.loads(json.dumps(experiment.to_dict()))) == experiment


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"variants": EVEN[:1]}, "two or more"),
        ({"variants": (EVEN[0], EVEN[0])}, "given 2 times"),
        ({"variants": (EVEN[0], Variant("treatment"))}, "Only some"),
        ({"end": day(1)}, "must come after"),
        ({"end": day(20).replace(tzinfo=None)}, "no zone"),
        ({"phases": (Phase(start=day(20), variants=EVEN),)}, "must come after phase 2"),
        ({"phases": (Phase(start=day(2), variants=EVEN[::-1]),)}, "same variants"),
        ({"alpha": 0.95}, "alpha"),
        ({"alpha": 1e-300}, "alpha"),
        ({"alpha": float("nan")}, "alpha"),
        ({"planned_events": 0}, "planned events"),
        ({"id_column": "email"}, "user_id, anonymous_id"),
        ({"schedules": {"analyse": Schedule()}}, "analysis, aa, guardrails"),
        ({"owner": "a\r\nBcc: b"}, "control character"),
    ],
)
def test_an_impossible_experiment_cannot_be_built(fields, message):
    with pytest.raises(InputError, match=message):
        replace(PLAIN, **fields)
