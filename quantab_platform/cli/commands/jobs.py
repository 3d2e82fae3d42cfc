"""`quantab jobs`: the schedule, and the history of runs with their errors."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, print_table, say
from quantab_platform.domain.times import brief_time

if TYPE_CHECKING:
    from quantab_platform.monitoring.jobs.service import JobStatus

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
        print_schedule(scheduled)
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


def print_schedule(scheduled: "Iterable[JobStatus]") -> None:
    rows = [
        (
            each.job.experiment,
            each.job.kind,
            each.schedule,
            each.state,
            each.next_run and brief_time(each.next_run),
        )
        for each in scheduled
    ]
    print_table(
        ("experiment", "job", "schedule", "state", "next run"), rows, empty="No job is waiting to run."
    )
