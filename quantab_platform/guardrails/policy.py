"""The policy: a guardrail's state from its bounds, the data's health and its previous state. It is pure."""

from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from quantab_platform.analysis.model import Health, Standing
from quantab_platform.analysis.problems import effect
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import brief_time
from quantab_platform.stats import health as tests

# Below this fraction of control's share of measured users, a variant has broken the page or its measuring.
_SILENT_SHARE = 0.5


class Breach(NamedTuple):
    """An earlier breach of the same guardrail, with its alert until that is acknowledged."""

    at: datetime
    open_alert: int | None


def decide(standing: Standing, metric: Metric, health: Health, earlier: Breach | None = None) -> Standing:
    """Settle a standing that has its bounds' state. Bad health blocks `safe`, and never hides a breach."""
    if standing.state == "breached":
        return standing
    if why := _silence(standing, health) or (earlier and _held(standing, metric, earlier)):
        return replace(standing, state="breached", why=why)
    failed = ", ".join(sorted(code for code in health.codes if effect(code).blocks_safe))
    if standing.state == "safe" and failed:
        why = f"Within tolerance, but the data failed a check ({failed})."
        return replace(standing, state="watching", why=why)
    return standing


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


def _silence(standing: Standing, health: Health) -> str | None:
    # Files are loaded in the order of their user ids, so half of one may lack a whole variant.
    if "import-unfinished" in health.codes:
        return None
    arms = (standing.result.control, standing.result.treatment)
    metric = health.metrics[standing.guardrail.measure.metric]
    exposed = [metric.exposed_users[arm.variant] for arm in arms]
    measured = [metric.measured_users[arm.variant] for arm in arms]
    if not all(exposed) or measured[1] / exposed[1] >= _SILENT_SHARE * measured[0] / exposed[0]:
        return None
    p_value = tests.event_coverage(exposed, measured)
    if p_value is None or p_value >= tests.ALPHA:
        return None
    return (
        f"Only {measured[1]:,} of the {exposed[1]:,} users in {arms[1].variant} sent any "
        f"{standing.result.metric}, "
        f"against {measured[0]:,} of {exposed[0]:,} in {arms[0].variant} (sequential test on users)."
    )
