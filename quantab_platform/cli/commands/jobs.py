"""`quantab jobs`: the schedule, and the history of runs with their errors."""

from typing import Annotated

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, print_table, print_text, say
from quantab_platform.domain.times import brief_time
from quantab_platform.reporting.terminal.layout import paragraphs
from quantab_platform.reporting.terminal.status import job_table

app = typer.Typer()


@app.command()
def jobs(
    key: Annotated[str | None, typer.Argument(metavar="[KEY]", help="Only this experiment's jobs.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only the runs that failed.")] = False,
    limit: Annotated[int, typer.Option(metavar="N", help="The number of runs to show.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """Show when each job runs next, and its latest runs with their errors."""
    with open_platform() as platform:
        scheduled = platform.jobs.list(key)
        runs = platform.jobs.history(key, failed=failed, limit=limit)
    if as_json:
        print_json({"jobs": scheduled, "runs": runs})
        return
    if not failed:
        print_text(paragraphs(job_table(scheduled)))
        say()
    rows = [
        (
            brief_time(run.started_at),
            run.job.experiment,
            run.job.kind,
            run.status,
            round(max(0.0, (run.finished_at - run.started_at).total_seconds()), 1),
            run.detail,
        )
        for run in runs
    ]
    empty = "No run has failed." if failed else "No job has run yet. Start them with `quantab monitor`."
    print_table(("started", "experiment", "job", "status", "seconds", "detail"), rows, empty=empty)
