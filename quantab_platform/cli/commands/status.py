"""`quantab status`: everything at a glance."""

from typing import TYPE_CHECKING

import typer

from quantab_platform.cli.commands.alerts import print_alerts
from quantab_platform.cli.commands.jobs import print_schedule
from quantab_platform.cli.common import JsonOption, open_platform, print_json, print_table, say
from quantab_platform.domain.times import brief_time

if TYPE_CHECKING:
    from quantab_platform.monitoring.status import ExperimentStatus

app = typer.Typer()


@app.command()
def status(as_json: JsonOption = False) -> None:
    """Show experiments, guardrails, feeds, jobs and open alerts, as the monitor last saw them."""
    with open_platform() as platform:
        found = platform.status()
    if as_json:
        print_json(found)
        return
    say("\n".join(found.problems) or "No open alerts, and no job is failing or overdue.")
    if found.alerts:
        say()
        print_alerts(found.alerts)
    for experiment in found.experiments:
        say(f"\n{_describe(experiment)}")
    if not found.experiments:
        say("\nThere are no experiments. Register one with `quantab experiment create`.")
    say()
    feeds = [
        (
            feed.name,
            feed.kind,
            feed.rows,
            feed.newest and brief_time(feed.newest),
            feed.quiet,
        )
        for feed in found.feeds
    ]
    print_table(("feed", "kind", "rows", "newest", "quiet"), feeds, empty="No data has arrived.")
    say()
    print_schedule(job for job in found.jobs if job.state != "finished")


def _describe(experiment: "ExperimentStatus") -> str:
    from quantab_platform.reporting.terminal.layout import INDENT, wrap

    facts = [
        experiment.state,
        "UNTRUSTWORTHY" if experiment.trustworthy is False else None,
        experiment.owner and f"owner {experiment.owner}",
        f"looked at {brief_time(experiment.looked_at)}" if experiment.looked_at else "not looked at yet",
    ]
    lines = [wrap(f"{experiment.key}: {', '.join(filter(None, facts))}")]
    for each in experiment.guardrails:
        lines.append(
            wrap(
                f"{each.measure} in {each.variant}, tolerance {each.tolerance}: {each.state.upper()}", INDENT
            )
        )
        if each.summary:
            lines.append(wrap(each.summary, 2 * INDENT))
    remarks = [
        *([] if experiment.guardrails else ["No guardrails."]),
        *([f"Stopped because: {experiment.stop_reason}"] if experiment.stop_reason else []),
        *(f"Problem: {problem}" for problem in experiment.problems),
    ]
    return "\n".join(lines + [wrap(remark, INDENT) for remark in remarks])
