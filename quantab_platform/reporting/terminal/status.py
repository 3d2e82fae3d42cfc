"""The store at a glance, as plain text."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from quantab_platform.domain.times import brief_time
from quantab_platform.reporting.terminal.layout import INDENT, Text, paragraphs, table, wrap
from quantab_platform.words import overview
from quantab_platform.words.overview import ago

if TYPE_CHECKING:
    from quantab_platform.monitoring.concerns import Concern
    from quantab_platform.monitoring.jobs.service import JobStatus
    from quantab_platform.monitoring.status import ExperimentStatus, Status
    from quantab_platform.store.monitor.alerts import Alert


def render_status(status: "Status") -> Text:
    feeds = [
        (feed.name, feed.kind, feed.rows, ago(feed.newest, status.at), feed.quiet) for feed in status.feeds
    ]
    rejects = [
        (each.source, ago(each.newest, status.at), reason.rows, reason.example)
        for each in status.rejects
        for reason in each.reasons
    ]
    return paragraphs(
        [overview.headline(status)],
        *map(_concern, status.concerns),
        *(_describe(each) for group in overview.groups(status).values() for each in group),
        []
        if status.experiments
        else ["There are no experiments. Register one with `quantab experiment create`."],
        table(("feed", "kind", "rows", "newest", "quiet"), feeds, empty="No row has been stored."),
        table(("rejected from", "newest", "rows", "reason"), rejects) if rejects else [],
        job_table(job for job in status.jobs if job.state != "finished"),
    )


def _concern(concern: "Concern") -> list[str]:
    remarks = filter(None, (*concern.details, overview.alert_note(concern)))
    return [
        wrap(f"{'URGENT: ' if concern.urgent else ''}{concern}"),
        *(wrap(each, INDENT) for each in remarks),
    ]


def job_table(scheduled: "Iterable[JobStatus]") -> list[str]:
    rows = [
        (
            each.job.experiment,
            each.job.kind,
            each.schedule,
            each.state,
            each.next_run and brief_time(each.next_run),
        )
        for each in scheduled
    ]
    return table(
        ("experiment", "job", "schedule", "state", "next run"), rows, empty="No job is waiting to run."
    )


def alert_table(alerts: "Iterable[Alert]") -> list[str]:
    rows = [
        (each.id, brief_time(each.opened_at), each.kind, each.state, _delivery(each), each.title)
        for each in alerts
    ]
    return table(("id", "opened", "kind", "state", "delivery", "alert"), rows, empty="No alerts.")


def _delivery(alert: "Alert") -> str:
    states = {delivery.state for delivery in alert.deliveries}
    return next(
        (state for state in ("pending", "delivered", "cancelled") if state in states), "no destination"
    )


def _describe(experiment: "ExperimentStatus") -> list[str]:
    facts = [
        experiment.state,
        "UNTRUSTWORTHY" if experiment.trustworthy is False else None,
        experiment.owner and f"owner {experiment.owner}",
        f"looked at {brief_time(experiment.looked_at)}" if experiment.looked_at else "not looked at yet",
    ]
    lines = [wrap(f"{experiment.key}: {', '.join(filter(None, facts))}")]
    advice = experiment.recommendation
    lines += [wrap(experiment.description, INDENT)] if experiment.description else []
    lines.append(wrap(f"{advice.headline}. {advice.sentence}", INDENT))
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
        *([experiment.rollout.summary] if experiment.rollout else []),
        *([f"Everyone gets {experiment.shipped}."] if experiment.shipped else []),
        *([f"Stopped because: {experiment.stop_reason}"] if experiment.stop_reason else []),
        *(f"Problem: {problem}" for problem in experiment.problems),
    ]
    return lines + [wrap(remark, INDENT) for remark in remarks]
