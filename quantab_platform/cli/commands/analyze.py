"""`quantab analyze`: analyse an experiment and store the result."""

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
    progress,
    say,
)
from quantab_platform.domain.text import parse_pairs

app = typer.Typer()


@app.command()
def analyze(
    key: ExperimentKey,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC:STATISTIC", help="Compare this instead of the experiment's own. Repeatable."
        ),
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="cluster-score, cluster-delta, bootstrap or a plugin's."),
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIMENSION",
            help="Also compare within each of its values, or each day. Repeat it to cross them.",
        ),
    ] = None,
    where: WhereOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    within: Annotated[
        list[str] | None,
        typer.Option(metavar="DIMENSION", help="Compare at the same mix of this. Repeatable."),
    ] = None,
    phase: Annotated[int | None, typer.Option(min=1, help="An earlier phase, instead of the latest.")] = None,
    curve: Annotated[bool, typer.Option("--curve", help="Add the difference from p5 to p99.")] = False,
    resamples: Annotated[int, typer.Option(help="For the bootstrap.")] = 1000,
    seed: Annotated[int | None, typer.Option(help="For the bootstrap. One is always recorded.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Analyse an experiment and store the result. Exits 3 if the data cannot be trusted."""
    with open_platform() as platform, progress("Analysing"):
        analysis = platform.analyze(
            key,
            measures=metric or (),
            method=method,
            by=by,
            where=parse_pairs("--where", where or ()),
            since=since,
            until=until,
            within=within or (),
            phase=phase,
            curves=curve,
            resamples=resamples,
            seed=seed,
        )
    if as_json:
        print_json(analysis)
    else:
        from quantab_platform.reporting.terminal.results import render_analysis

        say(render_analysis(analysis))
    finish(ExitCode.OK if analysis.trustworthy else ExitCode.FOUND_PROBLEM)
