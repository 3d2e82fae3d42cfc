"""The policy: a guardrail's state from its views, the data's health and its previous state. It is pure."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from quantab_platform.analysis.model import Health, Standing
from quantab_platform.analysis.problems import effect, in_words
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import brief_time, to_us


class Breach(NamedTuple):
    """An earlier breach of the same guardrail, with its alert until that is acknowledged."""

    at: datetime
    open_alert: int | None


def decide(
    views: Sequence[Standing], metric: Metric, health: Health, earlier: Breach | None = None
) -> Standing:
    """Combine a guardrail's views, the whole window first. Any can breach, and `safe` needs them all.

    Bad health blocks `safe`, and never hides a breach.
    """
    whole, *others = views
    if breaches := [each for each in views if each.state == "breached" and not _is_half_loaded(each, health)]:
        return whole if whole is breaches[0] else max(breaches, key=_clarity)
    doubts = [each for each in others if each.state != "safe" and (whole.state == "safe" or each.since)]
    standing = max(doubts, key=_clarity, default=whole)
    if why := earlier and _held(standing, metric, earlier):
        return replace(standing, state="breached", why=f"{standing.why} {why}" if standing.since else why)
    if health.importing:
        return replace(
            standing, state="watching", why="An import is under way, and half of a file is not judged."
        )
    blocking, own = {code for code in health.codes if effect(code).blocks_safe}, health.metrics[metric.name]
    if own.compares_unlike_users:
        blocking.add("rare-share")
    failed = in_words(blocking)
    if standing.state == "safe" and failed:
        why = f"Within tolerance, but the data failed a check ({failed})."
        return replace(standing, state="watching", why=why)
    if standing.state == "safe" and "stale" in health.codes:
        return replace(standing, state="watching", why="A feed has gone quiet, so harm could go unseen.")
    return standing if standing is whole else replace(standing, state="watching")


def _is_half_loaded(standing: Standing, health: Health) -> bool:
    """Whether a file that is being loaded right now has rows among this view's events."""
    until = health.unfinished_until
    return health.importing and not (standing.since and until and standing.since > until)


def _clarity(standing: Standing) -> tuple[float, int]:
    """Rank views by how sure their harm is, and equals by how long it has lasted."""
    return standing.harm.low if standing.harm else math.inf, -to_us(standing.since) if standing.since else 0


def _held(standing: Standing, metric: Metric, earlier: Breach) -> str | None:
    """A breach lasts until it is acknowledged, and then until the estimate itself is within tolerance.

    A bound that hovers at the tolerance would otherwise page again after every acknowledgement.
    """
    if earlier.open_alert is not None:
        until = f"it is acknowledged with `quantab alerts ack {earlier.open_alert}`"
    elif standing.harm and standing.harm.estimate > standing.allowed_harm(metric):
        until = "the estimate is back within the tolerance"
    else:
        return None
    return f"It was breached at {brief_time(earlier.at)}, and stays so until {until}."
