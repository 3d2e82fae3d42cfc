"""While a guardrail is breached, no more users are let in unawares, and `status` says so."""

import pytest

from quantab_platform.errors import ConflictError, InputError
from tests.support.monitored import Watched, on_sqlite

FILE = """
[experiments.test]
variants = ["control=50", "treatment=50"]
coverage = "50%"
guardrails = [{ metric = "test:p50", tolerance = "900%" }]
"""


@pytest.fixture
def breached(platform):
    test = Watched(platform, coverage="10%").feed(slowdown=2)
    test.tick()
    for alert in platform.alerts.list("test"):
        platform.alerts.acknowledge(alert.id)
    assert test.state == "breached"
    return platform.experiments


def test_only_a_ramp_with_a_reason_raises_the_coverage(breached, platform, cli, tmp_path):
    (tmp_path / "file.toml").write_text(FILE)
    for rise in (
        lambda: breached.ramp("test", "50%"),
        lambda: breached.set("test", coverage="50%"),
        lambda: breached.set("test", coverage="50%", correct="A typo"),
        lambda: platform.apply(tmp_path / "file.toml"),
    ):
        with pytest.raises(ConflictError, match=r"test:p50 in treatment.*ramp test 50% --reason"):
            rise()
    with pytest.raises(InputError, match="needs a reason"):
        breached.ramp("test", "50%", reason=" ")
    assert breached.set("test", owner="Web").coverage == 0.1
    assert cli("experiment", "ramp", "test", "50%", "--reason", "Worth the wait").exit_code == 0
    assert breached.get("test").coverage == 0.5
    assert "ramp: Worth the wait" in cli("experiment", "history", "test").stdout


@on_sqlite
@pytest.mark.parametrize("change", ["tolerance", "phase", "removal"])
def test_a_breach_of_another_question_holds_nothing_back(breached, platform, change):
    if change == "tolerance":
        platform.guardrails.set("test", "test:p50", "900%")
    elif change == "phase":
        breached.phase("test")
    else:
        platform.guardrails.remove("test", "test:p50")
    assert breached.ramp("test", "50%").coverage == 0.5
    assert platform.status().ok


@on_sqlite
def test_an_acknowledged_breach_is_a_problem_until_the_experiment_stops(breached, platform, cli):
    (problem,) = platform.status().problems
    assert "1 breached guardrail: test:p50 in treatment" in problem
    assert problem in " ".join(cli("status").stdout.split())
    breached.stop("test")
    assert platform.status().ok
