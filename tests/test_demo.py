import json
import shlex

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from quantab_platform.cli.main import app


def quantab(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The demo run twice in one folder, with a file of the user's put there in between."""
    folder = tmp_path_factory.mktemp("home") / "my demo"
    theirs = f"sqlite:///{folder.parent}/theirs.db"
    first = quantab("--db", theirs, "demo", "--folder", folder, "--json")
    (folder / "notes.txt").write_text("mine")
    second = quantab("--db", theirs, "demo", "--folder", folder)
    assert (first.exit_code, second.exit_code) == (0, 0)
    return folder, json.loads(first.stdout), second.stdout


def test_the_analysis_is_of_the_files_and_finds_the_planted_slowdown(runs):
    folder, found, _ = runs
    rows = pd.read_csv(folder / "events.csv").merge(pd.read_csv(folder / "exposures.csv"), on="user_id")
    *loads, conversion = found["analysis"]["results"]
    buyers = pd.read_csv(folder / "orders.csv").merge(pd.read_csv(folder / "exposures.csv"), on="user_id")
    assert conversion["control"]["estimate"] == pytest.approx((buyers.variant == "control").sum() / 6000)
    assert {each["value"] for each in found["analysis"]["harmed"]} == {"/product"}
    for result, level in zip(loads, (0.5, 0.9), strict=True):
        for arm in ("control", "treatment"):
            assert result[arm]["estimate"] == pytest.approx(
                np.quantile(rows.value[rows.variant == arm], level)
            )
        # A quarter of the loads are 20% slower. The width of a 95% interval is four standard errors.
        relative = result["relative"]
        assert abs(relative["estimate"] - (1.2**0.25 - 1)) < relative["high"] - relative["low"]


def test_the_naive_method_is_shown_to_fail_where_the_default_holds(runs):
    checks = runs[1]["aa"]["checks"]
    assert [(check["status"], check["naive_rate"] > 0.2) for check in checks] == [("pass", True)] * 2


def test_the_regression_is_caught_and_stopped(runs):
    _, found, _ = runs
    assert (found["rollout"]["looks"][-1]["state"], found["rollout"]["stopped"]) == ("breached", True)
    alerts = json.loads(quantab("--db", found["database_url"], "alerts", "list", "--json").stdout)["alerts"]
    assert [(alert["kind"], alert["experiment"]) for alert in alerts] == [
        ("guardrail-breached", "heavy-carousel")
    ]


def test_it_ends_by_naming_its_report_and_its_suggestions_run(runs):
    folder, _, text = runs
    assert text.splitlines()[-1] == f"Open the report: {folder / 'report.html'}"
    assert "lazy-images" in (folder / "report.html").read_text()
    commands = [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  quantab ")]
    assert len(commands) == 3
    assert all(quantab(*command).exit_code in (0, 3) for command in commands)


def test_it_touches_nothing_of_the_users(runs):
    folder, _, _ = runs
    assert list(folder.parent.iterdir()) == [folder]
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_folder_that_is_not_the_demos_is_refused(tmp_path):
    (tmp_path / "events.csv").write_text("mine")
    result = quantab("demo", "--folder", tmp_path)
    assert (result.exit_code, "--folder" in result.stderr) == (1, True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("events.csv", "mine")]
