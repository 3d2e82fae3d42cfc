"""`quantab results`: list, show and verify stored analyses."""

from typing import Annotated

import typer

from quantab_platform.cli.common import (
    ExitCode,
    JsonOption,
    finish,
    open_platform,
    print_json,
    print_table,
    progress,
    say,
)
from quantab_platform.domain.text import counted
from quantab_platform.domain.times import brief_time

app = typer.Typer(help="List, show and verify stored analyses.")

AnalysisId = Annotated[
    int, typer.Argument(metavar="ID", help="The analysis, as `quantab results list` shows it.")
]
_DIFFERENCES_SHOWN = 20


@app.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: JsonOption = False) -> None:
    if context.invoked_subcommand is None:
        list_(as_json=as_json)


@app.command("list")
def list_(
    key: Annotated[str | None, typer.Argument(metavar="[KEY]", help="Only this experiment's.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="How many to show.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """List stored analyses, newest first."""
    with open_platform() as platform:
        found = platform.results.list(key, limit=limit)
    if as_json:
        print_json({"analyses": [analysis.to_dict() for analysis in found]})
        return
    rows = [
        (
            str(analysis.id),
            analysis.experiment,
            analysis.kind,
            brief_time(analysis.created),
            ", ".join(dict.fromkeys(result.method.name for result in analysis.results)),
            analysis.trustworthy,
        )
        for analysis in found
    ]
    headers = ["Id", "Experiment", "Kind", "Made", "Method", "Trustworthy"]
    print_table(headers, rows, empty="No analyses yet. Run `quantab analyze KEY`.")


@app.command()
def show(analysis_id: AnalysisId, as_json: JsonOption = False) -> None:
    """Show a stored analysis as it was made."""
    from quantab_platform.reporting.terminal.results import render_analysis

    with open_platform() as platform:
        analysis = platform.results.get(analysis_id)
    if as_json:
        print_json(analysis)
    else:
        say(render_analysis(analysis))


@app.command()
def verify(analysis_id: AnalysisId, as_json: JsonOption = False) -> None:
    """Compute an analysis again from the rows as they then stood. Exits 3 if it differs."""
    with open_platform() as platform, progress("Recomputing"):
        found = platform.results.verify(analysis_id)
    subject = (
        f"Analysis {analysis_id} of {found.analysis.experiment} ({', '.join(found.to_dict()['methods'])})"
    )
    if as_json:
        print_json(found)
    elif found.confirmed:
        say(f"{subject} is confirmed: the rows as of commit {found.analysis.commit} give the same numbers.")
    else:
        say(f"{subject} differs in {counted(len(found.differences), 'place')}. {' '.join(found.causes)}\n")
        rows = [(each.field, str(each.stored), str(each.recomputed)) for each in found.differences]
        print_table(["Field", "Stored", "Recomputed"], rows[:_DIFFERENCES_SHOWN])
    finish(ExitCode.OK if found.confirmed else ExitCode.FOUND_PROBLEM)
