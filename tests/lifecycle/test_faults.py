import os
import resource
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest
import sqlalchemy as sa

from quantab_platform import Platform
from quantab_platform.errors import (
    InputError,
    StoreError,
    StoreLockedError,
    StoreUnavailableError,
    UnsupportedError,
)
from quantab_platform.store import database, engines
from quantab_platform.store.bulk import driver
from quantab_platform.store.database import write_turn
from quantab_platform.store.events import streams
from tests.support.collector import QUANTAB
from tests.support.data import add_events
from tests.support.monitored import Watched
from tests.support.postgres import PASSWORD, free_port
from tests.support.waiting import wait_until


def stored_rows(url):
    with Platform(url) as platform:
        check = platform.db.check()
    assert check.ok
    return sum(stream.rows for stream in check.streams)


def events_file(folder, count):
    lines = (f"u{row % 5000},load,{row},2026-03-02T00:00:00Z,e{row}\n" for row in range(count))
    (folder / "events.csv").write_text("user_id,metric,value,timestamp,event_id\n" + "".join(lines))
    return folder / "events.csv"


def run_out_of_space(command, room):
    """Run a command that can write no file past `room` bytes, and see it fail in one plain line."""

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    # Python would cache a module's bytecode cut short at the limit, and every later import of it would fail.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    failed = subprocess.run(command, preexec_fn=limit_files, env=environment, capture_output=True, text=True)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False), failed.stderr
    assert "space" in failed.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "command",
    ["export {}", "export {} --format jsonl", "db backup {}/backup.db", "db copy sqlite:///{}/copy.db"],
)
def test_a_copy_that_runs_out_of_space_leaves_nothing_in_the_way(sqlite_url, tmp_path, command):
    with Platform(sqlite_url) as platform:
        add_events(platform.store, "load", range(30_000), 1)
    (folder := tmp_path / "out").mkdir()
    command = [QUANTAB, "--db", sqlite_url, *command.format(folder).split()]
    run_out_of_space(command, 600_000)
    assert all(path.name.startswith("copy.db") for path in folder.iterdir())
    subprocess.run(command, check=True, capture_output=True)


def test_a_report_that_runs_out_of_space_leaves_the_last_one(postgres_url, tmp_path):
    with Platform(postgres_url) as platform:
        platform.store.require(create=True)
        Watched(platform).feed(20)
        report = platform.report("test")
    path = tmp_path / "report.html"
    path.write_text("The last one")
    path.chmod(0o640)
    run_out_of_space([QUANTAB, "--db", postgres_url, "report", "test", "--out", path], 100)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["The last one"]

    (link := tmp_path / "latest.html").symlink_to(path)
    report.write(link)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (report.render(), 0o640)
    with pytest.raises(InputError, match="No space left"):
        report.write("/dev/full", "html")


def test_a_sqlite_without_returning_is_refused_before_any_file_is_made(sqlite_url, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(UnsupportedError, match=r"needs 3\.35 or later"):
        Platform(sqlite_url).db.upgrade()
    assert list(tmp_path.iterdir()) == []


def test_a_full_database_says_so_and_recovers(sqlite_url):
    with Platform(sqlite_url) as platform:
        add_events(platform.store, "load", [1], 1)
        with platform.store.outside_transaction() as sqlite:
            sqlite.execute("PRAGMA max_page_count = 1")
        with pytest.raises(StoreUnavailableError, match="disk is full"):
            add_events(platform.store, "load", range(5000), 1)
        platform.store.engine.dispose()
        add_events(platform.store, "load", range(5000), 1)
    assert stored_rows(sqlite_url) == 5001


def test_an_import_that_runs_out_of_space_can_be_completed(sqlite_url, tmp_path):
    command = [QUANTAB, "--db", sqlite_url, "ingest", "events", events_file(tmp_path, 120_000)]

    run_out_of_space(command, 6_000_000)
    assert stored_rows(sqlite_url) < 120_000
    subprocess.run(command, check=True, capture_output=True)
    assert stored_rows(sqlite_url) == 120_000


# The command line, which gets its SIGINT inside the transaction of the third chunk.
INTERRUPTED = """
import itertools, signal
from quantab_platform.cli.main import main
from quantab_platform.ingest.files import importing, workspace

workspace.CHUNK_ROWS = 500
save, calls = importing.save, itertools.count(1)
def interrupted(*arguments):
    counts = save(*arguments)
    if next(calls) == 3:
        signal.raise_signal(signal.SIGINT)
    return counts
importing.save = interrupted
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


def test_ctrl_c_ends_an_import_cleanly_and_it_can_be_completed(database_url, cli, tmp_path):
    arguments = ["ingest", "events", events_file(tmp_path, 5000)]
    command = [sys.executable, "-c", INTERRUPTED, "--db", database_url, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Interrupted" in done.stderr, "Traceback" in done.stderr) == (130, True, False)
    assert stored_rows(database_url) == 1000
    assert cli(*arguments).exit_code == 0
    assert stored_rows(database_url) == 5000


def test_ctrl_c_within_a_command_to_postgres_undoes_its_commit(postgres_url):
    def interrupted(store):
        with store.write(create=True) as commit:
            streams.ensure(commit, "events", ["load"])
            driver(commit.connection).pgconn.send_query(b"SELECT 1")
            raise KeyboardInterrupt

    with Platform(postgres_url) as platform:
        with pytest.raises(KeyboardInterrupt):
            interrupted(platform.store)
        platform.metrics.add("other")
        assert not platform.db.status().streams


def test_ctrl_c_while_a_pooled_connection_is_checked_is_no_fault_of_the_store(postgres_url, monkeypatch):
    def interrupted(cursor, *_):
        cursor.connection.pgconn.send_query(b"SELECT 1")
        raise KeyboardInterrupt

    with Platform(postgres_url) as platform:
        platform.metrics.add("load")
        monkeypatch.setattr(psycopg.Cursor, "execute", interrupted)
        with pytest.raises(KeyboardInterrupt):
            platform.metrics.list()
        monkeypatch.undo()


def test_a_locked_store_can_be_read_and_says_why_it_cannot_be_written(sqlite_url, monkeypatch):
    monkeypatch.setattr(engines, "LOCK_WAIT_SECONDS", 0.05)
    with Platform(sqlite_url) as platform:
        add_events(platform.store, "load", [1], 1)
        with closing(sqlite3.connect(platform.store.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert stored_rows(sqlite_url) == 1
            with pytest.raises(StoreUnavailableError, match="locked by another program"):
                add_events(platform.store, "load", [2], 2)
        with (
            write_turn(platform.store.path),
            pytest.raises(StoreUnavailableError, match="another quantab process"),
        ):
            add_events(platform.store, "load", [2], 2)
        assert add_events(platform.store, "load", [2], 2) == ["accepted"]


def test_a_writer_that_waits_for_sqlite_goes_before_the_next_chunk_of_an_import(tmp_path):
    path, turns = tmp_path / "quantab.db", []

    def take_turn(name):
        with write_turn(path):
            turns.append(name)

    def is_next_in_line():
        with suppress(StoreLockedError), database._locked(path, "-next", deadline=0):
            return False
        return True

    with ThreadPoolExecutor(1) as pool:
        with write_turn(path):
            pool.submit(take_turn, "collector")
            wait_until(is_next_in_line)
        take_turn("import")
    assert turns == ["collector", "import"]


def test_a_read_only_store_can_be_read_and_says_why_it_cannot_be_written(platform, database_url):
    add_events(platform.store, "load", [1], 1)
    path = platform.store.path
    url = (
        f"sqlite:///file:{path}?mode=ro&uri=true"
        if path
        else f"{database_url}?options=-c default_transaction_read_only=on"
    )
    assert stored_rows(url) == 1
    with Platform(url) as read_only, pytest.raises(StoreUnavailableError, match="read-only"):
        add_events(read_only.store, "load", [2], 2)


def test_a_file_that_is_no_database_is_left_alone(sqlite_url, tmp_path):
    content = os.urandom(4096)
    (tmp_path / "quantab.db").write_bytes(content)
    with Platform(sqlite_url) as platform, pytest.raises(StoreError, match="not a SQLite database"):
        platform.metrics.add("load")
    assert (tmp_path / "quantab.db").read_bytes() == content


def test_a_lost_postgresql_connection_fails_one_commit_and_the_next_works(postgres_url):
    with Platform(postgres_url) as platform:
        add_events(platform.store, "load", [1], 1)
        with pytest.raises(StoreUnavailableError), platform.store.write() as commit:
            commit.connection.execute(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))
        add_events(platform.store, "load", [2], 2)
    assert stored_rows(postgres_url) == 2


def test_a_database_password_reaches_no_output(postgres, cli, tmp_path):
    from typer.testing import CliRunner

    from quantab_platform.cli.main import app

    urls = [
        postgres.url(),
        postgres.url("missing"),
        postgres.url().replace(PASSWORD, PASSWORD + "-wrong"),
        postgres.url().replace(PASSWORD, f"x@{PASSWORD}"),
        postgres.url().replace(str(postgres.port), str(free_port())),
        postgres.url().replace("postgresql:", "mysql:"),
        postgres.url().replace("://", ":/"),
        postgres.url().replace(f":{PASSWORD}", "") + f"?password={PASSWORD}&unknown_option=1",
        postgres.url().replace(f"@127.0.0.1:{postgres.port}", ""),
    ]
    for url in urls:
        done = CliRunner().invoke(app, ["--db", url, "db", "status"], catch_exceptions=False)
        assert (done.exit_code, PASSWORD in done.output) == (1, False), done.output
    for command in (["db", "upgrade"], ["db", "status"], ["db", "status", "--json"], ["status", "--json"]):
        done = cli(*command)
        assert (done.exit_code, PASSWORD in done.output) == (0, False)
