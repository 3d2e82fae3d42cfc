import itertools
from datetime import timedelta

import numpy as np
import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from quantab_platform.domain.batch import Batch
from quantab_platform.domain.times import DAY_US
from quantab_platform.store import tables
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import Columns, Labels
from quantab_platform.store.database import commit_number
from quantab_platform.store.events import rows, streams, write
from quantab_platform.store.imports import imports
from quantab_platform.store.imports.undo import undo
from tests.support.data import START, add_events

LATER = START + timedelta(seconds=1)


def standing(store, as_of=None):
    """The values of `load`, which the blocks and the rows must agree on."""
    with store.read() as connection:
        stream = streams.find(connection, "events", "load")
        from_rows = sorted(
            v for part in rows.scan_as_of(connection, stream, as_of or 2**62) for v in part.amounts
        )
        if as_of is None:
            assert sorted(v for part in blocks.scan(connection, stream.id) for v in part.amounts) == from_rows
            assert stream.rows == len(from_rows)
    return from_rows


def load(store, name, users, values, times=START, event_ids=None):
    with store.write() as commit:
        record = imports.begin(commit, "events", name, name)
    add_events(
        store, "load", users, values, times, event_ids=event_ids or ["e"] * len(users), import_id=record.id
    )
    with store.write() as commit:
        imports.finish(commit, record.id)
    return record.id


def test_latest_revision_stands_in_any_order_of_arrival(store):
    revisions = [(START, 10), (LATER, 30), (LATER + timedelta(days=2), 20)]
    for user, order in enumerate(itertools.permutations(revisions)):
        for time, value in order:
            add_events(store, "load", [user], value, time, event_ids=["e"])
        times, values = zip(*order, strict=True)
        add_events(store, "load", [100 + user] * 3, values, times, event_ids="eee")
    assert standing(store) == [20] * 12


def test_arrival_breaks_a_tie(store):
    assert add_events(store, "load", [1, 1], [5, 6], event_ids="ee") == ["duplicate", "accepted"]
    assert add_events(store, "load", [1], 4, event_ids="e") == ["accepted"]
    assert add_events(store, "load", [1], 4, event_ids="e") == ["duplicate"]
    assert standing(store) == [4]


def test_a_retry_with_another_clock_correction_is_a_duplicate(store):
    def send(skew):
        batch = Batch(
            kind="events",
            names=["load"],
            user_ids=["a"],
            identities=["e"],
            times_us=[5 + skew],
            skews_us=[skew],
            values=[1.0],
        )
        with store.write() as commit:
            return write.write(commit, batch)

    assert send(10**9) + send(10**9 + 7) == ["accepted", "duplicate"]


def test_rows_are_open_to_plain_sql(store):
    add_events(store, "load", ["007", "7"], [1.5, 2.5], device=["mobile", None])
    query = (
        "SELECT external_id, value, dimensions FROM quantab_events JOIN quantab_users USING (user_key) "
        "ORDER BY value"
    )
    with store.read() as connection:
        assert connection.execute(sa.text(query)).all() == [
            ("007", 1.5, '{"device":"mobile"}'),
            ("7", 2.5, None),
        ]


def test_a_failed_commit_leaves_nothing(store):
    add_events(store, "load", [1], 1)
    batch = Batch(kind="events", names=["load"], user_ids=["a"], identities=["e"], times_us=[5], values=[2.0])

    def interrupted():
        with store.write() as commit:
            write.write(commit, batch)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert standing(store) == [1]


def test_a_snapshot_does_not_see_later_commits(store):
    add_events(store, "load", [1], 1)
    with store.read() as connection:
        seen = commit_number(connection)
        add_events(store, "load", [2], 2)
        assert commit_number(connection) == seen
        assert connection.scalar(sa.select(sa.func.count()).select_from(tables.events)) == 1


def test_history_gives_the_rows_as_they_stood(store):
    first = load(store, "first", [1, 2], [1, 2])
    with store.read() as connection:
        then = commit_number(connection)
    load(store, "second", [2, 3], [20, 30], LATER)
    undo(store, first)
    assert standing(store) == [20, 30]
    assert standing(store, as_of=then) == [1, 2]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_undo_leaves_what_the_other_imports_would_have_given(store, order):
    files = [
        {1: (START, 1), 2: (START, 2)},
        {2: (START, 2), 3: (LATER, 30)},
        {1: (LATER, 10), 2: (LATER, 20), 3: (START, 3)},
    ]
    ids = [
        load(store, f"file{i}", list(f), [v for _, v in f.values()], [t for t, _ in f.values()])
        for i, f in enumerate(files)
    ]
    left = set(range(3))
    for gone in order:
        undo(store, ids[gone])
        left.remove(gone)
        expected = [
            max(files[i][user] for i in left if user in files[i])[1]
            for user in {u for i in left for u in files[i]}
        ]
        assert standing(store) == sorted(expected)


def test_undo_keeps_a_row_that_a_request_also_brought(store):
    import_id = load(store, "file", [1, 2], [1, 2])
    add_events(store, "load", [2], 2, event_ids="e")
    assert undo(store, import_id).to_dict() == {
        "import_id": import_id,
        "removed": 1,
        "restored": 0,
        "kept": 1,
    }
    assert standing(store) == [2]


def test_tiny_batches_and_revisions_keep_the_blocks_few(store, monkeypatch):
    monkeypatch.setattr(blocks, "SPILL_ROWS", 100)
    monkeypatch.setattr(blocks, "MIN_RETRACTIONS", 5)
    rng, expected = np.random.default_rng(1), {}
    for value in range(300):
        user, time = int(rng.integers(200)), int(rng.integers(3 * DAY_US))
        add_events(store, "load", [user], value, time, event_ids="e")
        expected[user] = max(expected.get(user, (0, 0)), (time, value))
    assert standing(store) == sorted(value for _, value in expected.values())
    with store.read() as connection:
        assert connection.scalar(sa.select(sa.func.count()).select_from(tables.blocks)) < 40


def test_a_scan_skips_days_outside_its_window(store, monkeypatch):
    monkeypatch.setattr(blocks, "SPILL_ROWS", 10)
    add_events(store, "load", range(30), range(30), np.arange(30) * DAY_US)
    with store.read() as connection:
        parts = blocks.scan(connection, 1, start_us=10 * DAY_US, end_us=12 * DAY_US)
        assert [value for part in parts for value in part.amounts] == [10, 11]


row = st.tuples(
    st.integers(0, 2**40),
    st.integers(-(2**55), 2**55) | st.integers(0, 10**6).map(lambda n: n * 1000),
    st.floats(allow_nan=False, allow_infinity=False) | st.integers(-5, 70_000).map(float),
    st.none() | st.text(max_size=3),
)


@given(st.lists(row, min_size=1, max_size=6))
def test_columns_survive_packing(found):
    users, times, amounts, pages = map(list, zip(*found, strict=True))
    packed = Columns(
        users=np.array(users),
        times=np.array(times),
        amounts=np.array(amounts),
        labels={"page": Labels.of(pages)},
    ).pack()
    back = Columns.unpack(packed)
    assert (back.users.tolist(), back.times.tolist(), back.amounts.tolist()) == (users, times, amounts)
    assert [back.labels["page"].names[code] for code in back.labels["page"].codes] == pages
