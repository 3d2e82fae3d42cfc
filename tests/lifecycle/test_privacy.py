import json
from datetime import timedelta

import sqlalchemy as sa

from quantab_platform.domain.batch import Reject
from quantab_platform.store import tables
from quantab_platform.store.events import rejects
from tests.support.data import START, add_events, add_exposures

DAY = timedelta(days=1)


def everything(store):
    """Every stored value as bytes, the blocks' blobs included."""
    with store.read() as connection:
        rows = [
            row for table in tables.metadata.tables.values() for row in connection.execute(table.select())
        ]
    return b"".join(
        value if isinstance(value, bytes) else str(value).encode() for row in rows for value in row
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
        stored += b"".join(path.read_bytes() for path in store.path.parent.iterdir())
    assert [
        text
        for text in (b"person-1", b"cookie-1,", b"/before-login", b"/replaced", b"/private")
        if text in stored
    ] == []
    assert b"/public" in stored
    assert b"cookie-10" in stored
    assert ids(store) == {"person-2"}
    assert platform.db.check().ok


def test_a_shared_device_does_not_take_the_other_user_with_it(platform, store):
    add_events(store, "load", ["first", "second"], [1, 2], anonymous="kiosk")
    assert [event["user_id"] for event in platform.users.export("kiosk").events] == [None, None]
    assert platform.users.erase("first").shared_ids == ["kiosk"]
    assert [event["value"] for event in platform.users.export("second").events] == [2]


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
