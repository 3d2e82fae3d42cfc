"""What each kind of job does. The work is done outside any write, and stored only under a live claim."""

from collections import Counter
from dataclasses import replace
from functools import partial

from quantab_platform.analysis.aa import AAReport, is_outgrown, measure_aa, record_aa
from quantab_platform.analysis.model import Analysis
from quantab_platform.analysis.run import compute, save
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.text import counted
from quantab_platform.lifecycle.retention import apply_retention
from quantab_platform.lifecycle.thinning import thin
from quantab_platform.monitoring import breaches, rollout
from quantab_platform.monitoring.alerts import kinds, outbox
from quantab_platform.monitoring.jobs import inputs
from quantab_platform.monitoring.jobs.claims import JobOutcome
from quantab_platform.monitoring.jobs.pacing import Freshness, Pacer
from quantab_platform.monitoring.jobs.schedule import Job
from quantab_platform.stats.aa.result import AACheck
from quantab_platform.store import aa_checks, analyses, definitions
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.monitor import jobs

_IMPORTING = JobOutcome(inputs=None, status="skipped", write=lambda _: "Waiting for an import to finish.")


def perform(store: Store, job: Job, pacer: Pacer) -> JobOutcome:
    if job.experiment is None:
        return _retention(store)
    # The digest is taken first, so data that arrives during the work counts as new the next time.
    with store.read() as connection:
        experiment = definitions.experiment(connection, job.id.experiment)
        seen = inputs.of(connection, experiment, job.id.kind, store.now())
        # A rollout moves only on a new look, since time alone can make the stored one stale.
        moving = job.urgent and rollout.is_ready(connection, experiment, store.now())
    if job.state and job.state.inputs == seen and experiment.source is None and not moving:
        return JobOutcome(inputs=seen, status="skipped", write=partial(_unchanged, job, experiment))
    if not job.urgent and not experiment.all_measures:
        return JobOutcome(inputs=seen, status="skipped", write=lambda _: "The experiment has no metric.")
    if job.id.kind == "aa":
        return JobOutcome(inputs=seen, write=partial(_save_aa, experiment, measure_aa(store, experiment.key)))
    found = pacer.look(experiment.key, in_full=moving) if job.urgent else compute(store, experiment.key)
    if not isinstance(found, Analysis):
        return JobOutcome(inputs=seen, write=partial(_save_glance, experiment, found))
    if found.is_provisional:
        return _IMPORTING
    write = partial(_save_look, found) if job.urgent else partial(_save_analysis, experiment, found)
    # The digest of an experiment that is over would not show this import's end.
    settled = not (found.health.importing or (job.over_since and "import-unfinished" in found.health.codes))
    return JobOutcome(inputs=seen if settled else None, write=write)


def _save_look(look: Analysis, commit: Commit) -> str:
    _renew_aa(commit, look)
    _renew_analysis(commit, look)
    states = Counter(standing.state for standing in breaches.record(commit, look).standings)
    found = ", ".join(f"{count} {state}" for state, count in states.items()) or "Checked the data's health."
    moved = rollout.advance(commit, look)
    return f"{found.rstrip('.')}. {moved}" if moved else found


def _save_glance(experiment: Experiment, fresh: Freshness, commit: Commit) -> str:
    breaches.reconsider(commit, experiment.key, fresh)
    return "The newest events change nothing."


def _unchanged(job: Job, experiment: Experiment, commit: Commit) -> str:
    """Time alone can make a feed quiet, and an acknowledgement can end a breach."""
    if job.urgent:
        breaches.reconsider(commit, experiment.key)
    elif job.id.kind == "analysis" and (previous := _latest_analysis(commit, experiment.key)):
        _watch_data(commit, experiment, previous)
    return "No new data."


def _latest_analysis(commit: Commit, key: str) -> Analysis | None:
    bodies = analyses.listing(commit.connection, key, "analysis", limit=1)
    return Analysis.from_dict(bodies[0]) if bodies else None


def _watch_data(commit: Commit, experiment: Experiment, analysis: Analysis) -> None:
    """Alerts about the data come from one job, or two views of it would open and close them in turn."""
    if not experiment.schedule("guardrails").enabled:
        breaches.alert_on_data(commit, experiment, analysis)


def _save_analysis(experiment: Experiment, analysis: Analysis, commit: Commit) -> str:
    _renew_aa(commit, analysis)
    _watch_data(commit, experiment, analysis)
    previous = _latest_analysis(commit, experiment.key)
    if previous and _findings(previous) == _findings(analysis):
        return f"Analysis {previous.id} still stands."
    running = experiment.state(analysis.created) == "running"
    stored = save(commit, analysis, routine=running)
    thin(commit, experiment)
    return f"Stored {'' if running else 'final '}analysis {stored.id}."


def _findings(analysis: Analysis) -> str:
    """Rows outside the window, or of users outside the experiment, are no reason to store another."""
    health = replace(
        analysis.health,
        metrics={},
        exposures_after_stop=0,
        newest_exposure_after_stop=None,
        first_exposure=None,
    )
    return inputs.digest(
        analysis.definition,
        {name: metric.to_dict() for name, metric in analysis.metrics.items()},
        analysis.is_over,
        [result.to_dict() for result in analysis.results],
        health.to_dict(),
    )


def _renew_aa(commit: Commit, analysis: Analysis) -> None:
    """Make the A/A job due at once if it ran before its data came. It would otherwise wait a day."""
    verdicts = aa_checks.latest(commit.connection, analysis.experiment)
    if any(
        is_outgrown(AACheck.from_dict(each.body), analysis)
        for each in verdicts
        if each.measure in analysis.health.aa
    ):
        _renew(commit, jobs.JobId(analysis.experiment, "aa"))


def _renew_analysis(commit: Commit, look: Analysis) -> None:
    """Make the analysis job due at once if the advice would otherwise rest on a lack that has passed."""
    if look.is_over or (previous := _latest_analysis(commit, look.experiment)) is None:
        return
    then, now = (sum(each.health.exposed_users.values()) for each in (previous, look))
    lacked_data = now > 2 * then and any(each.difference is None for each in previous.results)
    if lacked_data or previous.health.codes - look.health.codes:
        _renew(commit, jobs.JobId(look.experiment, "analysis"))


def _renew(commit: Commit, job: jobs.JobId) -> None:
    """One that is failing keeps its waits."""
    if (state := jobs.state(commit.connection, job)) and state.holder is None and not state.failures:
        jobs.make_due(commit.connection, commit.at, *job)


def _save_aa(experiment: Experiment, report: AAReport, commit: Commit) -> str:
    record_aa(commit, report)
    outbox.reconcile(
        commit, experiment, kinds.failed_aa(commit.connection, experiment), kinds.is_about_splits
    )
    return ", ".join(f"{check.metric}:{check.statistic} {check.status}" for check in report.checks)


def _retention(store: Store) -> JobOutcome:
    """It deletes in commits of its own, which is safe without a fence: deleting twice is deleting once."""
    expired = apply_retention(store)
    detail = f"Deleted {counted(expired.events, 'event')} and {counted(expired.exposures, 'exposure')}."
    return JobOutcome(inputs=inputs.digest(expired.retention), write=lambda _: detail)
