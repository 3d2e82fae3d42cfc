"""`quantab check`: gate a deploy on an experiment's guardrails."""

from typing import Annotated

import typer

from quantab_platform.cli.common import (
    ExitCode,
    ExperimentKey,
    JsonOption,
    finish,
    open_platform,
    print_json,
    say,
    warn,
)
from quantab_platform.domain.times import format_duration, parse_duration

app = typer.Typer()

_EXIT_CODES = {"pass": ExitCode.OK, "fail": ExitCode.FOUND_PROBLEM, "undecided": ExitCode.UNDECIDED}


@app.command()
def check(
    key: ExperimentKey,
    wait: Annotated[
        str | None, typer.Option(metavar="DURATION", help="While undecided, keep looking for this long: 30m.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Judge the guardrails now. A breach raises its alert, and may stop the experiment.

    Exits 0 only when there are guardrails, all are safe, and the data is fresh and healthy. Exits 3 on a
    breach or a failed A/A or health check, and 4 while undecided.
    """
    from quantab_platform.reporting.terminal.gates import render_gate

    if wait:
        warn(f"Waiting up to {format_duration(parse_duration(wait))} for a decision.")
    with open_platform() as platform:
        gate = platform.check(key, wait)
    if as_json:
        print_json(gate)
    else:
        say(render_gate(gate))
    finish(_EXIT_CODES[gate.decision])
