"""`quantab compare`: the variants in one file, with no store."""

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
    alpha: Annotated[float, typer.Option(help="The false-positive rate.")] = 0.05,
    horizon: Annotated[
        Literal["fixed", "anytime"],
        typer.Option(help="anytime stays valid if you compare again as data grows."),
    ] = "fixed",
    cap: Annotated[float | None, typer.Option(metavar="V", help="Count larger values as this one.")] = None,
    step: Annotated[
        float | None, typer.Option(metavar="V", help="What values were rounded to. Detected by default.")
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
    from quantab_platform.ingest.files import comparison
    from quantab_platform.ingest.files.comparison import read_samples
    from quantab_platform.ingest.files.options import ReadOptions
    from quantab_platform.reporting.terminal.files import left_out, render_comparison
    from quantab_platform.stats.options import Options

    planned = comparison.plan(statistic or ["p90"], method or ())
    options = Options(alpha=alpha, horizon=horizon, cap=cap, step=step, resamples=resamples, seed=seed)
    short = {"user_id": user, "variant": variant, "value": value}
    pairs = [*(f"{field}={name}" for field, name in short.items() if name is not None), *(column or ())]
    file_options = ReadOptions(
        columns=parse_pairs("column", pairs),
        row_per_user=row_per_user,
        metrics=() if metric is None else (metric,),
        experiment=experiment,
        decimal=decimal,
        date_order=date_order,
        encoding=encoding,
        sheet=sheet,
    )
    with progress("Comparing"):
        samples = read_samples(file, file_options)
        compared = comparison.compare_samples(samples, control, planned, options)
    if as_json:
        print_json(compared)
    else:
        say(render_comparison(compared, with_rejects=False))
    if compared.rejected:
        warn("\n".join(left_out(compared)))
        finish(ExitCode.FOUND_PROBLEM)
