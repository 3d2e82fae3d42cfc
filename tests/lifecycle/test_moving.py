import shlex
import threading

import pytest

from quantab_platform import Platform
from quantab_platform.errors import ConflictError, UnsupportedError
from quantab_platform.store import tables
from tests.support.data import add_events
from tests.support.experiments import run_experiment


def findings(platform):
    body = platform.analyze("test", by="device", seed=1).to_dict()
    return body["results"], body["segments"], body["health"]


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_an_export_reads_back_to_the_same_analysis(cli, platform, store, clock, tmp_path, format):
    from typer.testing import CliRunner

    from quantab_platform.cli.main import app

    run_experiment(platform)
    awkward = ["007", "7", "=1+1", "1e5", "NA", 'ü,"x']
    add_events(
        store, "load", awkward, 0.1 + 0.2, 1_700_000_000_123_456, anonymous=[None] * 5 + ["c"], plan="pro"
    )
    printed = cli("export", tmp_path / "out", "--format", format).stdout
    url = f"sqlite:///{tmp_path}/other.db"
    for line in printed.splitlines():
        if line.startswith("  quantab"):
            assert CliRunner().invoke(app, ["--db", url, *shlex.split(line)[1:]]).exit_code == 0
    with Platform(url, clock=clock) as other:
        other.experiments.create("test", {"control": 50, "treatment": 50}, ["load:p50", "load:p90"])
        assert findings(other) == findings(platform)
        assert [other.users.export(user) for user in awkward] == [
            platform.users.export(user) for user in awkward
        ]
    assert "exists already" in cli("export", tmp_path / "out", "--format", format).stderr


@pytest.mark.parametrize("direction", [1, -1])
def test_a_copy_to_the_other_database_is_whole_and_goes_on_working(
    sqlite_url, postgres_url, clock, direction
):
    here, there = [sqlite_url, postgres_url][::direction]
    with Platform(here, clock=clock) as source, Platform(there, clock=clock) as target:
        run_experiment(source)
        source.users.erase("u1")
        stored = source.analyze("test")
        source.db.copy(there)
        assert target.results.verify(stored.id).confirmed
        assert findings(target) == findings(source)
        assert add_events(target.store, "new", ["u1", "newcomer"], 1) == ["erased", "accepted"]
        assert target.db.check().ok
        with pytest.raises(ConflictError, match="not empty"):
            source.db.copy(there)


def test_a_backup_taken_under_writes_is_a_consistent_store(sqlite_url, tmp_path):
    with Platform(sqlite_url) as platform:
        add_events(platform.store, "load", range(10), 1)
        writer = threading.Thread(
            target=lambda: [add_events(platform.store, "load", range(10), 1) for _ in range(60)]
        )
        writer.start()
        copies = [platform.db.backup(tmp_path / f"backup{number}.db") for number in range(5)]
        writer.join()
        with pytest.raises(ConflictError):
            platform.db.backup(copies[0])
    for path in copies:
        with Platform(f"sqlite:///{path}") as restored:
            check = restored.db.check()
            assert check.ok
            assert check.streams[0].rows % 10 == 0


def test_a_postgresql_backup_names_pg_dump(postgres_url, tmp_path):
    with Platform(postgres_url) as platform:
        platform.db.upgrade()
        with pytest.raises(UnsupportedError, match="pg_dump"):
            platform.db.backup(tmp_path / "backup.db")


@pytest.mark.parametrize(
    "damage",
    [
        tables.blocks.delete(),
        tables.blocks.update().values(amounts=b"short"),
        tables.blocks.update().values(users=tables.blocks.c.serials),
    ],
    ids=["dropped", "cut", "other values"],
)
def test_check_finds_bad_blocks_and_a_rebuild_restores_the_answer(cli, platform, store, damage):
    run_experiment(platform)
    before = findings(platform)
    assert cli("db", "check").exit_code == 0
    with store.write() as commit:
        commit.connection.execute(damage)
    found = cli("db", "check")
    assert (found.exit_code, "--rebuild" in found.stdout) == (3, True)
    assert cli("db", "check", "--rebuild").exit_code == 0
    assert cli("db", "check").exit_code == 0
    assert findings(platform) == before
