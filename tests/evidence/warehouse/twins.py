"""One experiment in two stores: one holds its rows, and the other reads them from a warehouse."""

import math
from datetime import timedelta

import numpy as np
import polars as pl

from quantab_platform import Platform
from quantab_platform.domain.source import EventTable, ExposureTable, Source
from quantab_platform.domain.times import to_us
from quantab_platform.store import definitions
from tests.evidence.warehouse.lakes import write_parquet
from tests.support.data import START, Clock

KEY = "trial"
NOW = START + timedelta(days=7)
HOUR_US = 3_600_000_000
DAY_US = 24 * HOUR_US


def times(offsets_us):
    return pl.Series(np.asarray(offsets_us, np.int64) + to_us(START)).cast(pl.Datetime("us"))


def frames(scenario, seed=1, variants=("control", "treatment"), first_user=0):
    """The scenario's events and exposures. Users enter over three days, and are measured until NOW."""
    rng, arms = np.random.default_rng([seed, 1]), scenario.draw(seed)
    count = int(arms[1].users.max()) + 1
    entries = rng.integers(0, 3 * DAY_US, count)
    ids = pl.Series([f"u{first_user + user}" for user in range(count)])
    exposures = pl.DataFrame(
        {
            "user_id": ids,
            "experiment": [KEY] * count,
            "variant": np.where(np.arange(count) < scenario.users, *variants),
            "timestamp": times(entries),
        }
    )

    def events(part, low_us, high_us):
        return pl.DataFrame(
            {
                "user_id": ids.gather(part.users),
                "metric": ["load"] * len(part),
                "value": part.values,
                "timestamp": times(rng.integers(low_us, high_us)),
                "device": rng.choice(["mobile", "desktop", "tablet"], len(part), p=[0.6, 0.3, 0.1]),
            }
        )

    parts = [events(arm, entries[arm.users], 7 * DAY_US) for arm in arms]
    histories = [arm.history for arm in arms if arm.history]
    parts += [events(past, entries[past.users] - 16 * DAY_US, entries[past.users]) for past in histories]
    return pl.concat(parts), exposures


def register(platform, url, events=None, exposures=None):
    source = Source(
        name="lake",
        url=url,
        events=EventTable(**{"table": "events", "dimensions": {"device": "device"}, **(events or {})}),
        exposures=ExposureTable(**{"table": "exposures", **(exposures or {})}),
    )
    with platform.store.write(create=True) as commit:
        definitions.save(commit, source)


class Twins:
    def __init__(self, lake, folder):
        self.lake, self._folder, self.clock = lake, folder, Clock(NOW)
        self.local, self.remote = (
            Platform(f"sqlite:///{folder}/{name}.db", clock=self.clock) for name in "ab"
        )

    def close(self):
        self.both(Platform.close)

    def both(self, action):
        return action(self.local), action(self.remote)

    def load(self, events, exposures, /, **columns):
        """The local store gets the rows through `ingest`, which is the reference for what they mean."""
        self.lake.create("events", events)
        self.lake.create("exposures", exposures)
        self.local.ingest.events(write_parquet(events, self._folder / "events.parquet"))
        self.local.ingest.exposures(write_parquet(exposures, self._folder / "exposures.parquet"))
        register(self.remote, self.lake.url, **columns)

    def create(self, metrics, variants=("control=1", "treatment=1"), **options):
        self.local.experiments.create(KEY, variants, metrics, **options)
        self.remote.experiments.create(KEY, variants, metrics, source="lake", **options)

    def analyze(self, **options):
        """The warehouse's analysis, once it is known to equal the store's."""
        local, remote = self.both(lambda platform: platform.analyze(KEY, **options))
        assert_same_analysis(remote, local)
        return remote


def assert_same_analysis(remote, local):
    assert_close(comparable(remote), comparable(local))


def comparable(analysis):
    """All but the provenance, and the reasons for dropping that only one side can count."""
    found = {
        name: part for name, part in analysis.to_dict().items() if name not in ("source", "commit", "id")
    }
    for metric in found["health"]["metrics"].values():
        metric["dropped"] = {
            reason: count
            for reason, count in metric["dropped"].items()
            if reason not in ("outside_window", "unreadable", "unusable_time")
        }
    return found


def assert_close(found, expected, path=""):
    if isinstance(expected, dict) and isinstance(found, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_close(found[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple) and isinstance(found, list | tuple):
        assert len(found) == len(expected), f"{path}: {found} != {expected}"
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, f"{path}[{index}]")
    elif isinstance(expected, float) and isinstance(found, float):
        assert math.isclose(found, expected, rel_tol=1e-8, abs_tol=1e-10), f"{path}: {found} != {expected}"
    else:
        assert found == expected, f"{path}: {found} != {expected}"
