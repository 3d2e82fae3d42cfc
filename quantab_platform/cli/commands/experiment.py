"""`quantab experiment`."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from quantab_platform.cli.common import (
    ExperimentKey,
    JsonOption,
    open_platform,
    print_fields,
    print_json,
    print_table,
    say,
)
from quantab_platform.cli.definitions import CorrectOption, changes, option, print_history, print_notes, takes
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.times import brief_time, parse_duration, parse_time
from quantab_platform.domain.units import format_share
from quantab_platform.errors import InputError

if TYPE_CHECKING:
    from quantab_platform.catalog.experiments import ExperimentSummary

app = typer.Typer(help="Create, ramp, stop, ship and inspect experiments. Times without a zone are UTC.")


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text)


_Override = Annotated[
    str | None, _option("--reason", "TEXT", "Why, for the history. Needed while a guardrail is breached.")
]
_VARIANT = "A variant and its weight. Repeat it, with control first."
_OPTIONS = (
    option("--variant NAME=WEIGHT", list[str], _VARIANT, "variants"),
    option(
        "--metric METRIC:STATISTIC", list[str], "What to compare, as page_load:p90. Repeatable.", "metrics"
    ),
    option(
        "--watch METRIC:STATISTIC",
        list[str],
        "Also report this, at no cost to the metrics' power. Repeatable.",
    ),
    option("--start TIME", str, "A time, or now. The first exposure, unless given."),
    option("--end TIME", str, "A time, or a wait from now such as +14d."),
    option("--coverage SHARE", str, "Users who enter. The first step or 100%, unless given."),
    option("--steps SHARES", str, "Coverages that the monitor goes through while safe: 1%,10%,50%,100%."),
    option("--hold DURATION", str, "The least time at each step. 1h, unless given."),
    option("--then", Literal["ship"], "Ship the treatment after the last step."),
    option(
        "--opt-out METRIC:STATISTIC",
        list[str],
        "A guardrail of the store's to do without, or all. Repeatable.",
    ),
    option("--id", Literal["user_id", "anonymous_id"], "The id that is randomized. user_id, unless given."),
    option("--lookback DURATION", str, "Also count events this long before a user's exposure."),
    option("--description TEXT", str, "What is being tested."),
    option("--owner TEXT", str, "Who answers for it. Named in alerts."),
    option("--runbook URL", str, "What to do on an alert. Linked in alerts."),
    option("--notify NAME", list[str], "A destination for its alerts. Repeatable."),
    option("--live-aa", bool, "The variants are the same: alert if they differ."),
    option(
        "--schedule JOB=WHEN",
        dict,
        "Run analysis, aa or guardrails at an interval, by cron line, or off.",
        "schedules",
    ),
    option("--quiet-after DURATION", str, "When data counts as stale. 6h, unless given."),
    option("--alpha RATE", float, "The false-positive rate. 0.05, unless given."),
    option("--planned-events N", int, "Where always-valid intervals are tightest. 10000, unless given."),
    option("--variance-reduction", bool, "Use users' earlier events. On, unless given."),
    option(
        "--expect-fewer-events", bool, "A variant needs fewer pages by design: missing events are no harm."
    ),
    option("--source NAME", str, "A warehouse from config that holds its data."),
)
_CLEARED: dict[str, Any] = {
    **dict.fromkeys(("start", "end", "description", "owner", "runbook", "source", "hold", "then")),
    **dict.fromkeys(("notify", "opt-out", "steps", "watch"), ()),
}


@app.command()
@takes(_OPTIONS)
def create(
    key: ExperimentKey,
    variants: Annotated[list[str], _option("--variant", "NAME=WEIGHT", _VARIANT)],
    *,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Register an experiment."""
    with open_platform() as platform:
        platform.experiments.create(key, variants, **_resolved(options, platform.store.now()))
        _print(platform.experiments.show(key), as_json, f"Created the experiment {key}.", in_full=True)


@app.command("set")
@takes(_OPTIONS)
def change(
    key: ExperimentKey,
    *,
    clear: Annotated[list[str] | None, _option("--clear", "OPTION", f"Unset {', '.join(_CLEARED)}.")] = None,
    correct: CorrectOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Change an experiment's options.

    --variant, --metric, --watch and --notify each replace the whole list. A change that would invalidate the
    experiment's data is refused.
    """
    from quantab_platform.catalog.descriptions import differences

    with open_platform() as platform:
        options = changes(_resolved(options, platform.store.now()), clear, _CLEARED)
        if "steps" in (clear or ()):
            options = {"hold": None, "then": None, **options}
        before = platform.experiments.get(key)
        changed = differences(before, platform.experiments.set(key, correct=correct, **options))
        headline = "\n  ".join([f"Changed {key}.", *map(str, changed)]) if changed else "Nothing changed."
        _print(platform.experiments.show(key), as_json, headline)


@app.command()
def ramp(
    key: ExperimentKey,
    share: Annotated[
        str | None, typer.Argument(metavar="SHARE", help="The new coverage, such as 20%.")
    ] = None,
    coverage: Annotated[str | None, _option("--coverage", "SHARE", "The same, as an option.")] = None,
    reason: _Override = None,
    as_json: JsonOption = False,
) -> None:
    """Let more users enter. Nobody changes variant."""
    wanted = share or coverage
    if wanted is None or (share and coverage):
        raise typer.BadParameter(f"Give one coverage, as in `quantab experiment ramp {shell_word(key)} 20%`.")
    with open_platform() as platform:
        covered = format_share(platform.experiments.ramp(key, wanted, reason).coverage)
        _print(platform.experiments.show(key), as_json, f"{key} now covers {covered} of users.")


@app.command()
def phase(
    key: ExperimentKey,
    variants: Annotated[list[str] | None, _option("--variant", "NAME=WEIGHT", _VARIANT)] = None,
    start: Annotated[
        str | None, _option("--start", "TIME", "When the split changed. Now, unless given.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Open a new window, after a flag system changed the split.

    Phases are never pooled: analyses and guardrails start afresh. Without --variant the weights stay.
    """
    with open_platform() as platform:
        begins = _moment(start, platform.store.now())
        window = platform.experiments.phase(key, variants or (), begins).window()
        split = ", ".join(map(str, window.variants))
        _print(platform.experiments.show(key), as_json, f"{key} is now in phase {window.phase}: {split}.")


@app.command()
def stop(
    key: ExperimentKey,
    reason: Annotated[str | None, _option("--reason", "TEXT", "Why. It is kept in the history.")] = None,
    at: Annotated[str | None, _option("--at", "TIME", "When it was rolled back. Now, unless given.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Stop an experiment, or undo its ship. Clients serve control, and later events do not count."""
    with open_platform() as platform:
        now = platform.store.now()
        stopped_at = platform.experiments.stop(key, reason, _moment(at, now)).rolled_back_at or now
        _print(platform.experiments.show(key), as_json, f"{key} is stopped as of {brief_time(stopped_at)}.")


@app.command()
def ship(
    key: ExperimentKey,
    variant: Annotated[str, typer.Argument(metavar="VARIANT", help="The variant that everyone gets.")],
    reason: _Override = None,
    as_json: JsonOption = False,
) -> None:
    """Serve one variant to everyone. Later events do not count, and `stop` undoes it."""
    with open_platform() as platform:
        platform.experiments.ship(key, variant, reason)
        _print(platform.experiments.show(key), as_json, f"{key} now serves {variant} to everyone.")


@app.command()
def resume(key: ExperimentKey, as_json: JsonOption = False) -> None:
    """Resume a stopped experiment. Users return to the variants that they had."""
    with open_platform() as platform:
        platform.experiments.resume(key)
        summary = platform.experiments.show(key)
    _print(summary, as_json, f"{key} is {summary.state}.")


@app.command("list")
def list_all(as_json: JsonOption = False) -> None:
    """List the experiments."""
    with open_platform() as platform:
        summaries = platform.experiments.list()
    if as_json:
        print_json({"experiments": summaries})
        return
    print_table(
        ("experiment", "state", "coverage", "exposures", "variants", "metrics"),
        map(_row, summaries),
        empty="No experiments yet. Register one with `quantab experiment create`.",
    )


@app.command()
def show(key: ExperimentKey, as_json: JsonOption = False) -> None:
    """Show an experiment's definition and state, and what its rollout waits for."""
    with open_platform() as platform:
        summary = platform.experiments.show(key)
        rollout = platform.rollout(key) if summary.experiment.steps else None
    if as_json:
        print_json({**summary.to_dict(), "rollout": rollout})
        print_notes(summary.notes)
    else:
        _print(summary, as_json, f"Experiment {key}", in_full=True)
        if rollout:
            say(f"\n{rollout.summary}")


@app.command()
def history(key: ExperimentKey, as_json: JsonOption = False) -> None:
    """Show every change to an experiment and its guardrails, and who made it."""
    with open_platform() as platform:
        print_history(platform.experiments.history(key), as_json)


def _resolved(options: dict[str, Any], now: datetime) -> dict[str, Any]:
    """The typed options as the catalog takes them."""
    for name in options.keys() & {"start", "end"}:
        options[name] = _moment(options[name], now)
    return options


def _moment(text: str | None, now: datetime) -> datetime | None:
    if text is None:
        return None
    if text.startswith("+"):
        return now + parse_duration(text[1:])
    try:
        return now if text.lower() == "now" else parse_time(text)
    except InputError as error:
        raise InputError(f"{error} You can also write now, or a wait from now such as +14d.") from None


def _row(summary: "ExperimentSummary") -> tuple[object, ...]:
    experiment = summary.experiment
    lists = [", ".join(map(str, each)) for each in (experiment.window().variants, experiment.measures)]
    return experiment.key, summary.state, format_share(experiment.coverage), summary.exposures, *lists


def _print(summary: "ExperimentSummary", as_json: bool, headline: str, *, in_full: bool = False) -> None:
    from quantab_platform.catalog.descriptions import describe

    if as_json:
        print_json(summary)
    else:
        say(headline)
        if in_full:
            print_fields(
                {"state": summary.state, "exposures": summary.exposures, **describe(summary.experiment)}
            )
    print_notes(summary.notes)
