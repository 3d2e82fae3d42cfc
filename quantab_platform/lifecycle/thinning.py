"""Thinning what the monitor stores as a matter of routine, so that a store's results stay small."""

import re
from bisect import bisect_right

from sqlalchemy import Connection

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import to_us
from quantab_platform.store import analyses, definitions
from quantab_platform.store.database import Commit
from quantab_platform.store.monitor import alerts, looks
from quantab_platform.store.upkeep.thinning import spread

# A day's, at the default schedule.
NEWEST_KEPT = 24
SPREAD_KEPT = 48
LOOKS_KEPT_WHEN_OVER = 100

_CITED = re.compile(r"analysis\W{0,3}(\d{1,10})", re.IGNORECASE)


def thin(commit: Commit, experiment: Experiment) -> None:
    """Delete the routine analyses that neither the experiment's history chart nor anything else needs."""
    connection, key, over = commit.connection, experiment.key, experiment.is_finished(commit.at)
    routine = analyses.times(connection, key, routine=True)
    older = routine if over else routine[:-NEWEST_KEPT]
    if surplus := {analysis_id for analysis_id, _ in older} - spread(older, SPREAD_KEPT):
        analyses.delete(commit, surplus - _relied_on(connection, key, routine))
    if over:
        looks.thin(connection, key, LOOKS_KEPT_WHEN_OVER)


def _relied_on(connection: Connection, key: str, routine: list[tuple[int, int]]) -> set[int]:
    """The analyses that were the newest at a change or an alert, and those that a reason or a note cites."""
    moments, texts = [], []
    for change, experiment in definitions.experiment_history(connection, key):
        moments.append(change.changed_at)
        texts += [change.note, experiment.stop_reason]
    for alert in alerts.find(connection, experiment=key):
        moments += filter(None, (alert.opened_at, alert.acknowledged_at))
        texts.append(alert.note)
    in_order = sorted(routine, key=lambda row: row[1])
    before = (bisect_right(in_order, to_us(moment), key=lambda row: row[1]) for moment in moments)
    cited = {int(number) for text in texts for number in _CITED.findall(text or "")}
    return cited | {in_order[count - 1][0] for count in before if count}
