import json
import logging
import os
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from quantab_platform import __version__
from quantab_platform.cli import common
from quantab_platform.cli.main import app, main
from tests.docs.cli_reference import walk

HEAVY = {"numpy", "sqlalchemy", "pydantic", "duckdb", "scipy", "fastapi"}


def invoke(*arguments, **options):
    return CliRunner().invoke(app, arguments, catch_exceptions=False, **options)


def modules_after(code):
    program = f"import sys, json\n{code}\nprint(json.dumps(list(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return set(json.loads(done.stdout.splitlines()[-1]))


def fail_with(monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("quantab_platform.catalog.metrics.Metrics.list", fail)


def test_a_command_loads_only_its_own_module():
    loaded = modules_after(
        "from quantab_platform.cli.main import app\n"
        "app(['--help'], standalone_mode=False)\n"
        "app(['metric', '--help'], standalone_mode=False)"
    )
    assert {name for name in loaded if ".cli.commands." in name} == {"quantab_platform.cli.commands.metric"}


def test_no_help_imports_a_heavy_library():
    loaded = modules_after("from quantab_platform.cli.main import *\nlist(map(load_command, COMMANDS))")
    assert loaded & HEAVY == set()


def test_version():
    assert invoke("--version").stdout == f"quantab {__version__}\n"


def test_the_option_beats_the_environment_which_beats_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = {"QUANTAB_DATABASE_URL": "sqlite:///environment.db"}
    invoke("metric", "add", "a")
    invoke("metric", "add", "b", env=environment)
    invoke("--db", "sqlite:///option.db", "metric", "add", "c", env=environment)
    for file, name in (("quantab", "a"), ("environment", "b"), ("option", "c")):
        listed = json.loads(invoke("--db", f"sqlite:///{file}.db", "metric", "list", "--json").stdout)
        assert [metric["name"] for metric in listed["metrics"]] == [name]


def test_help_does_not_show_the_url_from_the_environment():
    assert (
        "hunter2" not in invoke("--help", env={"QUANTAB_DATABASE_URL": "postgresql://a:hunter2@b/c"}).output
    )


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["analyse"], "Did you mean 'analyze'?"),
        (["metric", "list", "--db", "x"], "--db goes before the command"),
    ],
)
def test_wrong_usage_says_what_to_type(arguments, advice):
    result = invoke(*arguments)
    assert result.exit_code == 2
    assert advice in result.stderr


def test_ctrl_c_ends_with_a_sentence(monkeypatch):
    fail_with(monkeypatch, KeyboardInterrupt())
    result = invoke("metric", "list")
    assert (result.exit_code, result.stderr) == (130, "Interrupted. What was already committed is kept.\n")


def test_a_bug_gives_a_traceback_without_passwords(monkeypatch, capsys):
    fail_with(monkeypatch, RuntimeError("cannot use postgresql://me:hunter2@db/x"))
    monkeypatch.setattr(sys, "argv", ["quantab", "metric", "list"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit, match="1"):
        main()
    error = capsys.readouterr().err
    assert "RuntimeError: cannot use postgresql://me:***@db/x" in error
    assert "hunter2" not in error


def test_a_reader_that_has_gone_causes_no_noise(sqlite_url):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", "from quantab_platform.cli.main import main; main()"]
    done = subprocess.run(
        [*command, "--db", sqlite_url, "metric", "add", "a"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_table_keeps_text_as_text_and_cuts_nothing(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    common.print_table(("name", "n"), [("[red]a[/]\x1b[2J", 1234567890123), ("日本語", None), ("a\nb", 0.5)])
    assert capsys.readouterr().out.splitlines() == [
        "name                              n",
        "[red]a[/]\\x1b[2J  1,234,567,890,123",
        "日本語                            -",
        "a\\nb                            0.5",
    ]


def test_logs_and_progress_stay_off_standard_output(capsys, monkeypatch):
    monkeypatch.setattr(common, "_SECONDS_BETWEEN_PROGRESS_LINES", 0)
    common.log_to_stderr()
    logging.getLogger("quantab_platform.any").info("opened postgresql://me:hunter2@db")
    with common.progress("Reading") as update:
        update(1, 4)
    out, error = capsys.readouterr()
    assert out == ""
    assert error.endswith("INFO opened postgresql://me:***@db\nReading: 25%\n")


def test_no_command_drops_a_repeated_option():
    contexts = list(walk())
    assert len(contexts) > 40
    for context in contexts:
        for option in context.command.params:
            if option.param_type_name != "option" or option.multiple:
                continue
            twice = (
                [*option.opts[:1], *option.secondary_opts] if option.is_flag else [option.opts[0], "1"] * 2
            )
            if len(twice) > 1:
                with pytest.raises(typer.TyperException, match="given 2 times"):
                    context.command.make_context(context.info_name, twice)


def test_a_repeated_option_is_wrong_usage_and_changes_nothing(cli):
    result = cli("metric", "add", "lcp", "--unit", "ms", "--unit=s")
    assert (result.exit_code, "--unit takes one value" in result.stderr) == (2, True)
    assert cli("metric", "add", "lcp", "--unit", "ms", "--json", "--json").exit_code == 0


def test_analysing_and_stopping_do_not_build_the_models_of_definitions():
    loaded = modules_after(
        "import quantab_platform.platform, quantab_platform.analysis.run\n"
        "import quantab_platform.catalog.experiments"
    )
    assert not loaded & {"pydantic", "quantab_platform.catalog.spec"}
