"""`quantab plan`: how many users and days an experiment needs."""

from typing import Annotated, Literal

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, say

app = typer.Typer()


@app.command()
def plan(
    measure: Annotated[str, typer.Argument(metavar="METRIC:STATISTIC", help="Such as page_load:p90.")],
    effect: Annotated[str | None, typer.Option(help="The change to see: 2%, -100ms or 0.5pp.")] = None,
    days: Annotated[float | None, typer.Option(help="How long the experiment will run.")] = None,
    power: Annotated[str, typer.Option(help="The chance of seeing the effect.")] = "80%",
    alpha: Annotated[float, typer.Option(help="The false-positive rate of this one comparison.")] = 0.05,
    split: Annotated[str, typer.Option(help="Treatment's share of the users who enter.")] = "50%",
    coverage: Annotated[str, typer.Option(help="The share of all users who enter.")] = "100%",
    history: Annotated[str, typer.Option(help="How much of the metric's past to learn from.")] = "28d",
    id_column: Annotated[
        Literal["user_id", "anonymous_id"] | None,
        typer.Option("--id", help="The id that the experiment will randomize."),
    ] = None,
    users_from: Annotated[
        str | None,
        typer.Option(metavar="METRIC", help="For a per-user metric: a metric that every user has."),
    ] = None,
    variance_reduction: Annotated[bool, typer.Option(help="Count on users' earlier events.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Plan an experiment from a metric's recent events.

    With --effect, it gives the users and days needed. With --days, the smallest effect that would show.
    With both, the power. It ends with the command that creates the experiment.
    """
    from quantab_platform.reporting.terminal.plans import render_plan

    with open_platform() as platform:
        report = platform.plan(
            measure,
            effect,
            days,
            power=power,
            alpha=alpha,
            split=split,
            coverage=coverage,
            history=history,
            id_column=id_column,
            users_from=users_from,
            variance_reduction=variance_reduction,
        )
    if as_json:
        print_json(report)
    else:
        say(render_plan(report))
