"""`quantab serve` as a process under load, while it or its database is stopped."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantab_platform import Platform
from tests.support import postgres as postgres_server
from tests.support.collector import Serve, call, event, stored
from tests.support.load import Load
from tests.support.postgres import listens
from tests.support.services import require
from tests.support.waiting import wait_until


@pytest.fixture
def live(database_url):
    with Platform(database_url) as platform:
        yield platform, platform.keys.create("site").secret


def await_more(load, count):
    target = len(load.acknowledged) + count
    wait_until(lambda: len(load.acknowledged) >= target)


def numbers(platform):
    return sorted(int(row["value"]) for row in stored(platform) if row["name"] == "load")


def test_kill_9_loses_nothing_acknowledged_and_doubles_nothing_retried(database_url, live):
    platform, key = live
    pauses = random.Random(1)
    with (
        Serve(database_url, "--no-scheduler") as server,
        Load(server.url, key, connections=32, events=50_000) as load,
    ):
        for _ in range(3):
            await_more(load, 200)
            time.sleep(pauses.uniform(0, 0.05))
            server.kill()
            assert set(load.acknowledged) <= set(numbers(platform))
            server.start()
        await_more(load, 200)
    assert load.statuses.keys() == {200, "broken"}
    assert numbers(platform) == sorted(load.acknowledged) == list(range(len(load.acknowledged)))
    assert platform.db.check().ok


def test_sigterm_answers_the_requests_in_flight(database_url, live):
    platform, key = live
    reader = platform.keys.create("me", "read").secret
    with Serve(database_url) as server, ThreadPoolExecutor(5) as pool:
        with platform.store.write():
            replies = [
                pool.submit(call, server.url, f"/v1/events?key={key}", {"events": [event()]})
                for _ in range(5)
            ]
            wait_until(
                lambda: b"quantab_open_requests 5.0" in call(server.url, "/metrics", key=reader).content
            )
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not listens(server.port))
            assert server.process.poll() is None
        assert [reply.result().status for reply in replies] == [200] * 5
        assert server.process.wait(60) == 0
        assert server.log.endswith("Stopped.\n")
        assert not any(secret in server.log for secret in (key, postgres_server.PASSWORD, "Traceback"))
    assert len(stored(platform)) == 5


def test_it_keeps_acknowledging_during_an_import_and_the_monitors_jobs(
    database_url, live, tmp_path, monkeypatch
):
    monkeypatch.setattr("quantab_platform.ingest.files.workspace.CHUNK_ROWS", 2000)
    platform, key = live
    file, rows = tmp_path / "events.csv", 10_000
    values = random.Random(1)
    lines = (f"u{n % 5000},lcp,{values.random()},2026-03-04T09:30:00Z,lazy,v{n % 2}\n" for n in range(rows))
    file.write_text("user_id,metric,value,timestamp,experiment,variant\n" + "".join(lines))
    with Serve(database_url) as server, Load(server.url, key, connections=4, pause=0.01) as load:
        await_more(load, 10)
        platform.ingest.events(file, progress=lambda *_: await_more(load, 10))
        platform.experiments.create("lazy", {"v0": 1, "v1": 1}, ["lcp:p75"])
        platform.guardrails.add("lazy", "lcp:p75", "5%")
        wait_until(lambda: platform.results.list("lazy"))
        await_more(load, 10)
    assert load.statuses.keys() == {200}
    with platform.store.read() as connection:
        query = "SELECT DISTINCT commit_number, import_id FROM quantab_events ORDER BY commit_number"
        writers = "".join("c" if row.import_id is None else "i" for row in connection.exec_driver_sql(query))
    # The collector's commits lie between the import's, so it did not wait for the import to end.
    assert writers.count("ic") == writers.count("i") == 5
    assert numbers(platform) == sorted(load.acknowledged)


def test_it_recovers_by_itself_from_a_postgres_crash():
    require(postgres_server.binaries(), "PostgreSQL")
    with postgres_server.Postgres() as database, Platform(database.url()) as platform:
        key, reader = platform.keys.create("site").secret, platform.keys.create("me", "read").secret
        with Serve(database.url()) as server, Load(server.url, key, connections=16, events=50_000) as load:
            for mode in ("immediate", "fast"):
                await_more(load, 200)
                database.stop(mode)
                reply = call(server.url, "/v1/events", {"events": []}, key=key)
                assert (reply.status, reply.headers["Retry-After"]) == (503, "2")
                assert str(database.port) not in reply.json()["message"]
                wait_until(lambda: call(server.url, "/readyz").status == 503)
                paths = ("/healthz", "/metrics", "/readyz", "/v1/config", "/")
                statuses = [call(server.url, path, key=reader).status for path in paths]
                assert statuses == [200, 200, 503, 200, 503]
                database.start()
            await_more(load, 200)
            wait_until(lambda: "The store is back" in server.log)
            assert postgres_server.PASSWORD not in server.log
            assert "Traceback" not in server.log
        assert load.statuses.keys() == {200, 503}
        assert numbers(platform) == list(range(len(load.acknowledged)))


@pytest.mark.parametrize("database_url", ["sqlite://"])
def test_a_port_in_use_gets_a_clear_message(site, cli):
    result = cli("serve", "--port", site.url.rpartition(":")[2])
    assert result.exit_code == 1
    assert "Try another --port" in result.stderr
