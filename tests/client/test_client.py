import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest

from quantab_platform import Client, Platform, QuantabError
from quantab_platform.domain.ids import NOBODY
from quantab_platform.server import create_app
from tests.support.collector import running, stored
from tests.support.postgres import free_port
from tests.support.waiting import wait_until

USERS = [f"u{number}" for number in range(200)]


def exposures(site):
    return [(row["user_id"], row["variant"]) for row in stored(site.platform, "exposures")]


def test_from_assign_and_track_to_an_analysis(site):
    site.platform.experiments.create("lazy", {"control": 1, "treatment": 1}, ["page_load:p90"])
    values = np.random.default_rng(1).lognormal(7, 0.5, (len(USERS), 4))

    def visit(user, loads):
        for load in loads:
            variant = client.assign("lazy", user)
            client.track("page_load", user, load, page="/cart")
        return variant

    with site.client() as client, ThreadPoolExecutor(4) as pool:
        variants = np.array(list(pool.map(visit, USERS, values)))
    assert len(exposures(site)) == len(USERS)
    assert (client.delivery.queued, client.delivery.delivered, client.delivery.dropped) == (0, 1000, {})
    (result,) = site.platform.analyze("lazy").to_dict()["results"]
    for arm in ("control", "treatment"):
        assert result[arm]["estimate"] == pytest.approx(np.quantile(values[variants == arm], 0.9))


def test_it_follows_a_ramp_a_phase_and_a_stop(site):
    experiments = site.platform.experiments
    experiments.create("lazy", {"old": 1, "new": 1}, coverage=0.1)

    def in_phase():
        begun = experiments.get("lazy").window().start.timestamp() * 1e6
        return {row["user_id"] for row in stored(site.platform, "exposures") if row["time_us"] >= begun}

    with site.client(refresh_interval=0.05) as client:

        def treated():
            return {user for user in USERS if client.assign("lazy", user) == "new"}

        few = treated()
        assert client.flush(60)
        assert 0 < len(few) < len(exposures(site)) < 40
        experiments.ramp("lazy", 1.0)
        wait_until(lambda: len(treated()) > 70)
        assert few < treated()
        experiments.phase("lazy", {"old": 1, "new": 9})
        wait_until(lambda: len(treated()) > 160 and client.flush() and in_phase() == set(USERS))
        experiments.stop("lazy")
        wait_until(lambda: not treated())
        assert client.flush(60)
        before = exposures(site)
        assert {client.assign("lazy", f"late-{number}") for number in range(50)} == {"old"}
        assert (client.assign("unknown", "u1"), client.assign("unknown", "u1", default="a")) == (
            "control",
            "a",
        )
    assert exposures(site) == before


def test_an_experiment_on_anonymous_ids_ignores_the_login(site, caplog):
    site.platform.experiments.create("lazy", ["old", "new"], id="anonymous_id")
    with site.client() as client:
        assert {client.assign("lazy", user) for user in USERS} == {"old"}
        assert caplog.text.count("randomizes anonymous_id") == 1
        before = [client.assign("lazy", anonymous_id=visitor) for visitor in USERS]
        assert [client.assign("lazy", "ann", anonymous_id=visitor) for visitor in USERS] == before
        assert set(before) == {"old", "new"}


def test_nothing_raises_and_every_loss_is_reported(site):
    heard = []

    def on_drop(reason, count):
        heard.extend([reason] * count)
        raise RuntimeError("a fault in the host")

    with site.client(on_drop=on_drop) as client:
        for value in (None, "fast", float("nan"), [1]):
            client.track("lcp", "ann", value)
        client.track("lcp", "ann", 1, timestamp="noon")
        client.track("lcp", "ann", 1, page="x" * 10_000)
        client.expose("lazy", "ann", ["a"])
        client.track("lcp", None, 1)
        client.track("lcp", UUID(int=7), Decimal("1.5"))
        client.track("lcp", np.int64(7), np.float32(2))
    client.track("lcp", "ann", 3)
    assert heard == ["invalid"] * 7 + ["rejected", "closed"]
    assert client.delivery.dropped == {"invalid": 7, "rejected": 1, "closed": 1}
    assert [(row["user_id"], row["value"]) for row in stored(site.platform)] == [
        (str(UUID(int=7)), 1.5),
        ("7", 2),
    ]


def test_with_the_collector_down_the_queue_is_bounded_and_delivered_later(sqlite_url):
    port = free_port()
    with Platform(sqlite_url) as platform:
        key = platform.keys.create("site").secret
        with Client(f"http://127.0.0.1:{port}/", key, max_queue=10) as client:
            assert client.assign("lazy", "ann") == "control"
            for number in range(15):
                client.track("lcp", "ann", number)
            assert not client.flush(0.2)
            assert (client.delivery.queued, client.delivery.dropped) == (10, {"queue-full": 5})
            with running(create_app(platform), port):
                assert client.flush(30)
            client.track("lcp", "ann", 99)
            client.close(0.1)
        assert client.delivery.dropped == {"queue-full": 5, "undelivered": 1}
        assert [row["value"] for row in stored(platform)] == list(range(10))


def test_a_retry_after_a_lost_answer_is_not_doubled(sqlite_url):
    lost = threading.Event()

    async def gateway(scope, receive, send):
        """Turns the first acknowledgement into a 502, as a proxy that timed out would."""

        async def answer(message):
            if scope["method"] == "POST" and "status" in message and not lost.is_set():
                lost.set()
                message = {**message, "status": 502}
            await send(message)

        await app(scope, receive, answer)

    with Platform(sqlite_url) as platform:
        key, app = platform.keys.create("site").secret, create_app(platform)
        with running(gateway) as url, Client(url, key) as client:
            for _ in range(3):
                client.track("lcp", "ann", 1)
            assert client.flush(30)
        assert lost.is_set()
        assert len(stored(platform)) == client.delivery.delivered == 3


def test_a_revoked_key_is_reported_without_being_logged(site, caplog):
    with site.client() as client:
        site.platform.keys.revoke("site")
        client.track("lcp", "ann", 1)
    assert client.delivery.dropped == {"refused": 1}
    assert "unknown or revoked" in caplog.text
    assert site.key not in caplog.text


@pytest.mark.parametrize(
    ("url", "key"), [("localhost:8000", "k"), ("http://a:b", "k"), ("http://127.0.0.1", None)]
)
def test_a_malformed_url_or_key_fails_at_start_up(url, key):
    with pytest.raises(QuantabError):
        Client(url, key)


PROGRAM = """
import multiprocessing, os, sys
from quantab_platform import Client

client = Client(sys.argv[1], sys.argv[2], flush_interval=600)
client.track("lcp", "parent", 1)
if os.fork() == 0:
    client.track("lcp", "child", 2)
    sys.exit()
os.wait()
worker = multiprocessing.get_context("fork").Process(target=client.track, args=("lcp", "worker", 3))
worker.start()
worker.join()
assert not {"numpy", "sqlalchemy", "pydantic"} & set(sys.modules)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_each_process_flushes_at_exit_and_loads_nothing_heavy(site):
    subprocess.run([sys.executable, "-c", PROGRAM, site.url, site.key], check=True, timeout=60)
    assert site.values() == [2, 3, 1]


def test_an_id_that_went_through_a_float_gets_the_same_variant(site):
    site.platform.experiments.create("lazy", ["control", "treatment"])
    with site.client() as client:
        variants = [client.assign("lazy", number) for number in range(50)]
        for spell in (float, np.float64, "{}.0".format):
            assert [client.assign("lazy", spell(number)) for number in range(50)] == variants
    assert exposures(site) == [(str(number), variant) for number, variant in enumerate(variants)]


def test_nobody_and_a_rounded_id_are_not_assigned(site, caplog):
    site.platform.experiments.create("lazy", {"old": 1, "new": 999})
    with site.client() as client:
        assert {client.assign("lazy", user) for user in (*NOBODY, float("nan"), 1.4e18)} == {"old"}
        client.track("page_load", "None", 1, anonymous_id="phone")
    assert exposures(site) == []
    assert [(row["user_id"], row["anonymous_id"]) for row in stored(site.platform)] == [(None, "phone")]
    assert "1.4e+18 has lost digits" in caplog.text


def test_a_dimension_that_is_not_kept_is_logged(site, caplog):
    with site.client() as client:
        client.track("page_load", "ann", 1, page="/", plan="pro")
    (warning,) = [record.getMessage() for record in caplog.records]
    assert "does not keep these dimensions: ['plan']" in warning
