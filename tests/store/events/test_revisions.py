"""Which rows are versions of one event: across a login, and when an event id is used again."""

import itertools
from datetime import timedelta

import numpy as np
import pytest

from quantab_platform.store.imports import imports
from quantab_platform.store.imports.undo import undo
from tests.support.collector import stored
from tests.support.data import START, add_events

SECOND, DAY = timedelta(seconds=1), timedelta(days=1)


def send(store, *rows, metric="inp", **options):
    """Rows are (user id, anonymous id, time after START, value), and all have one event id."""
    users, devices, times, values = zip(*rows, strict=True)
    options = {"anonymous": devices, "event_ids": "e" * len(rows), **options}
    return add_events(store, metric, users, values, [START + time for time in times], **options)


def standing(platform, metric="inp"):
    return sorted((row["value"], row["user_id"]) for row in stored(platform) if row["name"] == metric)


@pytest.mark.parametrize("together", [False, True])
def test_an_event_revised_across_a_login_counts_once_in_any_order(platform, store, together):
    versions = [(None, "phone", 0 * SECOND, 1), ("ann", "phone", SECOND, 2), ("ann", "phone", 2 * SECOND, 3)]
    for metric, order in zip("abcdef", itertools.permutations(versions), strict=True):
        for _retry in range(2):
            for batch in [order] if together else zip(order):
                send(store, *batch, metric=metric)
            assert standing(platform, metric) == [(3, "ann")]
    assert platform.db.check().ok


def test_at_one_time_the_version_from_after_the_login_stands(platform, store):
    tied = [("ann", "phone", SECOND, 2), (None, "phone", SECOND, 1)]
    for metric, batches in zip("abcd", (zip(tied), zip(tied[::-1]), [tied], [tied[::-1]]), strict=True):
        for batch in batches:
            send(store, *batch, metric=metric)
        assert standing(platform, metric) == [(2, "ann")]


def test_a_revision_after_a_logout_stays_the_users(platform, store):
    send(store, ("ann", "phone", 0 * SECOND, 1))
    assert send(store, (None, "phone", SECOND, 2)) + send(store, (None, "phone", SECOND, 2)) == [
        "accepted",
        "duplicate",
    ]
    send(store, ("ann", "phone", 0 * SECOND, 1), (None, "phone", SECOND, 2), metric="together")
    assert standing(platform) == standing(platform, "together") == [(2, "ann")]


def test_other_people_with_the_same_event_id_are_not_revised(platform, store):
    send(store, ("ann", "kiosk", 0 * SECOND, 1), ("42", None, 0 * SECOND, 2))
    send(store, ("bob", "kiosk", SECOND, 3), (None, "42", SECOND, 4))
    assert standing(platform) == [(1, "ann"), (2, "42"), (3, "bob"), (4, None)]


def test_undoing_a_revision_across_a_login_restores_the_first_report(platform, store):
    send(store, (None, "phone", 0 * SECOND, 1))
    with store.write() as commit:
        file = imports.begin(commit, "events", "file", "file").id
    send(store, ("ann", "phone", SECOND, 2), import_id=file)
    assert undo(store, file).restored == 1
    assert standing(platform) == [(1, None)]


def test_retention_keeps_the_id_of_a_user_whose_row_lies_under_their_device(platform, store, clock, tmp_path):
    send(store, ("ann", "phone", -90 * DAY, 1), metric="old")
    send(store, (None, "phone", 0 * SECOND, 1))
    send(store, ("ann", "phone", SECOND, 2))
    (tmp_path / "settings.toml").write_text('[store]\nretention = "30d"\n')
    platform.apply(tmp_path / "settings.toml")
    assert platform.db.prune().events == 1
    assert standing(platform) == [(2, "ann")]
    assert platform.users.erase("ann").events == 1


def test_an_event_id_used_again_months_later_is_another_event(platform, store):
    rng = np.random.default_rng(1)
    rows = [
        ("ann", None, -month * 61 * DAY + hour * DAY / 24, 10 * month + hour)
        for month in range(4)
        for hour in range(3)
    ]
    for metric in "abcde":
        for _retry in range(2):
            for part in np.array_split(rng.permutation(len(rows)), rng.integers(1, 7)):
                send(store, *(rows[row] for row in part), metric=metric)
            assert standing(platform, metric) == [(value, "ann") for value in (2, 12, 22, 32)]
    assert {event["event_id"] for event in platform.users.export("ann").events} == {"e"}
    assert platform.db.check().ok
