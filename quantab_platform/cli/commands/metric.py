"""`quantab metric`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_fields, print_json, print_table, say
from quantab_platform.cli.definitions import CorrectOption, changes, option, print_history, print_notes, takes
from quantab_platform.domain.times import brief_time

if TYPE_CHECKING:
    from quantab_platform.catalog.metrics import MetricSummary

app = typer.Typer(
    help="Register metrics and their units. Events may arrive before their metric is registered."
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The metric's name, as events give it.")]
_OPTIONS = (
    option("--unit UNIT", str, "What its values are in, such as ms."),
    option(
        "--better",
        Literal["lower", "higher"],
        "The good direction. Unless given: lower, or higher for most per-user metrics.",
    ),
    option("--cap VALUE", float, "Count larger values as this one."),
    option("--step VALUE", float, "The grid that values lie on. Detected, unless given."),
    option(
        "--failure-value VALUE",
        str,
        "The value that marks a failure, such as -1. It counts as worse than any measurement. "
        "With none, zero and negative values are real.",
    ),
    option(
        "--max-events-per-user N",
        str,
        "The most events that one user counts for, or off. auto, unless given.",
    ),
    option("--from METRIC", str, "The metric to derive it from.", "base"),
    option("--where DIMENSION=VALUE", dict, "With --from: keep only these events. Repeatable."),
    option(
        "--per-user",
        Literal["any", "count", "sum"],
        "With --from: one value for every exposed user, 0 for those with no event.",
    ),
    option("--window DURATION", str, "With --from: count only events this long after a user's entry."),
    option("--within DIMENSION", list[str], "With --from: compare at the same mix of this. Repeatable."),
)
_CLEARED = dict.fromkeys(("cap", "step", "failure-value", "max-events-per-user", "window"))


@app.command()
@takes(_OPTIONS)
def add(name: Name, *, as_json: JsonOption = False, **options: Any) -> None:
    """Register a metric, or derive one from another."""
    with open_platform() as platform:
        platform.metrics.add(name, **options)
        _print(platform.metrics.show(name), as_json, f"Registered the metric {name}.")


@app.command("set")
@takes(_OPTIONS)
def change(
    name: Name,
    *,
    clear: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", help=f"Unset {', '.join(_CLEARED)}. Repeatable.")
    ] = None,
    correct: CorrectOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Change a metric. Stored values are never converted.

    What decides its values is fixed while a running experiment measures it. A first unit or failure
    value may still be declared.
    """
    options = changes(options, clear, _CLEARED)
    with open_platform() as platform:
        platform.metrics.set(name, correct=correct, **options)
        _print(platform.metrics.show(name), as_json, f"Saved the metric {name}.")


@app.command("list")
def list_all(as_json: JsonOption = False) -> None:
    """List the metrics that are registered or have events."""
    from quantab_platform.catalog.descriptions import derivation_text

    with open_platform() as platform:
        summaries = platform.metrics.list()
    if as_json:
        print_json({"metrics": summaries})
        return
    rows = []
    for summary in summaries:
        metric = summary.metric
        origin = derivation_text(metric)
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
        print_history(platform.metrics.history(name), as_json)


def _print(summary: "MetricSummary", as_json: bool, headline: str) -> None:
    from quantab_platform.catalog.descriptions import describe

    if as_json:
        print_json(summary)
    else:
        say(headline)
        newest = summary.newest and brief_time(summary.newest)
        print_fields({**describe(summary.metric), "events": summary.events, "newest event": newest})
    print_notes(summary.notes)
