"""A command that a message suggests acts on the same store."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from quantab_platform import Platform
from quantab_platform.cli.main import app
from quantab_platform.domain.secrets import command_on
from tests.support.monitored import Watched


def test_hints_in_errors_and_in_results_run_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, run = "sqlite:///our store.db", CliRunner().invoke
    with Platform(url) as platform:
        Watched(platform).feed(slowdown=2)
        platform.check("test")
    for arguments in (["analyze", "tset"], ["status"]):
        hint = re.search(r"`quantab (.*?)`", run(app, ["--db", url, *arguments]).output, re.DOTALL)[1]
        assert run(app, shlex.split(hint)).exit_code == 0
    with Platform(url) as platform:
        assert platform.experiments.show("test").state == "stopped"
    assert not (tmp_path / "quantab.db").exists()

    assert "--db" not in run(app, ["--db", url, "status", "--json"]).output
    assert "--db" not in run(app, ["status"], env={"QUANTAB_DATABASE_URL": url}).output


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://ann:two words@'x@db:5432/ab", "postgresql://ann:PASSWORD@db:5432/ab"),
        (
            "postgresql://db:5432/ab?password=a b@c&sslmode=require",
            "postgresql://db:5432/ab?password=PASSWORD&sslmode=require",
        ),
        ("postgresql://ann@db:5432/ab", "postgresql://ann@db:5432/ab"),
        ("sqlite:////srv/a:b@c.db", "sqlite:////srv/a:b@c.db"),
    ],
)
def test_a_hint_never_has_the_password(url, shown):
    assert shlex.split(command_on(url)) == ["quantab", "--db", shown]
