"""`quantab aa`: check a method's false-positive rate on real users."""

from typing import Annotated

import typer

from quantab_platform.cli.common import ExitCode, JsonOption, finish, open_platform, print_json, progress, say

app = typer.Typer()


@app.command()
def aa(
    key: Annotated[
        str | None,
        typer.Argument(metavar="[KEY]", help="Split this experiment's control arm, instead of all users."),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC:STATISTIC",
            help="What to check; repeatable. By default the experiment's own, or every metric's p50 and p90.",
        ),
    ] = None,
    method: Annotated[str | None, typer.Option(help="A method to try instead of the default.")] = None,
    splits: Annotated[int, typer.Option(help="How many random splits to test.")] = 1000,
    seed: Annotated[int | None, typer.Option(min=0, help="Repeat the splits of an earlier run.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Split users at random, and count how often a difference is found where there is none.

    Exits 3 if that happens too often.
    """
    from quantab_platform.reporting.terminal.aa import render_aa

    with open_platform() as platform, progress("Splitting users") as update:
        report = platform.aa(key, metric or (), method, splits, seed, update)
    if as_json:
        print_json(report)
    else:
        say(render_aa(report))
    finish(ExitCode.FOUND_PROBLEM if report.failed else ExitCode.OK)
