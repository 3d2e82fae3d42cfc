"""What a process remembers between analyses must never change an answer."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from quantab_platform import Platform
from quantab_platform.analysis.context import open_context
from quantab_platform.analysis.model import Request
from quantab_platform.domain.times import to_us
from quantab_platform.evidence.stored.joining import Join
from quantab_platform.stats.reduce import passes
from quantab_platform.store import bulk
from quantab_platform.store.blocks import blocks
from quantab_platform.store.cache import Cache
from tests.support.data import START, add_events, add_exposures

USERS, HOUR_US = 300, 3_600_000_000
VARIANTS = np.array(["control", "treatment"])


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "SPILL_ROWS", 500)
    monkeypatch.setattr(passes, "_THREADED_EVENTS", 400)


def send(store, rng, count, **dimensions):
    """Ids repeat, so that some of these revise earlier events."""
    users, ids = rng.integers(USERS, size=count), map(str, rng.integers(50, size=count))
    times = to_us(START) + rng.integers(-48 * HOUR_US, 72 * HOUR_US, size=count)
    # In 1024ths, values add up exactly in any order.
    values = np.rint(rng.lognormal(7, 1, count) * 1024) / 1024
    add_events(store, "load", users, values, times, event_ids=ids, **dimensions)


def begin(platform, rng):
    platform.experiments.create("test", VARIANTS.tolist(), ["load:p50", "load:mean"])
    add_exposures(platform.store, "test", np.arange(250), VARIANTS[np.arange(250) % 2])
    send(platform.store, rng, 2000, page=rng.choice(["/", "/cart"], 2000))


def findings(platform, **request):
    found = platform.analyze("test", **request).to_dict()
    return {name: found[name] for name in ("results", "segments", "health")}


def evidence(platform):
    """Each metric's counts, and each arm's events and history under their users' codes, in any order."""

    def rows(part, dimensions):
        labels = [np.take(column.names, column.codes).tolist() for column in dimensions]
        return sorted(zip(part.users.tolist(), part.values.tolist(), *labels, strict=True))

    found = []
    with open_context(platform.store, "test", Request()) as context:
        for metric, _ in context.by_metric(context.experiment.measures):
            events = context.evidence.events(metric)
            found.append(replace(events.counts(), presence={}))
            found += [(arm.last_us.tolist(), arm.users.tolist()) for arm in events.presence.values()]
            for arm, _ in map(events.sample, context.experiment.variant_names):
                if arm.counts is not None:
                    assert arm.counts.tolist() == np.bincount(arm.users, minlength=arm.size).tolist()
                found.append((arm.size, rows(arm, arm.dimensions.values()), rows(arm.history, ())))
    return found


@pytest.mark.parametrize("seed", range(2))
def test_an_open_platform_agrees_with_a_new_one_after_any_change(platform, database_url, clock, seed):
    rng, store = np.random.default_rng(seed), platform.store
    begin(platform, rng)
    changes = [
        lambda: add_events(store, "load", [1, 2, 3], 5.0, START + timedelta(hours=1)),
        lambda: add_events(store, "load", [4, 5], 9e4, START + timedelta(hours=2), device="tablet"),
        lambda: add_events(store, "load", np.arange(USERS), 7.0, page=[f"/{n}" for n in range(USERS)]),
        lambda: send(store, rng, 30, page="/new"),
        lambda: send(store, rng, 600),
        lambda: add_exposures(store, "test", rng.integers(USERS, size=9), "control"),
        lambda: platform.users.erase(f"u{rng.integers(USERS)}"),
        lambda: platform.metrics.set("load", cap=int(rng.integers(2000, 9000)), correct="It was wrong."),
        lambda: platform.experiments.set("test", end=START + timedelta(hours=int(rng.integers(30, 60)))),
        lambda: platform.db.check(rebuild=True),
    ]
    platform.metrics.add("load", unit="ms")
    for change in rng.permutation(len(changes)):
        findings(platform), findings(platform)
        changes[change]()
        with Platform(database_url, clock=clock) as new:
            assert findings(platform, by="page") == findings(new, by="page")


@pytest.mark.parametrize("seed", range(3))
def test_the_kept_events_follow_any_new_exposures(tmp_path, clock, seed):
    rng, url, names = np.random.default_rng(seed), f"sqlite:///{tmp_path}/store.db", np.array(["a", "b", "c"])
    clock.advance(timedelta(hours=40))

    def expose(users, variants=None):
        times = to_us(START) + rng.integers(-5 * HOUR_US, 40 * HOUR_US, size=len(users))
        add_exposures(
            platform.store, "test", users, names[users % 3] if variants is None else variants, times
        )

    with Platform(url, clock=clock) as platform:
        platform.metrics.add("cart", base="load", where={"page": "/cart"}, within=["device"])
        platform.metrics.add("spent", base="load", per_user="sum", window="12h")
        measures, lookback = ["load:p50", "cart:mean", "spent:mean"], timedelta(hours=seed)
        platform.experiments.create("test", names.tolist(), measures, start=START, lookback=lookback)
        pages, devices = rng.choice(["/", "/cart"], 3000), rng.choice(["phone", "tablet", None], 3000)
        send(platform.store, rng, 3000, page=pages, device=devices)
        add_exposures(platform.store, "test", [0], "a")
        expose(rng.integers(USERS, size=250))
        platform.experiments.stop("test", at=START + timedelta(hours=39))
        platform.experiments.resume("test")
        evidence(platform), evidence(platform)
        for step in range(8):
            # Some are new to the store, some have events already, and some now enter earlier than they did.
            expose(rng.integers(USERS + 20, size=30))
            if step % 2:
                expose(rng.integers(1, USERS, size=3), ["a", "b", "undeclared"])
            add_events(platform.store, "load", rng.integers(USERS, size=5), 5.0, clock.now)
            # From the fifth step on, no event is dated ahead.
            clock.advance(timedelta(hours=7))
            with Platform(url, clock=clock) as new:
                assert evidence(platform) == evidence(new)


@pytest.mark.parametrize("hours", [1, 2, 3])
def test_a_revision_cancels_its_event_wherever_that_lies_in_its_block(platform, store, hours):
    platform.experiments.create("test", VARIANTS.tolist(), ["load:mean"])
    add_exposures(store, "test", [0, 1], VARIANTS)
    times = to_us(START) + np.repeat([1, 2, 3], 200) * HOUR_US
    add_events(store, "load", [0] * 600, 1.0, times, event_ids=map(str, range(600)))
    findings(platform), findings(platform)
    add_events(store, "load", [0], 601.0, START + timedelta(hours=hours), event_ids=[str(200 * hours - 1)])
    control = findings(platform)["results"][0]["control"]
    assert (control["events"], control["estimate"]) == (600, 2)


def test_a_new_user_or_a_revision_of_a_new_event_does_not_join_the_others_again(platform, store, monkeypatch):
    begin(platform, np.random.default_rng(5))
    findings(platform), findings(platform)
    joined, choose = [], Join._choose
    monkeypatch.setattr(
        Join, "_choose", lambda join, part, to: joined.extend(part.users) or choose(join, part, to)
    )
    add_exposures(store, "test", [260], "control")
    for value in (5.0, 6.0):
        add_events(store, "load", [260], value, START + timedelta(hours=73), event_ids=["revised"])
    assert findings(platform)["health"]["exposed_users"]["control"] == 126
    assert len(set(joined)) == 1


def test_only_new_blocks_are_fetched_once_the_others_are_remembered(platform, store, monkeypatch):
    begin(platform, np.random.default_rng(3))
    before = [findings(platform) for _ in range(2)][-1]
    add_events(store, "load", [0], 5.0, START + timedelta(hours=1))
    fetched, fetch = [], bulk.fetch_blobs
    monkeypatch.setattr(bulk, "fetch_blobs", lambda *given: fetched.extend(given[2]) or fetch(*given))
    after = findings(platform)
    assert len(fetched) == 1
    assert after["results"][0]["control"]["events"] == before["results"][0]["control"]["events"] + 1


def test_a_snapshot_keeps_its_events_while_a_later_one_is_analysed(platform, store):
    begin(platform, np.random.default_rng(4))
    findings(platform), findings(platform)
    add_events(store, "load", [0], 111.0, START + timedelta(hours=1), event_ids=["revised"])
    with open_context(store, "test", Request()) as context, ThreadPoolExecutor(1) as other:
        ((metric, _),) = context.by_metric(context.experiment.measures)
        sample, _ = context.evidence.events(metric).sample("control")
        values = sample.values.copy()
        for _ in range(blocks.FAN_IN):
            other.submit(add_events, store, "load", [2], 222.0, START + timedelta(hours=1)).result()
            other.submit(findings, platform).result()
        other.submit(add_exposures, store, "test", [260], "control").result()
        other.submit(findings, platform).result()
        assert sample.values.tolist() == values.tolist()


def test_a_store_put_back_from_a_backup_is_read_afresh(tmp_path, clock):
    def load(value):
        rows = "".join(f"u{n % 40},load,{value},2026-03-02T01:{n // 40:02}:00Z\n" for n in range(600))
        (tmp_path / "events.csv").write_text(f"user_id,metric,value,timestamp\n{rows}")
        platform.ingest.events([tmp_path / "events.csv"])
        return [platform.analyze("test").results[0].control.estimate for _ in range(3)]

    with Platform(f"sqlite:///{tmp_path}/store.db", clock=clock) as platform:
        platform.experiments.create("test", VARIANTS.tolist(), ["load:mean"])
        add_exposures(platform.store, "test", np.arange(40), VARIANTS[np.arange(40) % 2])
        platform.db.backup(tmp_path / "backup.db")
        assert load(1) == [1] * 3
        platform.store.engine.dispose()
        shutil.copyfile(tmp_path / "backup.db", tmp_path / "store.db")
        clock.advance(timedelta(minutes=1))
        assert load(2) == [2] * 3


def test_the_cache_stays_in_its_bound_and_keeps_part_of_a_scan_that_is_too_large():
    cache = Cache(most_bytes=100_000)

    def scan(keys):
        missed = [key for key in keys if cache.get(key) is None and not cache.offer(key, key, 9_000)]
        assert cache.bytes <= 100_000
        return len(keys) - len(missed)

    assert (scan(range(30)), cache.bytes) == (0, 0)
    assert [scan(range(30)) for _ in range(3)] == [0, 10, 10]
    assert [scan(range(40, 45)) for _ in range(3)] == [0, 0, 5]


def test_a_kept_value_that_grows_stays_in_a_full_cache():
    cache = Cache(most_bytes=100_000)
    for key in [*range(10), *range(10)]:
        cache.offer(key, key, 9_000)
    cache.offer(0, "grown", 12_000)
    assert (cache.get(0), cache.bytes) == ("grown", 93_000)
