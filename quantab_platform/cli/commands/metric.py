"""`quantab metric`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_fields, print_json, print_table, say
from quantab_platform.cli.definitions import CorrectOption, changes, given, print_history, print_notes
from quantab_platform.domain.text import parse_pairs
from quantab_platform.domain.times import brief_time

if TYPE_CHECKING:
    from quantab_platform.catalog.metrics import MetricSummary

app = typer.Typer(
    help="Register metrics and their units. Events may arrive before their metric is registered."
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The metric's name, as events give it.")]
Unit = Annotated[
    str | None, typer.Option("--unit", metavar="UNIT", help="What its values are in, such as ms.")
]
Better = Annotated[
    Literal["lower", "higher"] | None, typer.Option(help="The good direction. Lower, unless given.")
]
Cap = Annotated[float | None, typer.Option(metavar="VALUE", help="Count larger values as this one.")]
Step = Annotated[
    float | None, typer.Option(metavar="VALUE", help="The grid that values lie on. Detected, unless given.")
]
Base = Annotated[str | None, typer.Option("--from", metavar="METRIC", help="The metric to derive it from.")]
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="DIMENSION=VALUE", help="With --from: keep only these events. Repeatable."),
]


@app.command()
def add(
    name: Name,
    unit: Unit = None,
    better: Better = None,
    cap: Cap = None,
    step: Step = None,
    base: Base = None,
    where: Where = None,
    as_json: JsonOption = False,
) -> None:
    """Register a metric, or derive one from another."""
    filters = where and parse_pairs("filter", where)
    options = given(unit=unit, better=better, cap=cap, step=step, base=base, where=filters)
    with open_platform() as platform:
        platform.metrics.add(name, **options)
        _print(platform.metrics.show(name), as_json, f"Registered the metric {name}.")


@app.command("set")
def change(
    name: Name,
    unit: Unit = None,
    better: Better = None,
    cap: Cap = None,
    step: Step = None,
    base: Base = None,
    where: Where = None,
    clear: Annotated[
        list[str] | None, typer.Option(metavar="cap|step", help="Unset this. Repeatable.")
    ] = None,
    correct: CorrectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change a metric. Stored values are never converted.

    Its cap, step, filter and unit are fixed while a running experiment measures it.
    """
    filters = where and parse_pairs("filter", where)
    options = given(unit=unit, better=better, cap=cap, step=step, base=base, where=filters)
    options = changes(options, clear, {"cap": None, "step": None})
    with open_platform() as platform:
        platform.metrics.set(name, correct=correct, **options)
        _print(platform.metrics.show(name), as_json, f"Saved the metric {name}.")


@app.command("list")
def list_all(as_json: JsonOption = False) -> None:
    """List the metrics that are registered or have events."""
    from quantab_platform.catalog.descriptions import filter_text

    with open_platform() as platform:
        summaries = platform.metrics.list()
    if as_json:
        print_json({"metrics": [summary.to_dict() for summary in summaries]})
        return
    rows = []
    for summary in summaries:
        metric = summary.metric
        origin = metric.base and f"{metric.base} where {filter_text(metric)}"
        rows.append((metric.name, metric.unit, metric.better, metric.cap, summary.events, origin))
    print_table(
        ("metric", "unit", "better", "cap", "events", "derived from"),
        rows,
        empty="No metrics yet. Register one with `quantab metric add page_load --unit ms`.",
    )


@app.command()
def show(name: Name, as_json: JsonOption = False) -> None:
    """Show a metric and its events."""
    with open_platform() as platform:
        _print(platform.metrics.show(name), as_json, f"Metric {name}")


@app.command()
def history(name: Name, as_json: JsonOption = False) -> None:
    """Show every version of a metric."""
    with open_platform() as platform:
        revisions = platform.metrics.history(name)
    if as_json:
        print_json({"versions": [revision.to_dict() for revision in revisions]})
    else:
        print_history(revisions)


def _print(summary: "MetricSummary", as_json: bool, headline: str) -> None:
    from quantab_platform.catalog.descriptions import describe

    if as_json:
        print_json(summary)
    else:
        say(headline)
        newest = summary.newest and brief_time(summary.newest)
        print_fields({**describe(summary.metric), "events": summary.events, "newest event": newest})
    print_notes(summary.notes)
