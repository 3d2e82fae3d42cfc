"""A registered experiment with generated data in it."""

from datetime import timedelta

import numpy as np

from quantab_platform.stats.scenario import Scenario
from tests.support.data import START, add_events, add_exposures

MINUTE = timedelta(minutes=1)


def run_experiment(
    platform, key="test", measures=("load:p50", "load:p90"), *, seed=1, options=None, **scenario
):
    """Register, expose and measure both arms, and return their Samples. Devices alternate by user."""
    platform.experiments.create(key, {"control": 50, "treatment": 50}, measures, **(options or {}))
    samples = Scenario(**{"users": 400, **scenario}).draw(seed)
    for variant, sample in zip(("control", "treatment"), samples, strict=True):
        add_exposures(platform.store, key, np.unique(sample.users), variant)
        device = np.where(sample.users % 2, "mobile", "desktop")
        add_events(platform.store, "load", sample.users, sample.values, START + MINUTE, device=device)
        if sample.history is not None:
            add_events(
                platform.store,
                "load",
                sample.history.users,
                sample.history.values,
                START - timedelta(hours=1),
            )
    return samples
