"""PostgreSQL as people run it: pooled, on several hosts, in other encodings, and with clients that freeze."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from quantab_platform import Platform
from quantab_platform.errors import InputError, StoreError, StoreLockedError, StoreUnavailableError
from quantab_platform.store import engines
from quantab_platform.store.bulk import driver
from quantab_platform.store.database import Store
from quantab_platform.store.postgres import end_frozen_writer, limit_waits
from tests.support.collector import event, open_site, stored
from tests.support.data import add_events
from tests.support.monitored import Watched
from tests.support.postgres import PASSWORD, free_port
from tests.support.waiting import wait_until

on_postgres = pytest.mark.parametrize("database_url", ["postgres"], indirect=True)


@pytest.fixture
def admin(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


def await_wait(admin, commit, kind, query):
    """Wait until the commit's session has taken up a query, and is held up by this kind of event."""
    session = "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND wait_event_type = %s AND query = %s"
    pid = driver(commit.connection).pgconn.backend_pid
    wait_until(lambda: admin.execute(session, [pid, kind, query]).fetchall())


@on_postgres
@pytest.mark.parametrize(
    "last_words",
    [
        b"SELECT 1",
        b"COPY quantab_probes FROM STDIN",
        b"SELECT repeat('x', 999) FROM generate_series(1, 99999)",
    ],
)
def test_a_frozen_writer_is_ended_and_nothing_of_its_commit_stays(
    platform, postgres_url, admin, monkeypatch, last_words
):
    def end_and_wait(connection, seconds):
        end_frozen_writer(connection, seconds)
        # On a busy machine the ended session may be slow to let go.
        limit_waits(connection, 60, writing=True)

    monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.3)
    monkeypatch.setattr("quantab_platform.store.postgres.end_frozen_writer", end_and_wait)

    def freeze():
        with platform.store.write() as commit:
            commit.connection.exec_driver_sql("INSERT INTO quantab_probes VALUES ('half')")
            # Below the driver, which would read the answer.
            raw = driver(commit.connection).pgconn
            raw.send_query(last_words)
            await_wait(admin, commit, "Client", last_words.decode())
            with closing(Store(postgres_url)) as other:
                assert add_events(other, "load", [1], 1) == ["accepted"]
            raw.finish()

    with pytest.raises(StoreUnavailableError):
        freeze()
    with platform.store.read() as connection:
        assert connection.exec_driver_sql("SELECT * FROM quantab_probes").all() == []
    assert len(stored(platform)) == 1


@on_postgres
def test_a_writer_that_works_and_a_reader_that_idles_are_left_alone(store, admin, monkeypatch):
    with ThreadPoolExecutor(1) as pool, store.read() as reader, store.write() as commit:
        reader.exec_driver_sql("SELECT * FROM quantab_counter")
        # A pause between statements that is shorter than the limit is no freeze.
        end_frozen_writer(admin, 60)
        # This statement lasts for as long as we hold its lock.
        statement = "SELECT pg_advisory_lock(1)"
        admin.execute(statement)
        work = pool.submit(commit.connection.exec_driver_sql, statement)
        await_wait(admin, commit, "Lock", statement)
        monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.3)
        with pytest.raises(StoreLockedError):
            add_events(store, "load", [1], 1)
        admin.execute("SELECT pg_advisory_unlock(1)")
        work.result()
        assert reader.exec_driver_sql("SELECT 1").scalar() == 1


@on_postgres
def test_a_read_does_not_wait_for_ever_on_a_locked_table(platform, postgres_url, monkeypatch):
    monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.05)
    with psycopg.connect(postgres_url) as other:
        other.execute("LOCK TABLE quantab_streams")
        with pytest.raises(StoreLockedError, match="locked by another program"):
            platform.db.status()


def test_the_store_works_behind_a_pooler_in_transaction_mode(postgres, postgres_url):
    with postgres.pooled(postgres_url) as url, open_site(url) as site, ThreadPoolExecutor(4) as pool:
        watched = Watched(site.platform).feed(50)
        reads = [pool.submit(site.platform.status) for _ in range(20)]
        for number in range(20):
            site.send(event(number, event_id=f"e{number % 10}"))
        assert all(read.result().experiments for read in reads)
        assert not site.platform.monitor.run_once().failed
        assert watched.state != "not-checked"
        assert site.values()[-10:] == list(range(10, 20))
        assert site.platform.db.check().ok


@on_postgres
def test_statements_are_still_prepared_without_a_pooler(store):
    with store.read() as connection:
        assert driver(connection).prepare_threshold is not None


@pytest.mark.parametrize(
    "form",
    [
        "{user}127.0.0.1:{dead},127.0.0.1:{port}/{name}",
        "{user}[::1]:{dead},127.0.0.1:{port}/{name}?application_name=a,b",
        "{user}/{name}?host=127.0.0.1:{dead}&host=127.0.0.1:{port}",
    ],
)
def test_of_several_hosts_the_one_that_answers_is_used(postgres, postgres_url, form):
    parts = {"dead": free_port(), "port": postgres.port, "name": postgres_url.rpartition("/")[2]}
    url = form.format(user=f"postgresql://quantab:{PASSWORD}@", **parts)
    with Platform(url) as platform:
        assert add_events(platform.store, "load", [1], 1) == ["accepted"]
        assert "127.0.0.1" in platform.store.where
        assert PASSWORD not in platform.store.where
    # A read-only server is passed over as a standby is, and here that leaves none.
    url += f"{'&' if '?' in url else '?'}options=-c default_transaction_read_only=on"
    with Platform(url) as platform, pytest.raises(StoreUnavailableError):
        platform.db.status()


@pytest.mark.parametrize("hosts", ["/db?host=a,b&port=1,2,3", "/db?host=a,b&port=x,y", "a:1,b:99x/db"])
def test_hosts_that_cannot_be_read_are_refused(hosts):
    with pytest.raises(InputError, match="database URL"):
        Platform(f"postgresql://user:secret@{hosts}")


def test_a_sql_ascii_database_keeps_any_text(postgres):
    with open_site(postgres.create_database("SQL_ASCII")) as site:
        site.send(event(user_id="Zoë 日本 🙂", page="/café"), event(user_id="other"))
        site.platform.experiments.create("test", ["a", "b"], ["page_load:p50"], description="Größe 🙂")
        assert site.platform.experiments.get("test").description == "Größe 🙂"
        first = stored(site.platform)[0]
        assert (first["user_id"], first["page"]) == ("Zoë 日本 🙂", "/café")
        assert site.platform.db.check().ok


def test_a_database_that_cannot_hold_all_text_gets_no_store(postgres, monkeypatch):
    with Platform(postgres.create_database("LATIN1")) as platform:
        with pytest.raises(StoreError, match=r"is in LATIN1.*createdb --encoding=UTF8"):
            platform.db.upgrade()
        # One that an earlier release made there still opens.
        monkeypatch.setattr("quantab_platform.store.migrate.require_unicode", lambda _: None)
        assert add_events(platform.store, "load", ["Zoë"], 1) == ["accepted"]
        with pytest.raises(StoreError, match=r"cannot hold this text.*db copy"):
            add_events(platform.store, "load", ["日本"], 1)
