"""What every command shares: the store, exit codes, output, progress and logging."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from quantab_platform.domain.codec import encode
from quantab_platform.domain.secrets import command_on, scrub
from quantab_platform.domain.text import printable
from quantab_platform.reporting.terminal.layout import Text, cell_text, paragraphs, table

if TYPE_CHECKING:
    from quantab_platform.platform import Platform

DEFAULT_DATABASE_URL = "sqlite:///quantab.db"
# Imports and chunks of rows make many objects and no cycles. Looking for any as often as Python
# does by default takes up to a third of a command's time.
GC_THRESHOLD = 100_000
_SECONDS_BETWEEN_PROGRESS_LINES = 10

database_url: ContextVar[str] = ContextVar("database_url", default=DEFAULT_DATABASE_URL)
# Whether `--db` was typed, and so must be typed again. The environment's choice carries over by itself.
db_was_typed: ContextVar[bool] = ContextVar("db_was_typed", default=False)
# A message gives a command in backticks, or indented under a line that ends in a colon.
_COMMAND = re.compile(r"(?:(?<=`)|(?<=:\n  ))quantab(?= (?!--db|demo|compare|proportions)\w)")

WhereOption = Annotated[
    list[str] | None, typer.Option(metavar="DIMENSION=VALUE", help="Use only such events. Repeatable.")
]
SinceOption = Annotated[str | None, typer.Option(metavar="TIME", help="Use only events from this time on.")]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", help="Use only events before this time.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
ExperimentKey = Annotated[str, typer.Argument(metavar="KEY", help="The experiment's key.")]


class ExitCode(IntEnum):
    """How a command ended."""

    OK = 0
    FAILED = 1
    USAGE = 2
    FOUND_PROBLEM = 3
    UNDECIDED = 4


def open_platform() -> "Platform":
    """The platform on the store that `--db` chose. Use it in a `with` block."""
    from quantab_platform.platform import Platform

    return Platform(database_url.get())


def finish(code: int) -> NoReturn:
    raise typer.Exit(int(code))


def print_json(document: object) -> None:
    typer.echo(json.dumps(encode(document), indent=2, allow_nan=False))


def say(text: str = "") -> None:
    """Print to standard output. Line breaks are kept, and other control characters are spelled out."""
    typer.echo(_on_this_store(_safe_lines(text)))


def warn(text: str) -> None:
    """Print to standard error, which keeps standard output to the one document that `--json` promises."""
    typer.echo(_on_this_store(_safe_lines(scrub(text))), err=True)


def _on_this_store(text: str) -> str:
    """Give each command in the text the `--db` of this one, or it would act on another store."""
    return _COMMAND.sub(lambda _: command_on(database_url.get()), text) if db_was_typed.get() else text


def _safe_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str = "None.") -> None:
    """Print aligned columns, or `empty` if there are no rows. No cell is ever cut short or wrapped."""
    print_text(paragraphs(table(headers, rows, empty=empty)))


def print_text(text: Text) -> None:
    """Print laid-out text, with its tables' headers in bold."""
    blocks = ((typer.style(line, bold=True) if line.heading else line for line in b) for b in text.blocks)
    typer.echo(_on_this_store("\n\n".join(map("\n".join, blocks))))


def print_fields(fields: Mapping[str, object]) -> None:
    """Print one labelled value a line, leaving out those that are None or empty."""
    width = max(map(len, fields))
    for label, value in fields.items():
        if value is not None and value != "":
            name = typer.style(printable(label).ljust(width), bold=True)
            typer.echo(f"{name}  {_on_this_store(cell_text(value))}")


@contextmanager
def progress(label: str) -> Iterator[Callable[[float, float | None], None]]:
    """Yield `update(done, total)`, which shows a bar on a terminal and an occasional line in a log."""
    if not sys.stderr.isatty():
        yield _progress_lines(label)
        return
    from rich import progress as bars
    from rich.console import Console

    parts = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*parts, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _progress_lines(label: str) -> Callable[[float, float | None], None]:
    last_line = time.monotonic()

    def update(done: float, total: float | None) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_PROGRESS_LINES:
            last_line = time.monotonic()
            warn(f"{label}: {done / total:.0%}" if total else f"{label}: {done:,.0f}")

    return update


class _StandardErrorHandler(logging.Handler):
    """A handler that writes through `warn`, so that a line holds neither a password nor an escape code."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            warn(self.format(record))
        except OSError:
            self.handleError(record)


def log_to_stderr(level: int = logging.INFO) -> None:
    """Show this package's log records from `level` up, timed in UTC. Long-running commands call this."""
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = _StandardErrorHandler()
    handler.setFormatter(formatter)
    logger = logging.getLogger("quantab_platform")
    logger.handlers = [handler]
    logger.setLevel(level)
