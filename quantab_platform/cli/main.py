"""The `quantab` command. A subcommand's module is imported only when that subcommand runs."""

import atexit
import gc
import io
import logging
import sys
import traceback
from collections import Counter
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from quantab_platform.cli import common
from quantab_platform.domain.text import suggestion
from quantab_platform.errors import QuantabError
from quantab_platform.reporting.terminal.layout import bind_commands, release_commands
from quantab_platform.version import __version__

# Each name is a module of `cli.commands`, whose `app` holds either one command or a group of them.
SECTIONS = {
    "Try it": {
        "demo": "Run a whole experiment on generated data.",
        "compare": "Compare the variants in one file, with no store.",
        "proportions": "Compare two shares of users from their counts.",
    },
    "Define": {
        "plan": "Work out the users and days that an effect needs.",
        "metric": "Register metrics and their units.",
        "experiment": "Create, ramp, stop and inspect experiments.",
        "guardrail": "Limit the harm that a variant may do.",
        "apply": "Make the store match a TOML file of definitions.",
    },
    "Send data": {
        "ingest": "Load events and exposures from files, or undo a load.",
        "rejects": "Show the rows that could not be read.",
        "serve": "Run the collector, the scheduler and the pages.",
        "key": "Manage the keys that the collector and pages accept.",
    },
    "Decide": {
        "analyze": "Analyse an experiment and store the result.",
        "check": "Judge the guardrails now, to gate a deploy.",
        "aa": "Measure the false-positive rate on your own users.",
        "report": "Write an experiment's report as HTML, CSV or JSON.",
        "results": "List, show and verify stored analyses.",
    },
    "Monitor": {
        "status": "Show experiments, guardrails, feeds and jobs at a glance.",
        "monitor": "Run scheduled analyses, A/A checks and guardrails.",
        "alerts": "List, acknowledge and test alerts.",
        "jobs": "Show the history and errors of scheduled jobs.",
    },
    "Maintain": {
        "user": "Export or erase one user's data.",
        "export": "Write out events and exposures for `ingest` to read back.",
        "db": "Upgrade, check and back up the store.",
    },
}
COMMANDS = [name for section in SECTIONS.values() for name in section]


class _OptionsOnce:
    """A command that refuses a second value for an option that takes one. Typer would keep the last."""

    def parse_args(self: Any, ctx: Any, args: list[str]) -> Any:
        *_, typed = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(typed).items():
            if count == 1 or option.multiple or ctx.resilient_parsing:
                continue
            if not option.is_flag or option.secondary_opts:
                names = "/".join(option.opts + option.secondary_opts)
                ctx.fail(f"{names} takes one value, and is given {count} times. Give it once.")
        return super().parse_args(ctx, args)  # type: ignore[misc]


class _WholeCommands:
    """A command whose help keeps each command that it suggests on one line."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        write_text, write_dl = formatter.write_text, formatter.write_dl
        formatter.write_text = lambda text: write_text(bind_commands(text))
        formatter.write_dl = lambda rows: write_dl([(term, bind_commands(text)) for term, text in rows])
        super().format_help(ctx, formatter)  # type: ignore[misc]

    def get_help(self, ctx: Any) -> str:
        return release_commands(super().get_help(ctx))  # type: ignore[misc]


class _Command(_OptionsOnce, _WholeCommands, TyperCommand):
    """A subcommand."""


class _Group(_OptionsOnce, _WholeCommands, TyperGroup):
    """A group of subcommands."""


def load_command(name: str) -> Any:
    """Build one subcommand. It is typed `Any` because typer keeps its command classes private."""
    module_app: typer.Typer = import_module(f"quantab_platform.cli.commands.{name}").app
    for each in module_app.registered_commands:
        each.cls = _Command
    is_group = len(module_app.registered_commands) != 1 or module_app.registered_callback is not None
    # Plain help takes brackets literally, and spares every `--help` the import of Rich.
    parent = typer.Typer(rich_markup_mode=None)
    parent.add_typer(module_app, name=name if is_group else None, cls=_Group)
    (command,) = typer.main.get_group(parent).commands.values()
    command.name = name
    if isinstance(command, TyperGroup):
        command.no_args_is_help = not command.invoke_without_command
    return command


class _Quantab(_Group):
    """The root command. It loads subcommands on demand, and gives expected failures their exit code."""

    def list_commands(self, ctx: Any) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in COMMANDS:
            return load_command(cmd_name)
        if not ctx.resilient_parsing and not cmd_name.startswith("-"):
            ctx.fail(f"No such command {cmd_name!r}.{suggestion(cmd_name, COMMANDS)}")
        return None

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for title, summaries in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # The reader has gone, as with `| head`; typer then exits quietly.
        except (QuantabError, OSError) as error:
            common.warn(f"Error: {error}")
            common.finish(common.ExitCode.FAILED)
        except KeyboardInterrupt:
            common.warn("Interrupted. What was already committed is kept.")
            raise
        except typer.TyperException as error:
            if getattr(error, "option_name", None) == "--db":
                ctx.fail("--db goes before the command, as in `quantab --db URL status`.")
            raise


app = typer.Typer(cls=_Quantab, name="quantab", rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        common.say(f"quantab {__version__}")
        common.finish(common.ExitCode.OK)


@app.callback(no_args_is_help=True, context_settings={"help_option_names": ["--help", "-h"]})
def _choose_store(
    ctx: typer.Context,
    db: Annotated[
        str,
        typer.Option(envvar="QUANTAB_DATABASE_URL", metavar="URL", help="The store: SQLite or PostgreSQL."),
    ] = common.DEFAULT_DATABASE_URL,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A/B tests on percentile metrics, with inference at the level of the user.

    Exit codes: 0 fine, 1 failed, 2 wrong usage, 3 found something wrong, 4 undecided (check only).
    """
    common.database_url.set(db)
    source = ctx.get_parameter_source("db")
    is_typed = source is not None and source.name == "COMMANDLINE"
    common.db_was_typed.set(is_typed and ctx.invoked_subcommand not in SECTIONS["Try it"])
    common.log_to_stderr(logging.WARNING)


def main() -> None:
    gc.set_threshold(common.GC_THRESHOLD)
    # Python would search every object for cycles on its way out, which takes a tenth of a second.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not lose the rest of the output.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="quantab")
    except Exception:  # noqa: BLE001 - a driver's message may quote a URL with its password
        common.warn(f"{traceback.format_exc()}\nThis is a bug in quantab {__version__}. Please report it.")
        sys.exit(common.ExitCode.FAILED)
