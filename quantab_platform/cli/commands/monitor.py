"""`quantab monitor`: run the scheduled jobs, for ever or once."""

import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from quantab_platform.cli.common import (
    ExitCode,
    JsonOption,
    finish,
    log_to_stderr,
    open_platform,
    print_json,
    print_table,
    say,
    warn,
)

if TYPE_CHECKING:
    from quantab_platform.monitoring.monitor import Pass

app = typer.Typer()


@app.command()
def monitor(
    once: Annotated[
        bool, typer.Option("--once", help="Run what is due and exit, for cron or Airflow.")
    ] = False,
    heartbeat_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Fetch this every minute while working. Default: $QUANTAB_HEARTBEAT_URL."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run each experiment's guardrails, A/A checks and analyses on schedule, and deliver alerts.

    Several monitors may share a store. With --once, the exit code is 1 if a job failed, and 3 if the pass
    found a new breach or a newly failed check.
    """
    if as_json and not once:
        raise typer.BadParameter("--json needs --once.")
    with open_platform() as platform:
        if not once:
            log_to_stderr()
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                platform.monitor.run(heartbeat_url)
            return
        done = platform.monitor.run_once(heartbeat_url)
    if as_json:
        print_json(done)
    else:
        _show(done)
    finish(ExitCode.FAILED if done.failed else ExitCode.FOUND_PROBLEM if done.found_problem else ExitCode.OK)


def _show(done: "Pass") -> None:
    rows = [(run.job.experiment, run.job.kind, run.status, run.detail) for run in done.runs]
    print_table(("experiment", "job", "status", "detail"), rows, empty="Nothing is due.")
    for alert in reversed(done.alerts):
        say(f"\nAlert {alert.id}: {alert.title}\n{alert.message}")
    if done.undelivered:
        warn(f"Undelivered messages: {done.undelivered}. The next pass will try again.")
