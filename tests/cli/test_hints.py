"""A command that a message suggests can be copied, and acts on the same store."""

import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from quantab_platform import Platform
from quantab_platform.cli.main import app
from quantab_platform.domain.secrets import command_on
from quantab_platform.reporting.terminal.layout import wrap
from tests.docs.cli_reference import walk
from tests.support.monitored import Watched


def test_hints_in_errors_and_in_results_run_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, run = "sqlite:///our store.db", CliRunner().invoke
    with Platform(url) as platform:
        Watched(platform).feed(slowdown=2)
        platform.check("test")
    for arguments in (["analyze", "tset"], ["status"]):
        hint = re.search(r"`quantab (.*?)`", run(app, ["--db", url, *arguments]).output)[1]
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


@given(
    st.integers(0, 90), st.text("ab -'\"", min_size=1, max_size=90), st.sampled_from(["", "A stray ` and "])
)
def test_a_command_stays_on_one_line_wherever_it_falls(padding, key, before):
    command = f"`quantab experiment set {shlex.quote(key)} --expect-fewer-events`"
    text = f"{before}{'so ' * (padding // 3)}{'x' * (padding % 3)}x {command}, and {command}."
    filled = wrap(text, "  ", "next ")
    assert filled.count(command) == 2
    assert filled.split() == ["next", *text.split()]


@pytest.mark.parametrize("width", [50, 57, 64, 71, 78])
def test_help_breaks_no_command(width, contexts):
    for context in contexts:
        context.terminal_width = width
        lines = context.get_help().splitlines()
        assert [line for line in lines if line.count("`") % 2 or not line.isprintable()] == []


@pytest.fixture(scope="module")
def contexts():
    return list(walk())
