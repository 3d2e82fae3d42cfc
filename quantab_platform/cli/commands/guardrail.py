"""`quantab guardrail`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from quantab_platform.cli.common import JsonOption, open_platform, print_json, print_table, say
from quantab_platform.cli.definitions import changes, option, print_history, print_notes, takes

if TYPE_CHECKING:
    from quantab_platform.domain.guardrail import Guardrail

app = typer.Typer(
    help="Limit the harm that a variant may do. `quantab experiment history` shows each change."
)

Key = Annotated[str, typer.Argument(metavar="[KEY]", help="The experiment's key. Leave it out with --all.")]
MeasureName = Annotated[
    str | None, typer.Argument(metavar="METRIC:STATISTIC", help="What is guarded, such as page_load:p90.")
]
AllOption = Annotated[
    bool, typer.Option("--all", help="The store's guardrail, for every experiment and later ones too.")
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
    key: Key,
    measure: MeasureName = None,
    *,
    tolerance: Annotated[str, typer.Option(metavar="AMOUNT", help=_TOLERANCE)],
    everywhere: AllOption = False,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Add a guardrail to an experiment, or to all. An experiment's own replaces the store's."""
    owner = _owner(key, measure, everywhere)
    with open_platform() as platform:
        added = platform.guardrails.add(key, measure, tolerance, all=everywhere, **options)
        _print(owner, added, as_json, "Added")
        print_notes(platform.guardrails.notes(owner))


@app.command("set")
@takes(_OPTIONS)
def change(
    key: Key,
    measure: MeasureName = None,
    *,
    everywhere: AllOption = False,
    clear: Annotated[list[str] | None, typer.Option(metavar="notify", help="Unset this.")] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Change a guardrail's tolerance, action or destinations.

    Changing the store's guardrail for one experiment makes it that experiment's own.
    """
    owner, options = _owner(key, measure, everywhere), changes(options, clear, {"notify": ()})
    with open_platform() as platform:
        _print(owner, platform.guardrails.set(key, measure, all=everywhere, **options), as_json, "Saved")


@app.command()
def remove(
    key: Key, measure: MeasureName = None, everywhere: AllOption = False, as_json: JsonOption = False
) -> None:
    """Remove a guardrail, or opt an experiment out of one of the store's. It stays in the history."""
    owner = _owner(key, measure, everywhere)
    with open_platform() as platform:
        removed = platform.guardrails.remove(key, measure, all=everywhere)
        _print(owner, removed, as_json, "Removed")
        if owner and removed.measure in platform.experiments.get(owner).inherited:
            print_notes([f"The store's guardrail on {removed.measure} now applies. Repeat this to opt out."])


@app.command("list")
def list_all(
    key: Annotated[str | None, typer.Argument(metavar="KEY", help="Only this experiment's.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List guardrails: the store's, and those that apply to each experiment. See `quantab status` too."""
    with open_platform() as platform:
        guardrails = [] if key else [(None, each) for each in platform.guardrails.of_store()]
        listed = [*guardrails, *platform.guardrails.list(key)]
    if as_json:
        print_json({"guardrails": [{"experiment": owner, **each.to_dict()} for owner, each in listed]})
        return
    print_table(
        ("experiment", "metric", "tolerance", "on breach", "notify"),
        [(owner or "(all)", g.measure, g.tolerance, g.on_breach, ", ".join(g.notify)) for owner, g in listed],
        empty="No guardrails yet. Add one with `quantab guardrail add KEY page_load:p90 --tolerance 5%`.",
    )


@app.command()
def history(as_json: JsonOption = False) -> None:
    """Show every change to the store's guardrails and other settings, and who made it."""
    with open_platform() as platform:
        print_history(platform.guardrails.history(), as_json)


def _owner(key: str, measure: str | None, everywhere: bool) -> str | None:
    """The experiment that the arguments name, or None for the store."""
    if everywhere != (measure is None):
        raise typer.BadParameter("Give either KEY METRIC:STATISTIC, or --all METRIC:STATISTIC.")
    return None if everywhere else key


def _print(key: str | None, guardrail: "Guardrail", as_json: bool, verb: str) -> None:
    from quantab_platform.catalog.descriptions import guardrail_text

    if as_json:
        print_json({"experiment": key, **guardrail.to_dict()})
    else:
        owner = key or "the store"
        say(f"{verb} the guardrail on {guardrail.measure} of {owner}: {guardrail_text(guardrail)}.")
