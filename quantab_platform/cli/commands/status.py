"""`quantab status`: everything at a glance."""

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, print_text

app = typer.Typer()


@app.command()
def status(as_json: JsonOption = False) -> None:
    """Show experiments, guardrails, feeds, jobs and open alerts, as the monitor last saw them."""
    with open_platform() as platform:
        found = platform.status()
    if as_json:
        print_json(found)
    else:
        from quantab_platform.reporting.terminal.status import render_status

        print_text(render_status(found))
