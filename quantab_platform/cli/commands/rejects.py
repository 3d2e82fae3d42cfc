"""`quantab rejects`: the rows that could not be read."""

from typing import Annotated

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, print_table, say

app = typer.Typer()

_DEFAULT_LIMIT = 100


@app.command()
def rejects(
    import_id: Annotated[
        int | None,
        typer.Option("--import", metavar="IMPORT", help="Only this import's, in the order of its lines."),
    ] = None,
    limit: Annotated[
        int, typer.Option(min=0, max=10**9, help="How many to show; 0 shows all.")
    ] = _DEFAULT_LIMIT,
    as_json: JsonOption = False,
) -> None:
    """Show rejected rows from files and requests, newest first, with their source, line and reason."""
    with open_platform() as platform:
        report = platform.ingest.rejects(import_id, limit or None)
    if as_json:
        print_json(report)
        return
    rows = [(row.import_id, row.source, row.line, row.reason, row.content) for row in report.rejects]
    print_table(("import", "source", "line", "reason", "content"), rows, empty="No row was rejected.")
    if report.total > len(rows):
        say(f"\nShowing {len(rows):,} of {report.total:,}. Add --limit 0 to see all.")
