import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from quantab_platform import Platform
from quantab_platform.errors import StoreError
from quantab_platform.store import migrate
from quantab_platform.store.database import Store
from quantab_platform.store.upkeep import transfer
from tests.benchmarks.harness import QUANTAB
from tests.support.data import add_events


def reflected(engine):
    found = sa.MetaData()
    found.reflect(engine)
    return {name: table for name, table in found.tables.items() if name != migrate.VERSION_TABLE}


def contents(engine, tables):
    with engine.connect() as connection:
        return {name: connection.execute(table.select()).all() for name, table in tables.items()}


def test_migrations_add_up_to_the_models(store):
    with store.read() as connection:
        options = {"version_table": migrate.VERSION_TABLE, "compare_type": True}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), transfer.metadata) == []


@pytest.mark.parametrize("revision", migrate.revisions()[:-1])
def test_an_older_store_asks_for_the_upgrade_and_then_works(database_url, cli, revision):
    with closing(Store(database_url)) as old:
        old.upgrade(revision)
    for command in (["db", "status"], ["metric", "add", "load"]):
        refused = cli(*command)
        assert (refused.exit_code, "quantab db upgrade" in refused.stderr) == (1, True)
    assert f"from schema {revision}" in cli("db", "upgrade").stdout
    with Platform(database_url) as platform:
        add_events(platform.store, "load", [3], 3.5)
        assert [(stream.rows, stream.problem) for stream in platform.db.check().streams] == [(1, None)]


def test_upgrades_at_once_are_safe(database_url):
    def upgrade(_):
        with Platform(database_url) as platform:
            return platform.db.upgrade().previous

    processes = [
        subprocess.Popen([QUANTAB, "--db", database_url, "db", "upgrade"], stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert sum("Created" in output for output in outputs) == 1
    with closing(Store(database_url)) as store, store.engine.begin() as connection:
        transfer.metadata.drop_all(connection)
        connection.exec_driver_sql(f"DROP TABLE {migrate.VERSION_TABLE}")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(upgrade, range(4))).count(None) == 1


def test_a_hosts_tables_history_and_engine_are_untouched(database_url):
    engine = sa.create_engine(database_url)
    with engine.begin() as connection:
        for statement in (
            "CREATE TABLE alembic_version (version_num VARCHAR(32))",
            "INSERT INTO alembic_version VALUES ('host')",
            "CREATE TABLE events (name TEXT)",
            "INSERT INTO events VALUES ('theirs')",
        ):
            connection.exec_driver_sql(statement)
    theirs = reflected(engine)
    before = contents(engine, theirs)
    with Platform(engine) as platform:
        add_events(platform.store, "load", [1], 1)
        assert platform.db.check().ok
    assert contents(engine, theirs) == before
    assert all(name.startswith("quantab_") for name in reflected(engine).keys() - theirs.keys())
    with engine.connect() as connection:
        assert connection.get_isolation_level() == connection.default_isolation_level
    engine.dispose()


def test_a_store_from_a_newer_release_is_refused(store, database_url):
    with store.write() as commit:
        commit.connection.exec_driver_sql(f"UPDATE {migrate.VERSION_TABLE} SET version_num = '9999'")
    with Platform(database_url) as platform:
        for action in (platform.db.status, platform.db.upgrade):
            with pytest.raises(StoreError, match="newer release"):
                action()


def test_reading_creates_no_store(cli, tmp_path):
    done = cli("db", "status")
    assert (done.exit_code, "There is no store" in done.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == []


def test_a_store_in_memory_works_until_it_is_closed():
    with Platform("sqlite://") as platform:
        add_events(platform.store, "load", [1], 1)
        assert platform.db.status().streams[0].rows == 1
    assert not platform.store.path.exists()
