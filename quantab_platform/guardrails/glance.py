"""A glance: the recent views alone, on the newest events. It can call for a full look, and sets no state."""

from dataclasses import replace
from typing import NamedTuple

from quantab_platform.analysis.context import Context
from quantab_platform.analysis.model import Analysis, MetricHealth, Standing
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.evidence.protocol import MINUTE_US
from quantab_platform.evidence.stored.evidence import StoredEvidence
from quantab_platform.evidence.stored.newest import Roster
from quantab_platform.guardrails.look import strict_options, views_by_treatment
from quantab_platform.guardrails.views import silences


class Glance(NamedTuple):
    """What the newest events of one metric show.

    Attributes:
        objects: Whether a full look might now give some guardrail another state.
        counted: The share of them that count.
        health: The latest look's, with its times of freshness brought up to date.
    """

    objects: bool
    counted: float
    health: MetricHealth


def glance(context: Context, look: Analysis, roster: Roster, metric: Metric, length_us: int) -> Glance:
    """Judge the windows up to this long, as the full `look` would now."""
    known, now_us = look.health.metrics[metric.name], to_us(context.now)
    # Windows end at the newest data that both arms have, which lags behind the clock if the feed does.
    fresh = [to_us(time) for time in known.fresh_until.values() if time and not metric.per_user]
    start_us = min([*fresh, now_us if fresh else to_us(look.created)]) - length_us - MINUTE_US
    assert isinstance(context.evidence, StoredEvidence)
    events = context.evidence.newest(roster, metric, start_us)
    counts, (strict, _) = replace(events.counts(), exposed=roster.exposed.users), strict_options(context)
    exposed = replace(roster.exposed, newest_us=events.cohort.exposed.newest_us)

    def objects(standing: Standing) -> bool:
        found = by_treatment[standing.result.treatment.variant].recent_standings(standing.guardrail)
        found += silences(standing, context.experiment, metric, counts, exposed, strict, from_us(start_us))
        return any(standing.state == "safe" or each.state == "breached" for each in found)

    by_treatment = {
        views.treatment: replace(views, start_us=start_us)
        for views in views_by_treatment(context, metric, events, exposed, strict)
    }
    own = [each for each in look.standings if each.guardrail.measure.metric == metric.name]
    fresh_until = {
        name: max(filter(None, (known.fresh_until.get(name), from_us(arm.fresh_us))))
        for name, arm in counts.presence.items()
        if arm.fresh_us
    }
    newest = from_us(counts.newest_us) if counts.newest_us else known.newest_event
    return Glance(
        any(objects(standing) for standing in own if standing.state != "breached"),
        sum(counts.events.values()) / events.joined.in_range if events.joined.in_range else 1.0,
        replace(known, newest_event=newest, fresh_until={**known.fresh_until, **fresh_until}),
    )
