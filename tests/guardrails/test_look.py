import numpy as np
import pytest

from quantab_platform.analysis.model import Analysis
from quantab_platform.guardrails.look import evaluate
from quantab_platform.store import aa_checks
from quantab_platform.store.imports import imports
from tests.support.data import add_events, add_exposures
from tests.support.experiments import run_experiment


def look(platform, tolerance="20%"):
    platform.guardrails.add("test", "load:p50", tolerance)
    analysis = evaluate(platform.store, "test")
    assert Analysis.from_dict(analysis.to_dict()) == analysis
    return analysis.standings[0]


@pytest.mark.parametrize(("effect", "state"), [(-0.1, "safe"), (0.2, "watching"), (0.8, "breached")])
def test_the_state_follows_the_bounds_on_harm(platform, effect, state):
    run_experiment(platform, effect=effect)
    standing = look(platform)
    assert (standing.state, standing.result.method.horizon) == (state, "anytime")


@pytest.mark.parametrize(("effect", "state"), [(-0.1, "watching"), (0.8, "breached")])
def test_a_failed_check_blocks_safe_and_never_hides_a_breach(platform, store, effect, state):
    run_experiment(platform, effect=effect)
    with store.write() as commit:
        aa_checks.record(commit, "test", "load:p90", "fail", {})
    standing = look(platform)
    assert standing.state == state
    assert "untrustworthy" in [note.code for note in standing.result.notes]


def test_a_variant_that_sends_nothing_is_a_breach(platform, store):
    platform.experiments.create("test", {"control": 50, "treatment": 50})
    add_exposures(store, "test", range(200), ["control", "treatment"] * 100)
    add_events(store, "load", range(0, 200, 2), np.arange(100))
    standing = look(platform)
    assert standing.state == "breached"
    assert "0 of the 100 users in treatment" in standing.why

    with store.write() as commit:
        interrupted = imports.begin(commit, "events", "big.csv", "x")
    add_events(store, "load", [0], 1, import_id=interrupted.id)
    assert evaluate(store, "test").standings[0].state == "watching"


def test_no_data_is_no_evidence(platform):
    platform.experiments.create("test", {"control": 50, "treatment": 50})
    assert look(platform).state == "insufficient-data"
