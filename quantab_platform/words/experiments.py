"""Where an experiment stands, in words."""

from datetime import datetime

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import brief_time
from quantab_platform.domain.units import format_share


def describe_state(experiment: Experiment, now: datetime) -> str:
    """The state, with the time at which it came about or will end: `Stopped at 2026-03-02 10:00:00 UTC`."""
    state, start, end = experiment.state(now), experiment.start, experiment.end
    if stopped := experiment.rolled_back_at:
        return f"Stopped at {brief_time(stopped)}"
    if state == "shipped":
        return f"Shipped {experiment.shipped}"
    if state == "scheduled" and start:
        return f"Starts at {brief_time(start)}"
    if state == "ended" and end:
        return f"Ended at {brief_time(end)}"
    steps = f" of the steps {', '.join(map(format_share, experiment.steps))}" if experiment.steps else ""
    coverage = f" at {format_share(experiment.coverage)}{steps}" if steps or experiment.coverage < 1 else ""
    return f"Running{coverage}" + (f", until {brief_time(end)}" if end else "")
