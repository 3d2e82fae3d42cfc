"""One `quantab serve` with 100 running experiments: how old its looks get, and how long a request waits."""

import shutil
import time

import duckdb
import numpy as np

from quantab_platform import Platform
from tests.benchmarks import stored
from tests.benchmarks.bench_monitor import Arrivals
from tests.benchmarks.harness import Row, status_mb
from tests.support.collector import Serve
from tests.support.load import Load

SHAPES, SIZES = ("plain",), ("usual",)
KEYS = [f"fleet-{number}" for number in range(100)]
# Each experiment has one user in this many, and reads all of the metric's events.
ONE_IN = 50
MINUTES = 4


def build(folder, size, shape):
    """A copy of the usual store, with the experiments and their exposures. It is made once."""
    home, _ = stored.build(folder, size, shape)
    if (home / "fleet.db").exists():
        return home
    draft = shutil.copyfile(home / "quantab.db", home / "fleet.draft")
    duckdb.sql(
        f"SELECT user_id, timestamp, variant, 'fleet-' || (hash(user_id) % {ONE_IN} + shift) AS experiment "
        f"FROM read_parquet('{home}/exposures-*.parquet'), range(0, {len(KEYS)}, {ONE_IN}) AS shifts(shift)"
    ).write_parquet(str(folder / "fleet.parquet"))
    with Platform(f"sqlite:///{draft}") as platform:
        platform.experiments.stop(stored.KEY, reason="The fleet replaces it.")
        for statistic in ("p50", "p90", "mean"):
            platform.guardrails.add(measure=f"page_load:{statistic}", tolerance="5%", all=True)
        for key in KEYS:
            platform.experiments.create(key, {"control": 50, "treatment": 50}, ["page_load:p90"])
        platform.ingest.exposures([folder / "fleet.parquet"])
    draft.rename(home / "fleet.db")
    return home


def run(size, shape, folder):
    home = build(folder, size, shape)
    arrivals = Arrivals(home, size, keys=())
    with stored.copied(home / "fleet.db") as store, Platform(url := f"sqlite:///{store}") as platform:
        key = platform.keys.create("probe").secret
        arrivals.send(platform.store)
        with Serve(url) as server, Load(server.url, key, connections=4, pause=0.02, metric="probe") as load:
            started = time.time()
            for _ in range(MINUTES):
                time.sleep(60)
                arrivals.send(platform.store)
            ended = time.time()
            peak_mb = sum(status_mb("VmHWM", pid) for pid in (server.process.pid, *server.monitors))
        oldest = max(_longest_gap(platform, key, started, ended) for key in KEYS)
    waits = list(load.acknowledged.values())
    refused = load.statuses.total() - len(waits)
    return [
        Row("100 experiments: oldest look", "the limit", oldest, 120, 1, peak_mb, note="from a cold start"),
        Row(
            "100 experiments: collector's p99",
            "the limit",
            np.quantile(waits, 0.99),
            0.05,
            1,
            note=f"{len(waits):,} acknowledged, {refused} refused",
        ),
    ]


def _longest_gap(platform, key, started, ended):
    runs = [run for run in platform.jobs.history(key, limit=100) if run.job.kind == "guardrails"]
    assert all(run.status != "failed" for run in runs)
    return np.diff([started, *sorted(run.finished_at.timestamp() for run in runs), ended]).max()
