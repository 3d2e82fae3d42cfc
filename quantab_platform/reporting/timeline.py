"""What the store remembers of an experiment: what happened to it, earlier looks, and A/A checks."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from quantab_platform.analysis.aa import is_outgrown
from quantab_platform.analysis.model import Analysis, Standing, State
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import from_us, iso, parse_time
from quantab_platform.reporting import events
from quantab_platform.stats.aa.result import AACheck
from quantab_platform.stats.results import Interval, Result
from quantab_platform.store import aa_checks, analyses, definitions
from quantab_platform.store.monitor import alerts, guardrail_states, looks
from quantab_platform.store.monitor.guardrail_states import GuardrailState
from quantab_platform.words.sentences import comparison, measure_name

ANALYSES_SHOWN = 400


class Point(NamedTuple):
    """An interval at one look. A guardrail's has its state, and the start of a recent view."""

    at: datetime
    interval: Interval | None
    state: State | None = None
    since: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """The `events` of a whole experiment, and the past of one phase. Each list is oldest first."""

    events: list[events.Event]
    analyses: list[tuple[datetime, Result]]
    looks: list[tuple[datetime, Standing]]
    changes: list[GuardrailState]
    checks: list[tuple[datetime, AACheck]]

    def differences(self, result: Result, analysis: Analysis) -> list[Point]:
        """The always-valid intervals of this comparison by the same method, up to the one in `analysis`."""
        found = [*self.analyses, *([] if analysis.request.is_narrowed else [(analysis.created, result)])]
        points = [
            Point(at, each.difference)
            for at, each in found
            if comparison(each) == comparison(result)
            and (each.method.name, each.method.horizon) == (result.method.name, "anytime")
        ]
        return _until_closed(points, analysis)

    def harms(self, standing: Standing, look: Analysis) -> list[Point]:
        """This guardrail's harms that are on the same scale as today's, up to those of `look`."""
        points = [
            Point(at, each.harm, each.state, each.since)
            for at, each in (*self.looks, (look.created, standing))
            if each.subject == standing.subject and (each.relative == standing.relative or not each.harm)
        ]
        return _until_closed(points, look)

    def to_dict(self) -> dict[str, Any]:
        return {
            "timeline": [event.to_dict() for event in self.events],
            "looks": [_look(at, standing) for at, standing in self.looks],
            "guardrail_changes": [change.to_dict() for change in self.changes],
            "aa": [{"checked": iso(at), **check.to_dict()} for at, check in self.checks],
        }


def _until_closed(points: list[Point], analysis: Analysis) -> list[Point]:
    """Leave out looks that only repeat the final one, or the months since would crowd out the experiment."""
    while (
        analysis.end
        and len(points) > 1
        and points[-2].at >= analysis.end
        and points[-1][1:] == points[-2][1:]
    ):
        points.pop()
    return points


def read_timeline(
    connection: sa.Connection, experiment: Experiment, analysis: Analysis, look: Analysis
) -> Timeline:
    key, window = experiment.key, experiment.window(analysis.phase)
    latest = analysis.phase == experiment.phase_count
    # A look does not name its phase, and an earlier phase's guardrails no longer guard anything.
    since = window.start if analysis.phase > 1 else None
    stored = analyses.over_time(connection, key, ANALYSES_SHOWN)
    seen = [each for each in looks.history(connection, key) if latest and (since is None or each.at >= since)]
    measures = set(map(str, experiment.all_measures))
    changes = guardrail_states.history(connection, key)
    history = definitions.experiment_history(connection, key, analysis.commit)
    start = experiment.start or (analysis.start if analysis.phase == 1 else history[0][0].changed_at)
    happened = [
        *events.of_plan(experiment, start if analysis.phase == 1 else None, analysis.created),
        *events.of_guardrails(changes),
        *events.of_versions(history, start),
        *events.of_alerts(alerts.find(connection, experiment=key)),
    ]
    checks = [
        (from_us(verdict.checked_us), AACheck.from_dict(verdict.body))
        for verdict in aa_checks.latest(connection, key)
        if verdict.measure in measures
    ]
    return Timeline(
        events=sorted(happened, key=lambda event: event.at),
        analyses=[
            (parse_time(body["created"]), Result.from_dict(entry))
            for body in stored
            if body["window"]["phase"] == analysis.phase
            for entry in body["results"]
        ],
        looks=[(each.at, Standing.from_dict(entry)) for each in seen for entry in each.results],
        changes=[change for change in changes if change.phase == analysis.phase],
        checks=[(at, check) for at, check in checks if not is_outgrown(check, look)],
    )


def _look(at: datetime, standing: Standing) -> dict[str, Any]:
    return {
        "at": iso(at),
        "measure": measure_name(standing.result),
        "variant": standing.result.treatment.variant,
        "tolerance": str(standing.guardrail.tolerance),
        "state": standing.state,
        "view": standing.view,
        "since": standing.since and iso(standing.since),
        "harm": standing.harm and standing.harm.to_dict(),
        "method": standing.result.method.name,
    }
