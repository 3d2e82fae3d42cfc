"""What the server answers while its store is down, stuck or full, and the unit that runs it."""

import configparser
import resource
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa

from quantab_platform import Platform
from quantab_platform.client import Client
from quantab_platform.server import Limits, store_cache
from tests.support.collector import Serve, call, event, open_site
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def _every_probe_is_new(monkeypatch):
    monkeypatch.setattr(store_cache, "_PROBE_SECONDS", 0)


def ready(site):
    return call(site.url, "/readyz").status


def test_a_server_that_nobody_has_asked_still_has_the_config_when_the_store_goes_down(postgres, postgres_url):
    with Platform(postgres_url) as platform:
        key, revoked = (platform.keys.create(name).secret for name in ("site", "old"))
        platform.keys.revoke("old")
        platform.experiments.create("lazy", ["control", "treatment"], ["load:p50"])
    name = postgres_url.rpartition("/")[2]
    sessions = f"FROM pg_stat_activity WHERE datname = '{name}'"
    with (
        psycopg.connect(postgres.url(), autocommit=True) as admin,
        _after_its_first_read(postgres_url, admin, sessions) as server,
    ):
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        admin.execute(f"SELECT pg_terminate_backend(pid, 10000) {sessions}")

        with Client(server.url, key, startup_timeout=60) as client:
            assert {client.assign("lazy", user) for user in range(50)} == {"control", "treatment"}
            assert [call(server.url, "/v1/config", key=each).status for each in (revoked, None)] == [503, 401]
            assert call(server.url, "/readyz").status == 503
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        with Platform(postgres_url) as platform:
            platform.experiments.stop("lazy", "It is over.")
        wait_until(lambda: call(server.url, "/v1/config", key=key).json()["experiments"] == [])


@contextmanager
def _after_its_first_read(url, admin, sessions):
    """A server that has read the definitions unasked. A lock on them shows when it does."""

    def holds(condition):
        return admin.execute(f"SELECT {condition} {sessions}").fetchone()[0]

    with psycopg.connect(url) as holder:
        holder.execute("LOCK TABLE quantab_definitions")
        with Serve(url, "--no-scheduler") as server:
            wait_until(lambda: holds("bool_or(wait_event_type = 'Lock')"))
            holder.close()
            wait_until(lambda: holds("bool_and(state = 'idle')"))
            yield server


def test_the_config_does_not_wait_for_a_store_that_hangs(postgres_url):
    with open_site(postgres_url, Limits(stale_seconds=0.1)) as site, psycopg.connect(postgres_url) as other:
        site.platform.experiments.create("lazy", ["control", "treatment"], ["load:p50"])
        config = wait_until(lambda: call(site.url, "/v1/config", key=site.key).json()["experiments"])
        other.execute("LOCK TABLE quantab_definitions, quantab_keys")
        for _ in range(3):
            assert call(site.url, "/v1/config", key=site.key).json()["experiments"] == config


def test_it_is_not_ready_while_another_writer_holds_the_store(database_url):
    with open_site(database_url, Limits(store_seconds=0.3)) as site:
        wait_until(lambda: ready(site) == 200)
        with site.platform.store.write():
            assert (ready(site), call(site.url, "/healthz").status) == (503, 200)
        wait_until(lambda: ready(site) == 200)


def test_it_is_not_ready_while_uploads_find_no_room_and_needs_no_upload_to_recover(site):
    engine = site.platform.store.engine

    def fill(connection, *_):
        connection.execute("PRAGMA max_page_count = 1")

    sa.event.listen(engine, "checkout", fill)
    assert site.post({"events": [event(user_id=f"u{user}") for user in range(3000)]}).status == 503
    assert [ready(site), ready(site)] == [503, 503]
    sa.event.remove(engine, "checkout", fill)
    engine.dispose()
    assert ready(site) == 200
    assert site.values() == []


def test_the_server_raises_a_low_limit_on_open_files(sqlite_url):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))
    try:
        with Serve(sqlite_url, "--no-scheduler") as server:
            assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)[0] == min(65_536, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_the_unit_leaves_room_for_the_uploads_and_lets_libpq_see_its_certificates():
    unit = configparser.ConfigParser()
    unit.read(Path(__file__).parents[2] / "config/quantab.service")
    assert unit["Service"].getint("LimitNOFILE") > 2 * Limits().open_requests
    assert unit["Service"]["ProtectHome"] == "read-only"
