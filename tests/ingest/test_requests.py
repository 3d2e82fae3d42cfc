import json
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantab_platform.domain.times import parse_time, to_us
from quantab_platform.ingest import fields
from quantab_platform.ingest.requests import clock_skew_us, parse_rows
from quantab_platform.ingest.validator import FIELDS
from quantab_platform.ingest.writing import RowCounts, save
from tests.ingest.stored import NOW, stored

NOW_US = to_us(NOW)
TIME = "2026-03-04T09:30:00Z"
TIME_US = to_us(parse_time(TIME))
EVENT = {"user_id": "u1", "metric": "lcp", "value": 1200, "timestamp": TIME}
HOUR_US = 3_600_000_000


def check(*rows, kind="events", **options):
    options = {"received_us": NOW_US, **options}
    return parse_rows(kind, rows, source="test", dimensions=("page", "device"), **options)[0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"user_id": None}, "user_id is missing"),
        ({"user_id": "  "}, "user_id is missing"),
        ({"user_id": True}, "user_id is not text"),
        ({"user_id": ["a"]}, "user_id is not text"),
        ({"user_id": 1.2345678901234567e19}, "cannot be kept exactly"),
        ({"user_id": "1.23457E+18"}, "rounded by a spreadsheet"),
        ({"user_id": "a\0b"}, "not plain text"),
        ({"user_id": "\ud800"}, "not plain text"),
        ({"user_id": "x" * 201}, "longer than 200"),
        ({"event_id": "x" * 201}, "longer than 200"),
        ({"metric": "a\x1b[2Jb"}, "control character"),
        ({"metric": ""}, "metric is missing"),
        ({"device": "x" * 1001}, "longer than 1,000"),
        ({"value": None}, "value is missing"),
        ({"value": "slow"}, "not a number"),
        ({"value": {"ms": 3}}, "not a number"),
        ({"value": math.nan}, "not a number"),
        ({"value": -math.inf}, "infinite"),
        ({"value": 10**4000}, "too large"),
        ({"timestamp": "yesterday"}, "not a time"),
        ({"timestamp": "1.79772E+12"}, "was rounded"),
        ({"timestamp": False}, "not a time"),
        ({"timestamp": 0}, "before 1980"),
        ({"timestamp": "2027-01-14T00:00:00Z"}, "in the future"),
    ],
)
def test_a_bad_row_is_rejected_with_its_reason_and_the_others_stay(change, reason):
    checked = check(EVENT, EVENT | change, EVENT)

    (reject,) = checked.rejects
    assert reject.line == 1
    assert reason in reject.reason
    assert len(checked.events) == 2


def test_booleans_are_variants_and_values():
    pairs = [(True, False), (False, True), ("b", "TRUE"), ("b", " false")]

    checked = check(
        *(
            EVENT | {"metric": "paid", "experiment": "e", "variant": name, "value": value}
            for name, value in pairs
        )
    )

    assert checked.exposures.labels["variant"] == ["true", "false", "b", "b"]
    assert checked.events.values == [0, 1, 1, 0]


@pytest.mark.parametrize(
    "time",
    [
        TIME,
        "2026-03-04 09:30",
        "2026-03-04T11:30:00+02:00",
        TIME_US / 1e6,
        str(TIME_US // 1000),
        TIME_US // 10**6,
        TIME_US // 1000,
        TIME_US,
        TIME_US * 1000,
    ],
)
def test_one_time_in_any_spelling_gives_one_identity(time):
    batch = check(EVENT | {"timestamp": time, "value": "1200.0"}).events

    assert batch.times_us == [TIME_US]
    assert batch.identities == check(EVENT).events.identities


def test_ids_are_text():
    ids = ["007", 7, 7.0, "NA", "nullable", " x "]

    assert check(*(EVENT | {"user_id": each} for each in ids)).events.user_ids == [
        "007",
        "7",
        "7",
        "NA",
        "nullable",
        "x",
    ]


def test_equal_rows_are_numbered_in_their_request():
    first, _, second = check(EVENT, EVENT | {"user_id": "u2"}, EVENT).events.identities

    assert first != second
    assert check(EVENT).events.identities == [first]


def test_a_placeholder_is_no_event_id():
    rows = [EVENT | {"event_id": "undefined", "value": value} for value in (1, 2)]

    assert len(set(check(*rows).events.identities)) == 2


def test_rows_without_a_time_happen_now_and_never_coincide():
    first, second = (check(EVENT | {"timestamp": None}, skew_us=HOUR_US).events for _ in range(2))

    assert first.times_us == [NOW_US]
    assert first.identities != second.identities


def test_only_listed_dimensions_reach_the_store_or_the_rejects():
    row = EVENT | {"page": "/reset?email=a@example.com#top", "device": True, "email": "a@example.com"}

    checked, ignored = parse_rows(
        "events",
        [row, row | {"value": {"to": "a@example.com"}}, "a@example.com"],
        source="test",
        received_us=NOW_US,
        dimensions=("page", "device"),
    )

    assert checked.events.labels == {"page": ["/reset"], "device": ["true"]}
    assert ignored == ["email"]
    assert json.loads(checked.rejects[0].content)["page"] == "/reset"
    assert "example.com" not in repr(checked)


def test_an_event_with_a_variant_records_the_exposure_even_without_a_value():
    flat = EVENT | {"experiment": "lazy", "variant": "b"}

    checked = check(flat, flat | {"user_id": "u2", "value": None}, EVENT, flat | {"timestamp": "never"})

    assert checked.exposures.user_ids == ["u1", "u2"]
    assert checked.exposures.identities[0] == check(flat, kind="exposures").exposures.identities[0]
    assert [reject.line for reject in checked.rejects] == [1, 3]


def test_only_a_large_skew_is_corrected_and_identity_ignores_it():
    assert clock_skew_us((NOW_US - 20_000_000) // 1000, NOW_US) == 0
    assert clock_skew_us("nonsense", NOW_US) == 0
    ahead_us = NOW_US + 336 * HOUR_US
    row = EVENT | {"timestamp": ahead_us - 5}

    first = check(row, skew_us=clock_skew_us(ahead_us, NOW_US)).events
    retry = check(row, skew_us=clock_skew_us(ahead_us, NOW_US + 9), received_us=NOW_US + 9).events

    assert first.times_us == [NOW_US - 5]
    assert first.identities == retry.identities


def test_parts_saved_together_get_their_own_counts(platform):
    exposure = {"anonymous_id": "a1", "experiment": "lazy", "variant": "b", "timestamp": TIME}
    parts = [
        check(EVENT, 5),
        check(exposure, kind="exposures"),
        check(EVENT, EVENT | exposure | {"value": 3, "page": "/"}),
        check(),
    ]

    with platform.store.write() as commit:
        counts = save(commit, parts)

    assert [count.accepted + count.duplicates for count in counts] == [1, 1, 2, 0]
    assert sum(counts, RowCounts()) == RowCounts(accepted=3, duplicates=1, rejected=1, exposures=1)
    assert {(row["value"], row.get("page")) for row in stored(platform)} == {(1200, None), (3, "/")}


CELLS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(exclude_categories=()), max_size=6)
    | st.sampled_from([TIME, TIME_US, "9999-12-31T23:59-23:00", "1e99", " a", "a |b", "/?q", "1E+15", "NA"]),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=2,
)


@given(
    st.sampled_from(list(FIELDS)),
    st.lists(st.dictionaries(st.sampled_from([*FIELDS["events"], "page"]), CELLS, max_size=3), max_size=4),
)
def test_any_row_is_either_storable_or_rejected(kind, changes):
    rows = [EVENT | {"experiment": "lazy", "variant": "b"} | change for change in changes]

    checked = check(*rows, kind=kind)

    batch = getattr(checked, kind)
    assert len(batch or ()) + len(checked.rejects) == len(rows)
    for reject in checked.rejects:
        json.loads(reject.content, parse_constant=pytest.fail)
    if batch:
        texts = [*batch.names, *batch.user_ids, *batch.identities]
        assert b"\0" not in "".join(filter(None, texts)).encode()
        assert all(map(math.isfinite, batch.values or ()))


TIMES = st.one_of(
    st.from_regex(
        r"20[0-9]{2}-?03-?0[0-9][Tt 1]09(:30(:00([.,][0-9]{1,9})?)?)?e?(Z|z|[+-]10|\+05:30)?", fullmatch=True
    ),
    st.sampled_from([10**9, 10**12, 10**15, 10**18]).flatmap(lambda unit: st.integers(unit // 4, 2 * unit)),
)


@given(st.one_of(st.lists(each, min_size=1, max_size=2) for each in (CELLS, TIMES)))
def test_a_column_is_read_whole_only_as_each_cell_would_be(cells):
    for rule in (
        fields.ID,
        fields.EVENT_ID,
        fields.NAME,
        fields.VALUE,
        fields.dimension_rule("page"),
        fields.time_rule(NOW_US, 0),
    ):
        assert (read := rule.read_usual(cells)) is None or repr(read) == repr(list(map(rule.read, cells)))


def test_requests_need_no_table_library():
    code = "import sys, quantab_platform.ingest.requests; sys.exit('duckdb' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
