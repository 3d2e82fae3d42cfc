import json
import os
import re
import subprocess
import tracemalloc
from datetime import timedelta

import pytest
import sqlalchemy as sa

from quantab_platform import Platform
from quantab_platform.analysis import run
from quantab_platform.domain.batch import Reject
from quantab_platform.store import database, tables
from quantab_platform.store.events import rejects, rows
from quantab_platform.store.monitor import looks
from tests.support.data import START, add_events, add_exposures, values_of

DAY = timedelta(days=1)


def everything(store):
    """Every stored value as bytes, the blocks' blobs included."""
    with store.read() as connection:
        found = [
            row for table in tables.metadata.tables.values() for row in connection.execute(table.select())
        ]
    return b"".join(
        value if isinstance(value, bytes) else str(value).encode() for row in found for value in row
    )


def ids(store):
    with store.read() as connection:
        return set(connection.scalars(sa.select(tables.users.c.external_id)))


def fill(store):
    add_exposures(store, "test", None, "control", anonymous=["cookie-1"])
    add_events(store, "load", None, 1, anonymous=["cookie-1"], page="/before-login")
    add_events(store, "load", ["person-1"], 2, event_ids=["e"], anonymous=["cookie-1"], page="/replaced")
    add_events(store, "load", ["person-1"], 3, START + 2 * DAY, event_ids=["e"], page="/private")
    add_events(store, "load", ["person-2"], 4, page="/public")
    with store.write() as commit:
        lines = [("person-1,x", "person-1"), ('"broken,cookie-1,', None), ('"broken,cookie-10,', None)]
        rejects.add(commit, [Reject("file", line, "bad", *fields) for line, fields in enumerate(lines)])


def test_export_finds_the_same_person_by_either_id(cli, store):
    fill(store)
    by_user, by_cookie = (json.loads(cli("user", "export", user).stdout) for user in ("person-1", "cookie-1"))
    assert by_user == by_cookie
    assert sorted(event["value"] for event in by_user["events"]) == [1, 3]
    assert [row["page"] for row in by_user["history"]] == ["/replaced"]
    assert (len(by_user["exposures"]), len(by_user["rejects"])) == (1, 2)


def test_erasure_leaves_no_trace_and_refuses_a_retry(platform, store):
    fill(store)
    erased = platform.users.erase("cookie-1")
    assert (erased.events, erased.exposures, erased.history, erased.rejects) == (2, 1, 1, 2)
    assert add_events(store, "load", ["person-1", "person-2"], 5) == ["erased", "accepted"]
    with store.write() as commit:
        rejects.add(commit, [Reject("request", 1, "bad", "person-1,x", "person-1")])
    stored = everything(store)
    if store.path:
        stored += on_disk(store)
    assert [
        text
        for text in (b"person-1", b"cookie-1,", b"/before-login", b"/replaced", b"/private")
        if text in stored
    ] == []
    assert b"/public" in stored
    assert b"cookie-10" in stored
    assert ids(store) == {"person-2"}
    assert platform.db.check().ok


def on_disk(store):
    """The bytes of SQLite's files, read by another process: closing one here would drop its locks."""
    paths = list(store.path.parent.glob(f"{store.path.name}*"))
    return subprocess.run(["cat", *paths], capture_output=True, check=True).stdout


def test_a_user_id_and_an_anonymous_id_with_the_same_text_are_strangers(cli, platform, store):
    add_events(store, "load", ["7", None, "42"], [1, 2, 3], anonymous=["42", "42", None])
    assert values_of(platform, "7") == values_of(platform, "42", id="anonymous_id") == [1, 2]
    for command in (["export", "42"], ["erase", "42", "--yes"]):
        asked = cli("user", *command)
        assert (asked.exit_code, asked.stdout, "--id user_id or --id anonymous_id" in asked.stderr) == (
            1,
            "",
            True,
        )

    assert platform.users.erase("7").events == 2
    assert add_events(store, "load", ["42", None], 4, anonymous=["7", "42"]) == ["accepted", "erased"]
    # Erasing visitor 42 a second time must not fall on user 42.
    assert cli("user", "erase", "42", "--yes").exit_code == 1
    assert values_of(platform, "42", id="user_id") == [3, 4]


def test_one_person_with_the_same_text_for_both_ids_is_not_asked_which(platform, store):
    add_events(store, "load", ["ann", None], [1, 2], anonymous="ann")
    assert platform.users.erase("ann").events == 2
    assert platform.users.erase("ann").events == 0


def test_a_shared_device_does_not_take_the_other_user_with_it(platform, store):
    add_events(store, "load", ["first", "second", None], [1, 2, 3], anonymous="kiosk")
    assert values_of(platform, "kiosk") == [3]
    assert platform.users.erase("first").shared_ids == ["kiosk"]
    # With one user left, it is still not that user's own.
    assert (values_of(platform, "second"), values_of(platform, "kiosk")) == ([2], [3])


def test_erasing_a_shared_device_leaves_its_users_rows_less_the_id(cli, platform, store, tmp_path):
    lines = [f"u{n},kiosk,load,{n},{START},e,test,{('control', 'treatment')[n % 2]}" for n in range(30)]
    lines += [f",kiosk,load,99,{START},own,,", f"u1,kiosk,load,slow,{START},bad,,"]
    path = tmp_path / "rows.csv"
    path.write_text(
        "\n".join(["user_id,anonymous_id,metric,value,timestamp,event_id,experiment,variant", *lines])
    )
    platform.experiments.create("test", ["control", "treatment"], ["load:p50"])
    # u0's row revises this one, and so lies under the kiosk's key.
    add_events(store, "load", None, 5, START - DAY, event_ids="e", anonymous=["kiosk"])
    platform.ingest.events(path)
    add_events(store, "load", ["u2"], 2.5, START + DAY / 48, event_ids="e", anonymous=["kiosk"])
    before = platform.analyze("test").results

    assert "anonymous id: 30. Their 60 rows with it will stay" in cli("user", "erase", "kiosk").stderr
    erased = platform.users.erase("kiosk")

    assert (erased.events, erased.other_users, erased.shared_ids) == (1, 30, [])
    assert platform.analyze("test").results == before
    assert len(platform.users.export("u1").rejects) == 1
    again = platform.ingest.events(path)
    assert (again.accepted, again.exposures, again.erased) == (0, 0, 1)
    assert add_events(store, "load", ["u3"], 1, anonymous="kiosk") == ["accepted"]
    assert b"kiosk" not in everything(store)
    assert [platform.users.erase(user).events for user in ("u0", "u2")] == [1, 1]
    assert platform.db.check().ok


@pytest.mark.parametrize(
    ("user", "in_path"),
    [("42", "42"), ("cust-81a7", "cust-81a7"), ("ann@shop.example", "ann%40shop.example")],
)
def test_an_id_in_a_dimension_leaves_results_alerts_and_rejects(platform, store, user, in_path):
    page, bystanders = f"/profile/{in_path}", [f"/profile/{in_path}0", "/product/42"]
    platform.experiments.create("test", ["control", "treatment"], ["load:p50"])
    add_exposures(store, "test", [user, "other"], ["control", "treatment"])
    add_events(
        store, "load", [user, "other", "other"], 1, page=[page, *bystanders], release=[user, None, None]
    )
    made = [
        platform.analyze("test", **options)
        for options in ({"by": "page"}, {"by": "release"}, {"where": {"page": page}})
    ]
    with store.write() as commit:
        looks.save_latest(commit.connection, "test", looks.LatestLook(START, 1, made[0].to_dict()))
        alert = dict.fromkeys(("experiment", "kind", "subject", "title"), "test") | {"opened_us": 0}
        commit.connection.execute(
            tables.alerts.insert(), alert | {"message": f"It is slow on {page}.", "details": {"on": [page]}}
        )
        rejects.add(commit, [Reject("file", 1, "bad", json.dumps({"page": page}), "other")])

    platform.users.erase(user)

    assert not re.search(re.escape(page).encode() + b"(?!0)", everything(store))
    by_page, by_release = (
        {segment.value for segment in platform.results.get(each.id).segments} for each in made[:2]
    )
    assert by_page == {"/profile/(erased)", *bystanders}
    assert by_release == {"(erased)", ""}
    assert [platform.results.get(each.id).results for each in made] == [each.results for each in made]


def test_an_analysis_that_an_erasure_overtook_is_not_stored(platform, store, monkeypatch):
    platform.experiments.create("test", ["control", "treatment"], ["load:p50"])
    add_exposures(store, "test", ["ann", "bob"], ["control", "treatment"])
    add_events(store, "load", ["ann", "bob"], 1, page=["/profile/ann", "/cart"])
    compute = run.compute_in

    def overtaken(*arguments):
        analysis = compute(*arguments)
        platform.users.erase("ann")
        return analysis

    monkeypatch.setattr(run, "compute_in", overtaken)
    assert [segment.value for segment in platform.analyze("test", by="page").segments] == ["/cart"]
    assert b"/profile/ann" not in everything(store)


def test_a_distinctive_id_also_leaves_the_rows_of_those_who_viewed_the_profile(platform, store):
    add_events(store, "load", ["cust-81a7", "v1"], 1, page="/api/v1/cart")
    for value in (2, 3):
        add_events(store, "load", ["fan"], value, event_ids="e", page="/profile/cust-81a7/photos")
    add_events(store, "load", ["fan"], 4, page="/api/v1/cart")
    for user in ("cust-81a7", "v1"):
        platform.users.erase(user)
    assert b"cust-81a7" not in everything(store)
    assert {event["page"] for event in platform.users.export("fan").events} == {
        "/profile/(erased)/photos",
        "/api/v1/cart",
    }
    assert platform.db.check().ok


@pytest.mark.parametrize("reader", ["quantab", "another program"])
def test_old_pages_are_overwritten_once_an_earlier_reader_has_finished(sqlite_url, reader, monkeypatch):
    monkeypatch.setattr(database, "_READER_WAIT_MS", 10)
    with Platform(sqlite_url) as serving, Platform(sqlite_url) as exporting:
        add_events(serving.store, "load", ["person-1", "person-2"], 1)
        is_ours = reader == "quantab"
        with exporting.store.read() if is_ours else exporting.store.engine.connect() as connection:
            if not is_ours:
                connection.exec_driver_sql("BEGIN")
            connection.execute(tables.users.select()).all()
            assert serving.users.erase("person-1").waits_for_reader
            assert b"person-1" in on_disk(serving.store)
        if not is_ours:
            serving.db.status()
        assert b"person-1" not in on_disk(serving.store)
        assert not serving.users.erase("person-2").waits_for_reader


def test_a_new_store_its_backup_and_its_export_are_private(sqlite_url, tmp_path):
    usual = os.umask(0o022)
    try:
        with Platform(sqlite_url) as platform:
            add_events(platform.store, "load", [1], 1)
            platform.db.copy(f"sqlite:///{tmp_path}/copy.db")
            for format in ("parquet", "jsonl"):
                platform.export(tmp_path / format, format=format)
            modes = {path: path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")}
            # A store from an earlier release may be readable by all.
            platform.store.path.chmod(0o644)
            backup = platform.db.backup(tmp_path / "backup.db")
    finally:
        os.umask(usual)
    assert {"quantab.db-wal", "events.parquet", "copy.db"} <= {path.name for path in modes}
    assert set(modes.values()) == {backup.stat().st_mode & 0o077} == {0}


def test_an_export_holds_one_page_of_rows_at_a_time(platform, store, monkeypatch):
    monkeypatch.setattr(rows, "PAGE_ROWS", 100)
    add_events(store, "load", ["busy"] * 5_000, 1)
    tracemalloc.start()
    try:
        with platform.users.stream("busy") as parts:
            assert sum(1 for _ in parts["events"]) == 5_000
        _, streamed = tracemalloc.get_traced_memory()
        platform.users.export("busy")
        _, whole = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert streamed < whole / 3


def test_erasure_needs_consent(cli, store):
    fill(store)
    refused = cli("user", "erase", "person-2")
    assert (refused.exit_code, "--yes" in refused.stderr) == (1, True)
    assert "person-2" in ids(store)
    assert cli("user", "erase", "person-2", "--yes").exit_code == 0
    assert "person-2" not in ids(store)


def test_retention_is_off_by_default(platform, store, clock):
    fill(store)
    clock.advance(3000 * DAY)
    before = everything(store)
    assert platform.db.prune().retention is None
    assert everything(store) == before


def test_retention_waits_for_an_experiment_and_then_takes_the_ids_too(platform, store, clock, tmp_path):
    (tmp_path / "settings.toml").write_text('[store]\nretention = "30d"\n')
    platform.apply(tmp_path / "settings.toml")
    platform.experiments.create("test", ["control", "treatment"], ["load:p50"])
    add_exposures(store, "test", ["in"], "control")
    add_events(store, "load", ["ancient", "in", "in"], [1, 2, 3], [START - 15 * DAY, START - 13 * DAY, START])
    add_events(store, "other", ["out"], 4, anonymous="cookie")
    clock.advance(100 * DAY)
    before = platform.analyze("test").results

    expired = platform.db.prune()
    assert (expired.events, expired.exposures, expired.kept_for) == (2, 0, ("test",))
    assert platform.analyze("test").results == before
    assert ids(store) == {"in"}

    platform.experiments.stop("test")
    clock.advance(29 * DAY)
    assert platform.db.prune().events == 0
    clock.advance(2 * DAY)
    assert platform.db.prune().to_dict() == {
        "retention": "30d",
        "events": 2,
        "exposures": 1,
        "rejects": 0,
        "kept_for": [],
    }
    assert ids(store) == set()
    assert platform.db.check().ok
