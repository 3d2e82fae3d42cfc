"""`quantab report`: an experiment as one file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from quantab_platform.cli.common import (
    ExitCode,
    ExperimentKey,
    JsonOption,
    SinceOption,
    UntilOption,
    WhereOption,
    finish,
    open_platform,
    print_json,
    say,
)
from quantab_platform.domain.text import parse_pairs

app = typer.Typer()


@app.command()
def report(
    key: ExperimentKey,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Where to write, or - for standard output. By default report.html."
        ),
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="html, csv or json. By default the file's extension.")
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="DIMENSION", help="Add segments. Repeat it to cross them.")
    ] = None,
    where: WhereOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    phase: Annotated[int | None, typer.Option(help="An earlier phase, instead of the latest.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a report: one self-contained HTML page, or CSV or JSON.

    Exits 3, after writing, if a guardrail is breached or the data failed a check.
    """
    from quantab_platform.reporting.report import format_for
    from quantab_platform.reporting.terminal.results import recommendation_lines

    if as_json and out == "-":
        raise typer.BadParameter("--json and --out - would both print. Use only one.")
    chosen = format_for(out, format)
    with open_platform() as platform:
        built = platform.report(
            key, by, phase, where=parse_pairs("--where", where or ()), since=since, until=until
        )
    path = None if out == "-" or (as_json and not (out or format)) else Path(out or f"report.{chosen}")
    if path:
        built.write(path, chosen)
    if as_json:
        print_json(built)
    elif path:
        say("\n".join([*recommendation_lines(key, built.recommendation), f"Wrote {path}"]))
    else:
        sys.stdout.buffer.write(built.render(chosen))
    finish(ExitCode.FOUND_PROBLEM if built.verdict.tone in ("breached", "withheld") else ExitCode.OK)
