"""Two experiments on generated page loads and orders, sent through the real product on a simulated clock."""

import csv
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from quantab_platform.analysis.aa import AAReport
from quantab_platform.analysis.model import Analysis, Standing
from quantab_platform.domain.codec import Document, encode
from quantab_platform.domain.times import to_us
from quantab_platform.errors import ConflictError
from quantab_platform.platform import Platform
from quantab_platform.stats.scenario import Scenario
from quantab_platform.store.database import utc_now

METRIC = "page_load"
MEASURES = (f"{METRIC}:p50", f"{METRIC}:p90")
VARIANTS = {"control": 50, "treatment": 50}
TOLERANCE = "5%"

# A finished test that slows one of its pages, whose users also visited in the week before it.
FINISHED = "lazy-images"
FINISHED_SCENARIO = Scenario(history_events=Scenario.events_per_user)
PAGES = ("/", "/search", "/product", "/cart")
SLOW_PAGE, SLOWDOWN = "/product", 0.2
# The chance of an order, for a user whose pages take the median time. Slower users order less.
CONVERSION, ORDER_RATE = "conversion", 0.12
# A rollout with a bad regression. The scenario is the traffic between two looks of the monitor.
ROLLOUT = "heavy-carousel"
ROLLOUT_SCENARIO = Scenario(users=250, effect=0.2)
LOOK_EVERY = timedelta(minutes=15)
MOST_LOOKS = 12

_WEEK = timedelta(weeks=1)
_DEVICES = np.array(["mobile", "desktop", "mobile", "tablet", "mobile"])
_STORE = "demo.db"
_MARKER = "README.txt"
_MARKER_TEXT = "Made by `quantab demo`, which replaces its store and files here each time that it runs.\n"

Ints = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Demo(Document):
    """What the demo found. `looks` has the rollout's guardrail as it stood at each look."""

    json_names = dict.fromkeys(("looks", "stopped"))

    database_url: str
    report: Path
    analysis: Analysis
    aa: AAReport
    looks: tuple[Standing, ...]
    stopped: bool

    def to_dict(self) -> dict[str, Any]:
        rollout = {"experiment": ROLLOUT, "stopped": self.stopped, "looks": encode(self.looks)}
        return {**super().to_dict(), "rollout": rollout}


@dataclass
class _Clock:
    now: datetime


def run_demo(folder: Path, seed: int = 1, progress: Callable[[int, int], None] = lambda *_: None) -> Demo:
    """Build a store, data files and a report in `folder`, in place of those of an earlier demo."""
    _prepare(folder)
    rng = np.random.default_rng(seed)
    clock = _Clock(utc_now().replace(microsecond=0) - MOST_LOOKS * LOOK_EVERY - 2 * _WEEK)
    url = sa.URL.create("sqlite", database=str(folder / _STORE))
    with Platform(url, clock=lambda: clock.now) as platform:
        platform.metrics.add(METRIC, unit="ms", cap=60_000)
        platform.metrics.add(CONVERSION, base="order", per_user="any")
        _load_finished(platform, folder, rng, clock)
        progress(1, 4)
        aa = platform.aa(FINISHED, MEASURES, seed=seed)
        analysis = platform.analyze(FINISHED)
        platform.check(FINISHED)
        progress(2, 4)
        looks = _watch_rollout(platform, folder, rng, clock)
        progress(3, 4)
        report = folder / "report.html"
        platform.report(FINISHED, by="page").write(report)
        stopped = platform.experiments.get(ROLLOUT).stopped_at is not None
    return Demo(database_url=str(url), report=report, analysis=analysis, aa=aa, looks=looks, stopped=stopped)


def _prepare(folder: Path) -> None:
    """Clear out the last demo's store. A folder that holds anything but a demo is never touched."""
    marker = folder / _MARKER
    ours = marker.is_file() and marker.read_bytes() == _MARKER_TEXT.encode()
    if not ours and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConflictError(f"{folder} is in use, and not by the demo. Choose a new folder with --folder.")
    folder.mkdir(parents=True, exist_ok=True)
    marker.write_bytes(_MARKER_TEXT.encode())
    for suffix in ("", "-wal", "-shm"):
        (folder / f"{_STORE}{suffix}").unlink(missing_ok=True)


def _load_finished(platform: Platform, folder: Path, rng: np.random.Generator, clock: _Clock) -> None:
    """Load the finished test: users enter in the first of two weeks, and load pages until the end."""
    start, end = clock.now, clock.now + 2 * _WEEK
    platform.experiments.create(
        FINISHED,
        VARIANTS,
        MEASURES,
        watch=[f"{CONVERSION}:mean"],
        description="Load images below the fold lazily",
        start=start,
        end=end,
    )
    platform.guardrails.add(FINISHED, f"{METRIC}:p90", TOLERANCE)
    clock.now = end

    arms = FINISHED_SCENARIO.draw(rng)
    everyone = np.arange(2 * FINISHED_SCENARIO.users)
    entries = rng.integers(to_us(start), to_us(start + _WEEK), len(everyone))
    exposures = {
        "experiment": np.full(len(everyone), FINISHED),
        "variant": _variants(everyone, FINISHED_SCENARIO),
    }
    platform.ingest.exposures(_write(folder / "exposures.csv", "u", everyone, entries, exposures))

    users, values = _pooled(*(arm.history for arm in arms))
    times = rng.integers(to_us(start - _WEEK), to_us(start), len(users))
    history = _write(
        folder / "history.csv", "u", users, times, _page_loads(users, values, rng.choice(PAGES, len(users)))
    )
    users, values = _pooled(*arms)
    times, pages = rng.integers(entries[users], to_us(end)), rng.choice(PAGES, len(users))
    values = values * np.where((users >= FINISHED_SCENARIO.users) & (pages == SLOW_PAGE), 1 + SLOWDOWN, 1)
    events = _write(folder / "events.csv", "u", users, times, _page_loads(users, values, pages))

    typical = np.exp(np.bincount(users, np.log(values)) / np.bincount(users))
    buyers = np.flatnonzero(
        rng.random(len(everyone)) < ORDER_RATE * np.sqrt(FINISHED_SCENARIO.median / typical)
    )
    orders = {
        "metric": np.full(len(buyers), "order"),
        "value": rng.integers(10, 200, len(buyers)),
        "device": _devices(buyers),
    }
    times = rng.integers(entries[buyers], to_us(end))
    platform.ingest.events([history, events, _write(folder / "orders.csv", "u", buyers, times, orders)])


def _watch_rollout(
    platform: Platform, folder: Path, rng: np.random.Generator, clock: _Clock
) -> tuple[Standing, ...]:
    """Send new users' page loads and look at the guardrail, over and over, until it stops the experiment."""
    platform.experiments.create(
        ROLLOUT, VARIANTS, MEASURES, description="Add a carousel to every page", start=clock.now
    )
    platform.guardrails.add(ROLLOUT, f"{METRIC}:p90", TOLERANCE, on_breach="stop")
    looks: list[Standing] = []
    while len(looks) < MOST_LOOKS and platform.experiments.get(ROLLOUT).stopped_at is None:
        users, values = _pooled(*ROLLOUT_SCENARIO.draw(rng))
        times = rng.integers(to_us(clock.now), to_us(clock.now + LOOK_EVERY), len(users))
        columns = {
            **_page_loads(users, values, rng.choice(PAGES, len(users))),
            "variant": _variants(users, ROLLOUT_SCENARIO),
        }
        traffic = _write(folder / "rollout.csv", f"r{len(looks)}-", users, times, columns)
        clock.now += LOOK_EVERY
        platform.ingest.events(traffic, experiment=ROLLOUT)
        traffic.unlink()
        looks += platform.check(ROLLOUT).analysis.standings
    return tuple(looks)


def _pooled(*arms: Any) -> tuple[Ints, NDArray[np.float64]]:
    return np.concatenate([arm.users for arm in arms]), np.concatenate([arm.values for arm in arms])


def _variants(users: Ints, scenario: Scenario) -> NDArray[np.str_]:
    return np.array(list(VARIANTS))[users // scenario.users]


def _devices(users: Ints) -> NDArray[np.str_]:
    return _DEVICES[users % len(_DEVICES)]


def _page_loads(users: Ints, values: NDArray[np.float64], pages: NDArray[np.str_]) -> dict[str, NDArray[Any]]:
    return {
        "metric": np.full(len(users), METRIC),
        "value": np.rint(values).astype(np.int64),
        "device": _devices(users),
        "page": pages,
    }


def _write(path: Path, prefix: str, users: Ints, times_us: Ints, others: Mapping[str, NDArray[Any]]) -> Path:
    """Write rows in order of time, as a product's export has them."""
    columns = {
        "user_id": np.char.add(prefix, users.astype(str)),
        "timestamp": np.datetime_as_string(times_us.astype("datetime64[us]"), unit="ms", timezone="UTC"),
        **others,
    }
    order = np.argsort(times_us)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*(column[order].tolist() for column in columns.values()), strict=True))
    return path
