"""`quantab demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quantab_platform.cli.common import JsonOption, print_json, progress, say
from quantab_platform.domain.text import shell_word
from quantab_platform.reporting.terminal.layout import INDENT, columns, paragraphs, wrap

if TYPE_CHECKING:
    from quantab_platform.demo import Demo

app = typer.Typer()


@app.command()
def demo(
    folder: Annotated[Path, typer.Option(help="Where its store, data files and report go.")] = Path(
        "quantab-demo"
    ),
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Another seed gives other users.")] = 1,
    as_json: JsonOption = False,
) -> None:
    """Run two experiments on generated page loads, from ingest to report.

    The demo has a store of its own, which it replaces on each run. It ignores --db.
    """
    with progress("Running the demo") as update:
        from quantab_platform.demo import run_demo

        found = run_demo(folder, seed, update)
    if as_json:
        print_json(found)
    else:
        say(paragraphs(*_verdict(found), *_contrast(found), *_rollout(found), *_next_steps(found)))


def _verdict(found: "Demo") -> list[list[str]]:
    from quantab_platform.demo import FINISHED, PAGES, SLOW_PAGE, SLOWDOWN
    from quantab_platform.words import sentences

    analysis, first = found.analysis, found.analysis.results[0]
    setting = (
        f"{first.control.users + first.treatment.users:,} generated users loaded "
        f"{first.control.events + first.treatment.events:,} pages over two weeks, and some of them ordered. "
        f"In treatment, {SLOW_PAGE}, one of {len(PAGES)} pages, was made {SLOWDOWN:.0%} slower. "
        "The analysis, not told of that, says:"
    )
    findings = [
        sentences.describe(
            result, sentences.metric_of(analysis, result), withheld=not analysis.trustworthy, named=True
        )
        for result in analysis.results
    ]
    findings += [sentences.describe_harmed(analysis, segment) for segment in analysis.harmed[:1]]
    method = f"Method: {sentences.describe_method(first.method, first.alpha, shared=True)}."
    advice = [f"{analysis.recommendation.headline}."] if analysis.recommendation else []
    return [
        [f"1. Should {FINISHED} ship?", wrap(setting, INDENT)],
        [wrap(line, 2 * INDENT) for line in (*advice, *findings, method)],
    ]


def _contrast(found: "Demo") -> list[list[str]]:
    from quantab_platform.words.numbers import percent

    checks = found.aa.checks
    setting = (
        f"Control's users were split in two at random {checks[0].splits:,} times. Any difference between the "
        f"halves is false, so a sound method reports one in about {checks[0].alpha:.0%} of splits:"
    )
    rows = [
        ("", *(check.statistic for check in checks)),
        ("naive, which treats page loads as independent", *(percent(check.naive_rate) for check in checks)),
        (f"{checks[0].method.name}, which counts users", *(percent(c.false_positive_rate) for c in checks)),
    ]
    return [
        ["2. Can that be trusted?", wrap(setting, INDENT)],
        columns(rows, right=(1, 2), indent=2 * INDENT),
    ]


def _rollout(found: "Demo") -> list[list[str]]:
    from quantab_platform.demo import LOOK_EVERY, ROLLOUT, ROLLOUT_SCENARIO, TOLERANCE
    from quantab_platform.domain.times import format_duration
    from quantab_platform.words.numbers import Scale
    from quantab_platform.words.sentences import describe_method

    setting = (
        f"{ROLLOUT} was made {ROLLOUT_SCENARIO.effect:.0%} slower. "
        f"Its guardrail tolerates {TOLERANCE} at p90, and is checked as users arrive:"
    )
    rows = [("after", "users", "change in p90", "guardrail")]
    for number, look in enumerate(found.looks, 1):
        users = f"{look.result.control.users + look.result.treatment.users:,}"
        change = Scale.relative().fitted(look.harm).interval(look.harm)
        state = f"{look.state}, by these latest users" if look.since else look.state
        rows.append((format_duration(number * LOOK_EVERY), users, change, state))
    last = found.looks[-1].result
    outcome = "The breach raised an alert and stopped it." if found.stopped else "It is not yet decided."
    return [
        ["3. Would a bad release be caught?", wrap(setting, INDENT)],
        [
            *columns(rows, right=(0, 1), indent=2 * INDENT),
            wrap(f"Method: {describe_method(last.method, last.alpha, shared=True)}.", 2 * INDENT),
        ],
        [wrap(outcome, INDENT)],
    ]


def _next_steps(found: "Demo") -> list[list[str]]:
    commands = ("status", f"analyze {found.analysis.experiment} --by page", "alerts list")
    prefix = f"{INDENT}quantab --db {shell_word(found.database_url)}"
    return [
        ["Look around:", *(f"{prefix} {command}" for command in commands)],
        [f"Open the report: {found.report}"],
    ]
