"""A store in which release 0.1.0 confused ids gives each row to the right person once it is upgraded."""

import pytest

from quantab_platform import Platform, QuantabError
from tests.releases import pinned
from tests.releases.release_0_1_0 import FOLDER, NOW, REVISION
from tests.support.collector import stored
from tests.support.data import add_events, values_of

IDS = FOLDER.with_name("0.1.0-ids")


@pytest.fixture
def upgraded(database_url):
    pinned.load(database_url, IDS / "store", REVISION)
    with Platform(database_url, clock=lambda: NOW) as platform:
        platform.db.upgrade()
        yield platform
        assert platform.db.check().ok


def findings(platform, key):
    (result,) = platform.analyze(key).results
    return [(arm.users, arm.events, arm.estimate) for arm in (result.control, result.treatment)]


def test_it_holds_and_analyses_what_a_new_store_would(upgraded, tmp_path):
    with Platform(f"sqlite:///{tmp_path}/new.db", clock=lambda: NOW) as new:
        for key, id_column in (("people", "user_id"), ("devices", "anonymous_id")):
            new.experiments.create(key, ["control", "treatment"], [f"{key}:mean"], id=id_column)
        new.ingest.events(IDS / "rows.csv")
        new.users.erase("gone")
        new.users.erase("77")
        # A new store rejects the row whose only id is NULL. Here it stays, as nobody's.
        (unowned,) = [row for row in stored(upgraded) if not (row["user_id"] or row["anonymous_id"])]
        assert unowned["value"] == 9000
        assert sorted(map(str, stored(upgraded))) == sorted(map(str, [*stored(new), unowned]))
        for key in ("people", "devices"):
            assert findings(upgraded, key) == findings(new, key)
    assert findings(upgraded, "people")[0] == (3, 3, (100 + 300 + 500) / 3)


def test_a_text_that_was_both_kinds_of_id_is_two_people(upgraded):
    with pytest.raises(QuantabError, match="--id anonymous_id"):
        upgraded.users.erase("42")
    assert values_of(upgraded, "42", id="anonymous_id") == [50, 51, 52, 200]
    assert upgraded.users.erase("7", id="user_id").history == 0
    assert (values_of(upgraded, "42", id="user_id"), values_of(upgraded, "7", id="anonymous_id")) == (
        [100],
        [80],
    )


def test_the_visitors_behind_null_are_separate_people(upgraded):
    assert upgraded.users.erase("v1").events == 2
    assert [values_of(upgraded, user) for user in ("v2", "v3", "v4", "ann", "NA")] == [
        [20],
        [30],
        [40],
        [60],
        [300],
    ]
    assert len(upgraded.users.export("v2").rejects) == 1


def test_erased_ids_stay_erased_as_either_kind_and_in_either_spelling(upgraded):
    ids = ["gone", "gone-phone", "77"]
    assert add_events(upgraded.store, "people", ids, 1) == ["erased"] * 3
    assert add_events(upgraded.store, "people", None, 1, anonymous=ids) == ["erased"] * 3


def test_loading_the_file_again_adds_no_event(upgraded):
    before = stored(upgraded)
    assert upgraded.ingest.events(IDS / "rows.csv").accepted == 0
    assert stored(upgraded) == before
    assert values_of(upgraded, "1001.0") == [1, 400, 410, 420]
