"""`quantab compare`: the variants in one file, with no store."""

import warnings
from typing import Annotated, Literal

import typer

from quantab_platform.cli.common import ExitCode, JsonOption, finish, print_json, progress, say, warn
from quantab_platform.cli.files import (
    ColumnOption,
    DateOrderOption,
    DecimalOption,
    EncodingOption,
    RowPerUserOption,
    SheetOption,
)
from quantab_platform.domain.text import parse_pairs

app = typer.Typer()


@app.command()
def compare(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Any file that `ingest` reads. - is standard input.")
    ],
    user: Annotated[
        str | None, typer.Option(metavar="COL", help="The column of user ids, if not user_id.")
    ] = None,
    variant: Annotated[
        str | None, typer.Option(metavar="COL", help="The column of variants, if not variant.")
    ] = None,
    value: Annotated[
        str | None, typer.Option(metavar="COL", help="The column of values, if not value.")
    ] = None,
    column: ColumnOption = None,
    row_per_user: RowPerUserOption = False,
    control: Annotated[
        str | None, typer.Option(metavar="NAME", help="The control, if not named control.")
    ] = None,
    statistic: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="p90 by default; or p50, p99.9, mean, over3000... Repeatable."),
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="In place of the default: bootstrap, cluster-delta, naive and others. Repeatable.",
        ),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The metric, if the file has several.")
    ] = None,
    experiment: Annotated[
        str | None, typer.Option(metavar="KEY", help="The experiment, if the file has several.")
    ] = None,
    within: Annotated[
        list[str] | None,
        typer.Option(metavar="COL", help="Compare at the same mix of this, such as page. Repeatable."),
    ] = None,
    alpha: Annotated[float, typer.Option(help="The false-positive rate.")] = 0.05,
    horizon: Annotated[
        Literal["fixed", "anytime"],
        typer.Option(help="anytime stays valid if you compare again as data grows."),
    ] = "fixed",
    cap: Annotated[float | None, typer.Option(metavar="V", help="Count larger values as this one.")] = None,
    step: Annotated[
        float | None, typer.Option(metavar="V", help="What values were rounded to. Detected by default.")
    ] = None,
    failure_value: Annotated[
        str | None,
        typer.Option(
            metavar="V",
            help="The value that marks a failure, such as -1. It counts as larger than any measurement. "
            "With none, zero and negative values are real.",
        ),
    ] = None,
    max_events_per_user: Annotated[
        str | None,
        typer.Option(metavar="N", help="The most events that one user counts for, or off. auto by default."),
    ] = None,
    resamples: Annotated[int, typer.Option(metavar="N", help="Draws, for the methods that resample.")] = 1000,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes those draws repeatable.")] = None,
    decimal: DecimalOption = None,
    date_order: DateOrderOption = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare each variant in a file with the control. The file has a row for each event.

    Users, not events, count as independent. A method that assumes independent events is shown beside
    the default one. Unreadable rows are left out and listed, and the exit code is then 3.
    """
    from quantab_platform.ingest.files.comparison import LeftOutWarning, compare_table
    from quantab_platform.reporting.terminal.files import left_out, render_comparison

    short = {"user_id": user, "variant": variant, "value": value}
    pairs = [*(f"{field}={name}" for field, name in short.items() if name is not None), *(column or ())]
    with progress("Comparing"), warnings.catch_warnings(action="ignore", category=LeftOutWarning):
        compared = compare_table(
            file,
            statistic or (),
            within=within or (),
            control=control,
            metric=metric,
            experiment=experiment,
            method=method,
            alpha=alpha,
            horizon=horizon,
            cap=cap,
            step=step,
            failure_value=failure_value,
            max_events_per_user=max_events_per_user,
            resamples=resamples,
            seed=seed,
            columns=parse_pairs("column", pairs),
            row_per_user=row_per_user,
            decimal=decimal,
            date_order=date_order,
            encoding=encoding,
            sheet=sheet,
        )
    if as_json:
        print_json(compared)
    else:
        say(render_comparison(compared, with_rejects=False))
    if compared.rejected:
        warn("\n".join(left_out(compared)))
        finish(ExitCode.FOUND_PROBLEM)
