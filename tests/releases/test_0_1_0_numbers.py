"""The same data and seeds give the numbers that release 0.1.0 computed.

These may change only with the version of the method that gives them. What was stored may never change.
"""

import re

import pytest

from tests.releases import pinned
from tests.releases.release_0_1_0 import FOLDER

COMPARED = pinned.read_lines(FOLDER / "compared.jsonl")
# Too little data is still refused, but the reason no longer calls a count of events one of users.
SHORTFALL = r"reason was '.* users? (above|below) its quantile.*, and is '.*Collect more users"
# What is meant to differ now.
CHANGED = (
    # A new analysis names the release that made it.
    ".version was '0.1.0'",
    "notes was .*Exploratory: this method",
    "The feed may have stopped",
    # Breaches share alpha among the views, and `safe` is no longer corrected across guardrails.
    r"^check .*(\.(low|high|alpha|p_value|detectable) was|correction|reasons)",
    SHORTFALL,
    # History now narrows the mean.
    r"^analyze lazy-images: .output.results.1..(difference|relative|unadjusted)",
    # Plans credit history, and their always-valid test takes the planned events that they print.
    r"^plan .*: .output.(fixed|anytime|method.parameters.planned_events)",
    # The cap was lowered after same-twice had ended.
    "same-twice: .output.notes was .*metric-changed",
    "same-twice: .output.metrics.page_load.cap was 5000.0, and is 6000.0",
    "same-twice: .output.results.0..method.parameters.cap was 5000.0, and is 6000.0",
)


def name_of(entry):
    return f"{entry['result']['method']['name']} {entry['case']['statistic']}"


@pytest.mark.parametrize("entry", COMPARED, ids=name_of)
def test_compare_gives_the_same_result(entry):
    lost = pinned.losses(entry["result"], pinned.compared(FOLDER / "samples.csv", **entry["case"]))
    assert [loss for loss in lost if not re.search(SHORTFALL, loss)] == []


def test_commands_compute_the_same_from_the_upgraded_store(quantab):
    lost = [
        f"{expected['command']}: {loss}"
        for expected in pinned.read_lines(FOLDER / "computed.jsonl")
        for loss in pinned.losses(expected, quantab(expected["command"]), ignore={"commit"})
    ]

    unexplained = [loss for loss in lost if not any(re.search(change, loss) for change in CHANGED)]
    assert not unexplained, "\n".join(unexplained)


def test_a_plan_without_history_gives_the_same_fixed_test(quantab):
    plans = [
        each for each in pinned.read_lines(FOLDER / "computed.jsonl") if each["command"].startswith("plan")
    ]
    assert plans
    for expected in plans:
        found = quantab(f"{expected['command']} --no-variance-reduction")
        assert list(pinned.losses(expected["output"]["fixed"], found["output"]["fixed"])) == []
