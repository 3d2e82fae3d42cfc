"""`quantab ingest`: load files, list the loads, and undo one."""

from typing import Annotated, Any

import typer

from quantab_platform.cli import common
from quantab_platform.cli.common import ExitCode, JsonOption, open_platform, say
from quantab_platform.cli.files import (
    ColumnOption,
    DateOrderOption,
    DecimalOption,
    EncodingOption,
    RowPerUserOption,
    SheetOption,
)
from quantab_platform.domain.batch import Kind
from quantab_platform.domain.text import parse_pairs
from quantab_platform.domain.times import brief_time, from_us

app = typer.Typer(help="Load events and exposures from files, or undo a load.")

Files = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...",
        help="CSV, TSV, JSON Lines, JSON, Parquet or xlsx, gzipped or not. - is standard input.",
    ),
]
ExperimentOption = Annotated[
    str | None, typer.Option(metavar="KEY", help="The experiment, for a file without that column.")
]
TimestampOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="The time of every row, for a file without that column.")
]


@app.command()
def events(
    files: Files,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The metric, for a file without that column. Repeat it to name the columns of a wide file.",
        ),
    ] = None,
    experiment: ExperimentOption = None,
    timestamp: TimestampOption = None,
    column: ColumnOption = None,
    dimension: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Keep this column as a dimension too. Repeatable."),
    ] = None,
    row_per_user: RowPerUserOption = False,
    date_order: DateOrderOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Load events: user_id, metric, value and timestamp, with any event_id and dimensions.

    A row that also has a variant and an experiment records that exposure. Loading a file again adds
    nothing, and completes a load that was interrupted. Exits 3 if any row was rejected.
    """
    _load(
        "events",
        files,
        as_json,
        metric=metric,
        experiment=experiment,
        timestamp=timestamp,
        column=column,
        dimensions=dimension or (),
        row_per_user=row_per_user,
        date_order=date_order,
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
    )


@app.command()
def exposures(
    files: Files,
    experiment: ExperimentOption = None,
    timestamp: TimestampOption = None,
    column: ColumnOption = None,
    date_order: DateOrderOption = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Load exposures: user_id, experiment, variant and timestamp.

    Loading a file again adds nothing, and completes a load that was interrupted. Exits 3 if any row was
    rejected.
    """
    _load(
        "exposures",
        files,
        as_json,
        experiment=experiment,
        timestamp=timestamp,
        column=column,
        date_order=date_order,
        encoding=encoding,
        sheet=sheet,
    )


@app.command("list")
def list_imports(as_json: JsonOption = False) -> None:
    """List the files that were loaded, with their import numbers."""
    with open_platform() as platform:
        imports = platform.ingest.list()
    if as_json:
        common.print_json({"imports": [record.to_dict() for record in imports]})
        return
    counts = ("accepted", "duplicates", "rejected")
    rows = [
        (
            record.id,
            record.kind,
            record.state,
            brief_time(from_us(record.started_us)),
            *(record.counts.get(name, 0) for name in counts),
            record.source,
        )
        for record in imports
    ]
    common.print_table(
        ("import", "kind", "state", "started", *counts, "source"), rows, empty="No file was loaded."
    )
    if any(record.state in ("running", "undoing") for record in imports):
        say("\nIf a load or an undo was interrupted, run its command again to complete it.")


@app.command()
def undo(
    import_id: Annotated[int, typer.Argument(metavar="IMPORT", help="Its number in `quantab ingest list`.")],
    as_json: JsonOption = False,
) -> None:
    """Take a load back. Rows that another file or request also brought stay."""
    with open_platform() as platform, common.progress(f"Undoing import {import_id}") as update:
        undone = platform.ingest.undo(import_id, lambda rows: update(rows, None))
    if as_json:
        common.print_json(undone)
        return
    say(f"Undid import {import_id}.")
    common.print_fields(
        {
            "rows removed": undone.removed,
            "earlier revisions restored": undone.restored or None,
            "rows kept for another source": undone.kept or None,
        }
    )


def _load(kind: Kind, files: list[str], as_json: bool, column: list[str] | None, **options: Any) -> None:
    with open_platform() as platform, common.progress(f"Loading {kind}") as update:
        load = platform.ingest.events if kind == "events" else platform.ingest.exposures
        report = load(files, columns=parse_pairs("column", column or ()), progress=update, **options)
    if as_json:
        common.print_json(report)
    else:
        from quantab_platform.reporting.terminal.files import render_ingest

        say(render_ingest(report))
    common.finish(ExitCode.FOUND_PROBLEM if report.rejected else ExitCode.OK)
