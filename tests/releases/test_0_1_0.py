"""A store that release 0.1.0 wrote opens whole, and goes on working."""

import hashlib
import re
from datetime import timedelta
from pathlib import Path

import pytest
import sqlalchemy as sa

from quantab_platform import Platform, QuantabError
from quantab_platform.server import create_app
from tests.releases import pinned
from tests.releases.release_0_1_0 import FACTS, FOLDER, NOW, REVISION
from tests.support.collector import call, running
from tests.support.receiver import Receiver

MIGRATIONS = Path(__file__).parents[2] / "migrations" / "versions"
RELEASED = {
    "0001_core.py": "768ae57ed33c5027878ff7e1d75ca3840ef01579d1a533bb036017d0ed0db29b",
    "0002_monitoring.py": "5cf96f1de16f71a3c8512a092ff3cbdc0092500b8b0af234636e232c68194889",
    "0003_keys.py": "38e91d9ae5e43290bd510926d5dbde49797c09b9e00abbc94a8dae8ad5d3ae6a",
}
STORED = {each["command"]: each for each in pinned.read_lines(FOLDER / "stored.jsonl")}
ANALYSES = STORED["results list --limit 1000"]["output"]["analyses"]
# These sentences are worded anew from the present state, so they have a test of their own.
PROBLEMS = STORED["status"]["output"].pop("problems")
KEYS = FACTS["keys"]
# The release took user u9 and visitor u9 for one person.
BOTH_KINDS = "user export u9"
INFERRED = r"results\[\d+\]\.(difference|relative|unadjusted|harm|alpha|p_value|detectable)\b"


@pytest.fixture
def upgraded(quantab, database_url):
    with Platform(database_url, clock=lambda: NOW) as platform:
        yield platform


@pytest.fixture
def collector(upgraded):
    with running(create_app(upgraded)) as url:
        yield url


def send(url, key, origin=None, **fields):
    body = {"events": [{"metric": "lcp", "value": 800, **fields}]}
    return call(url, "/v1/events", body, key=KEYS[key], headers={"Origin": origin} if origin else None)


def test_the_released_revisions_are_unedited():
    texts = {name: (MIGRATIONS / name).read_text("utf-8") for name in RELEASED}

    assert {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()} == RELEASED


def test_the_dump_has_rows_in_every_table_and_loads_as_it_was_taken(database_url, tmp_path):
    pinned.load(database_url, FOLDER / "store", REVISION)
    engine = sa.create_engine(database_url)
    pinned.dump(engine, tmp_path / "again")
    engine.dispose()

    def contents(folder):
        return {path.name: sorted(path.read_bytes().splitlines()) for path in folder.iterdir()}

    assert contents(tmp_path / "again") == contents(FOLDER / "store")
    assert all(len(lines) > 1 for lines in contents(FOLDER / "store").values())


def test_all_that_the_release_showed_is_still_shown(quantab):
    lost = [
        f"{command}: {loss}"
        for command, expected in STORED.items()
        if command != BOTH_KINDS
        for loss in pinned.losses(expected, quantab(command), ignore={"url", "revision"})
    ]

    assert lost == []


def test_what_needed_attention_still_does(upgraded):
    status, (_, *others) = upgraded.status(), PROBLEMS
    unseen = {each["id"] for each in STORED["status"]["output"]["alerts"] if each["state"] == "open"}

    assert len(unseen) == 2
    assert unseen <= {alert for concern in status.concerns for alert in concern.alerts}
    assert set(others) <= set(status.problems)


def test_a_text_that_was_both_kinds_of_id_keeps_all_its_rows(quantab):
    visitor, user = (quantab(f"{BOTH_KINDS} --id {kind}")["output"] for kind in ("anonymous_id", "user_id"))

    assert [event["user_id"] for event in visitor["events"]] == [None]
    for part in ("events", "exposures"):
        assert sorted(map(str, visitor[part] + user[part])) == sorted(
            map(str, STORED[BOTH_KINDS]["output"][part])
        )


def test_every_analysis_opens_and_is_confirmed_by_its_rows(quantab, upgraded, cli):
    for analysis in ANALYSES:
        number = analysis["id"]
        assert list(pinned.losses(analysis, quantab(f"results show {number}")["output"])) == []
        assert analysis["experiment"] in cli("results", "show", number).stdout
        if analysis["experiment"] == "edge-cache":
            with pytest.raises(QuantabError, match="keeps no history"):
                upgraded.results.verify(number)
        else:
            verified = quantab(f"results verify {number}")["output"]
            revised = any("has changed from version" in cause for cause in verified["causes"])
            assert revised or verified["confirmed"], number
            # Only inference may differ: the rows, each arm's estimate and every state are the same.
            assert [each for each in verified["differences"] if not re.match(INFERRED, each["field"])] == []


def test_old_keys_keep_their_rights_and_no_more(collector):
    shop = "https://shop.example.com"

    assert send(collector, "backend", user_id="u1").json()["accepted"] == 1
    assert send(collector, "site", shop, user_id="u2").json()["accepted"] == 1
    assert send(collector, "site", shop, user_id="u2", metric="page_load").json()["rejected"] == 1
    assert send(collector, "site", "https://other.example.com", user_id="u2").status == 403
    assert send(collector, "reader", user_id="u1").status == 403
    assert send(collector, "leaked", user_id="u1").status == 401
    for page in ("/", "/experiments/lazy-images", "/experiments/heavy-hero"):
        assert call(collector, page, key=KEYS["reader"]).status == 200
        assert call(collector, page, key=KEYS["backend"]).status == 403


def test_clients_are_given_the_same_splits(collector):
    assert (
        list(pinned.losses(FACTS["config"], call(collector, "/v1/config", key=KEYS["backend"]).json())) == []
    )


def test_erased_ids_stay_erased(collector, upgraded):
    assert send(collector, "backend", user_id="gone").json()["erased"] == 1
    assert send(collector, "backend", anonymous_id="gone-phone").json()["erased"] == 1
    assert upgraded.users.export("gone").events == upgraded.users.export("gone-phone").events == []


def test_rows_that_were_loaded_before_are_recognised(upgraded, tmp_path):
    again = upgraded.ingest.events(FOLDER / "awkward.csv")
    resumed = upgraded.ingest.events(FOLDER / "interrupted.csv")
    # Another file, so it is the rows that are known and not the file's fingerprint.
    copy = tmp_path / "copy.csv"
    copy.write_bytes((FOLDER / "interrupted.csv").read_bytes() + b"u8,,ttfb,99,2026-03-03T09:00:00Z,,/\n")
    longer = upgraded.ingest.events(copy)

    assert (again.accepted, again.duplicates, again.erased) == (0, 5, 1)
    assert (resumed.files[0].resumed, longer.accepted, longer.duplicates) == (3, 1, 3)
    assert {each.state for each in upgraded.ingest.list()} == {"finished", "undone"}


def test_old_imports_can_be_undone_and_claimed_rows_stay(upgraded):
    imports = {each.source: each.id for each in upgraded.ingest.list()}

    def values(user):
        return [event["value"] for event in upgraded.users.export(user).events]

    upgraded.ingest.undo(imports["overlap.csv"])
    assert (900 in values("u1"), 950 in values("u1"), 7_200_000 in values("u2")) == (True, False, True)
    upgraded.ingest.undo(imports["awkward.csv"])
    # A request had brought one of these two equal rows again.
    assert (values("u3").count(1000.5), 7_200_000 in values("u2"), values("zoë")) == (1, False, [])
    assert upgraded.db.check().ok


def test_more_can_be_written(quantab, upgraded, tmp_path):
    before = upgraded.results.latest("lazy-images")
    differences = upgraded.results.verify(before.id).differences
    rows = tmp_path / "new.csv"
    rows.write_text(f"user_id,variant,value,timestamp\nnewcomer,control,1234,{NOW.isoformat()}\n")
    upgraded.ingest.events(rows, metric="page_load", experiment="lazy-images")
    upgraded.experiments.set("lazy-images", owner="Platform team")
    upgraded.experiments.create("next", {"control": 50, "treatment": 50}, ["page_load:p50"])
    upgraded.keys.create("next")
    after = upgraded.analyze("lazy-images")

    assert after.id > max(analysis["id"] for analysis in ANALYSES)
    assert after.results[0].control.users == before.results[0].control.users + 1
    assert upgraded.results.verify(after.id).confirmed
    assert upgraded.results.verify(before.id).differences == differences
    assert upgraded.users.erase("u1").history == 1
    assert upgraded.db.check().ok


def test_the_monitor_delivers_what_was_owed_and_repeats_no_alert(quantab, database_url, monkeypatch):
    receiver = Receiver().start()
    for name in ("PINNED_TEAM_URL", "PINNED_FLAGS_URL", "PINNED_FLAGS_SECRET"):
        monkeypatch.setenv(name, receiver.url)
    names, *rows = pinned.read_lines(FOLDER / "store" / "quantab_deliveries.jsonl")
    owed = [row[names.index("message_id")] for row in rows if row[names.index("due_us")]]
    try:
        with Platform(database_url, clock=lambda: NOW + timedelta(minutes=10)) as platform:
            # A changed experiment is judged afresh.
            for key in ("lazy-images", "heavy-hero", "new-cdn"):
                platform.experiments.set(key, description="Changed")
            done = platform.monitor.run_once()
    finally:
        receiver.close()

    assert [request.headers["webhook-id"] for request in receiver.accepted()] == owed != []
    assert done.alerts == []
    assert {run.to_dict()["experiment"] for run in done.runs if run.status == "failed"} == {"edge-cache"}


@pytest.mark.parametrize(
    ("found", "lost"),
    [
        ({"a": [1.0 + 1e-12, None], "b": True, "new": 1}, 0),
        ({"a": [1.0001, None], "b": True}, 1),
        ({"a": [1.0], "b": True}, 1),
        ({"a": [1.0, 0], "b": 1}, 2),
        ({}, 2),
    ],
)
def test_only_new_keys_and_last_digits_are_forgiven(found, lost):
    assert len(list(pinned.losses({"a": [1.0, None], "b": True}, found))) == lost
