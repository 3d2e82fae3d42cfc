"""`quantab guardrail`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from quantab_platform.cli.common import ExperimentKey, JsonOption, open_platform, print_json, print_table, say
from quantab_platform.cli.definitions import changes, option, print_notes, takes

if TYPE_CHECKING:
    from quantab_platform.domain.guardrail import Guardrail

app = typer.Typer(
    help="Limit the harm that a variant may do. `quantab experiment history` shows each change."
)

MeasureName = Annotated[
    str, typer.Argument(metavar="METRIC:STATISTIC", help="What is guarded, such as page_load:p90.")
]
_TOLERANCE = "The harm that is acceptable: 5%, 100ms or 0.5pp."
_OPTIONS = (
    option("--tolerance AMOUNT", str, _TOLERANCE),
    option(
        "--on-breach",
        Literal["alert", "stop"],
        "Whether a breach also stops the experiment. It only alerts, unless given.",
    ),
    option("--notify NAME", list[str], "A destination to tell of a breach. Repeatable."),
)


@app.command()
@takes(_OPTIONS)
def add(
    key: ExperimentKey,
    measure: MeasureName,
    tolerance: Annotated[str, typer.Option(metavar="AMOUNT", help=_TOLERANCE)],
    *,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Add a guardrail to an experiment."""
    with open_platform() as platform:
        _print(key, platform.guardrails.add(key, measure, tolerance, **options), as_json, "Added")
        print_notes(platform.experiments.show(key).notes)


@app.command("set")
@takes(_OPTIONS)
def change(
    key: ExperimentKey,
    measure: MeasureName,
    *,
    clear: Annotated[list[str] | None, typer.Option(metavar="notify", help="Unset this.")] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Change a guardrail's tolerance, action or destinations."""
    options = changes(options, clear, {"notify": ()})
    with open_platform() as platform:
        _print(key, platform.guardrails.set(key, measure, **options), as_json, "Saved")


@app.command()
def remove(key: ExperimentKey, measure: MeasureName, as_json: JsonOption = False) -> None:
    """Remove a guardrail. It stays in the experiment's history."""
    with open_platform() as platform:
        _print(key, platform.guardrails.remove(key, measure), as_json, "Removed")


@app.command("list")
def list_all(
    key: Annotated[str | None, typer.Argument(metavar="KEY", help="Only this experiment's.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List guardrails. For their states, see `quantab status`."""
    with open_platform() as platform:
        guardrails = platform.guardrails.list(key)
    if as_json:
        print_json({"guardrails": [{"experiment": owner, **each.to_dict()} for owner, each in guardrails]})
        return
    print_table(
        ("experiment", "metric", "tolerance", "on breach", "notify"),
        [(owner, g.measure, g.tolerance, g.on_breach, ", ".join(g.notify)) for owner, g in guardrails],
        empty="No guardrails yet. Add one with `quantab guardrail add KEY page_load:p90 --tolerance 5%`.",
    )


def _print(key: str, guardrail: "Guardrail", as_json: bool, verb: str) -> None:
    from quantab_platform.catalog.descriptions import guardrail_text

    if as_json:
        print_json({"experiment": key, **guardrail.to_dict()})
    else:
        say(f"{verb} the guardrail on {guardrail.measure} of {key}: {guardrail_text(guardrail)}.")
