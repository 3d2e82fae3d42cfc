"""A faulty row costs only itself, and is reported at its true line."""

import csv
import io
import json

import duckdb
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from quantab_platform.domain.times import to_us
from quantab_platform.errors import InputError
from quantab_platform.ingest.files.dates import read_time_us
from quantab_platform.ingest.files.readers import delimited
from quantab_platform.ingest.files.spellings import with_standard_times
from quantab_platform.ingest.requests import parse_rows
from tests.ingest.files.test_forms import FORMS, HEADER, workbook
from tests.ingest.stored import NOW

MESSY = """March export

user_id,metric,value,timestamp,email
u1,lcp,1,2026-03-04,"two
lines"
u2,lcp,slow,2026-03-04,a@example.com

u3,lcp,3,2026-03-04,a@example.com,extra
"u4,lcp,4,2026-03-04,a@example.com
u5,lcp,5,2026-03-04,"quoted"
u6,lcp,6
u7,lcp,inf,2026-03-04,
u8,lcp,8,2027-03-04,
u\0,lcp,9,2026-03-04,
u9,lcp,9,1970-01-01 00:28:20,
,,,,a@example.com
u10,lcp,10,2026-03-04
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_lines_of_a_messy_csv(load, newline):
    loaded = load(MESSY.replace("\n", newline))

    assert loaded.column("user_id") == ["u1", "u10", "u5"]
    assert loaded.faults == {
        6: "value 'slow' is not a number",
        8: "the row has 6 fields, but the header has 5",
        9: "a quotation mark is never closed",
        11: "timestamp is missing",
        12: "value 'inf' is infinite or too large",
        13: "timestamp is more than 24 hours in the future",
        14: "user_id is not plain text in the expected encoding",
        15: "timestamp '1970-01-01 00:28:20' is before 1980",
        16: "user_id is missing",
    }
    assert "example.com" not in repr(loaded.rejects)
    kept = {"user_id": "u2", "metric": "lcp", "value": "slow", "timestamp": "2026-03-04T00:00:00Z"}
    assert (loaded.rejects[0].user_id, json.loads(loaded.rejects[0].content)) == ("u2", kept)


def test_lines_of_a_regular_csv(load):
    loaded = load("Title\nuser_id,value,timestamp\nz,,2026-03-04\nb,1,2026-03-04\na,1,soon\n", metric="lcp")

    assert list(loaded.faults) == [3, 5]


def test_bytes_that_the_encoding_cannot_read_reject_only_their_row(load):
    content = b"user_id,value,timestamp,note\na\xff,1,2026-03-04,\nb,1,2026-03-04,\xff\n"

    loaded = load(content, metric="lcp", encoding="utf-8")

    assert (list(loaded.faults), loaded.column("user_id")) == ([2], ["b"])


def test_lines_of_json(load):
    good = {"user_id": 7, "metric": "lcp", "value": 2, "timestamp": "2026-03-04"}
    rows = [good, good | {"value": True}, good | {"user_id": False}, [good], good | {"user_id": "\ud800"}]
    lines = [*map(json.dumps, rows), "", '{"email": "a@example.com"', "[" * 5000]

    loaded = load("\n".join(lines))

    assert (list(loaded.faults), loaded.column("user_id")) == ([2, 3, 4, 5, 7, 8], ["7"])
    assert loaded.faults[3].startswith("user_id is nested data, a boolean")
    assert "example.com" not in repr(loaded.rejects)
    assert list(load(json.dumps(rows[:3], indent=1)).faults) == [8, 14]
    assert list(load(json.dumps(rows[:3])).faults) == [2, 3]


def test_a_json_array_longer_than_the_buffer(load):
    row = {"user_id": "u", "metric": "lcp", "value": 1, "timestamp": "2026-03-04", "note": "x" * 9_999}

    loaded = load("[\n" + ",\n".join(map(json.dumps, [row] * 450 + [row | {"value": None}])) + "]")

    assert (loaded.report.accepted, list(loaded.faults)) == (450, [452])


def test_lines_of_a_sheet(load):
    rows = [[], ["Title"], HEADER[:4], [1001, "lcp", 2, "2026-03-04"], [], [1002, "lcp", True, "2026-03-04"]]

    loaded = load(workbook({"data": rows}))

    assert (list(loaded.faults), loaded.column("user_id")) == ([6], ["1001"])


def test_parquet_ids_that_became_floats(load, tmp_path):
    duckdb.connect().execute(
        "COPY (SELECT unnest([7, 'nan', 1e18]::DOUBLE[]) AS user_id, 1.1::FLOAT AS value, "
        f"DATE '2026-03-04' AS timestamp) TO '{tmp_path}/in.parquet'"
    )

    loaded = load(tmp_path / "in.parquet", metric="lcp")

    assert (list(loaded.faults), loaded.column("user_id"), loaded.column("value")) == ([2, 3], ["7"], [1.1])


ROW = st.fixed_dictionaries(
    {
        "user_id": st.sampled_from(["a", " a", "b\n", 'c"d', "é", "", "007"]),
        "anonymous_id": st.sampled_from(["", "a", "x"]),
        "metric": st.sampled_from(["lcp", "lcp ", "inp", ""]),
        "value": st.sampled_from([0.0, -0.0, 0.1, "1e3", 1000, "fast"]),
        "timestamp": st.sampled_from(
            ["2026-03-04T01:00:00+01:00", "2026-03-04", 1772582400, 1772582400.123, "x"]
        ),
        "event_id": st.sampled_from(["", "", "NULL", "e1", "e2"]),
    }
)


@settings(max_examples=25, phases=[Phase.generate])
@given(rows=st.lists(ROW, min_size=1, max_size=12))
def test_a_file_and_a_request_give_the_same_identities(load, monkeypatch, rows):
    monkeypatch.setattr("quantab_platform.ingest.files.workspace.CHUNK_ROWS", 3)
    rows, out = rows * 2, io.StringIO()
    csv.writer(out).writerows([rows[0], *(map(row.get, rows[0]) for row in rows)])
    checked, _ = parse_rows("events", rows, source="", received_us=to_us(NOW), dimensions=())
    batch = checked.events
    users = (
        [user or other for user, other in zip(batch.user_ids, batch.anonymous_ids, strict=True)]
        if batch
        else []
    )
    expected = set(zip(batch.names, users, batch.identities, strict=True)) if batch else set()

    for content in (out.getvalue(), "\n".join(map(json.dumps, rows))):
        loaded = load(content)
        assert {
            (e["metric"], e.get("user_id") or e["anonymous_id"], e["event_id"]) for e in loaded.events
        } == expected
        assert [reject.reason for reject in loaded.rejects] == [reject.reason for reject in checked.rejects]


@settings(max_examples=25, phases=[Phase.generate])
@given(cells=st.lists(st.text('a ",\n\r\t\\#', max_size=4), min_size=1, max_size=3))
def test_both_csv_parsers_agree(load, monkeypatch, cells):
    content = "page,user_id,value,timestamp,os\n" + "".join(
        f"{cell},u,1,2026-03-04,{cell}\n" for cell in cells
    )

    either = load(content, metric="lcp")
    with monkeypatch.context() as patch:
        patch.setattr(delimited, "_load_regular", lambda *arguments: False)
        python = load(content, metric="lcp")

    assert (either.events, either.faults) == (python.events, python.faults)


def test_ids_that_resemble_a_header_or_a_rule_need_no_slow_parser(load, monkeypatch):
    monkeypatch.delattr(delimited, "load_records")

    loaded = load("user,value,timestamp\nuser-1,1,2026-03-04\n--x7_Qa,2,2026-03-04\n", metric="lcp")

    assert loaded.column("user_id") == ["--x7_Qa", "user-1"]


@settings(max_examples=60)
@given(
    st.from_regex(
        r"20[0-3]\d-0[1-9]-[012]\d[T ][01]\d:[0-5]\d:[0-5]\d(\.\d{1,9})?(Z| UTC|[+-][01]\d(:?[03]0)?)?",
        fullmatch=True,
        alphabet=st.characters(codec="ascii"),
    )
    | st.from_regex(r"1[0-9]{9}(\.[0-9]{1,6}|[0-9]{3}|[0-9]{6}|[0-9]{9})?", fullmatch=True)
)
def test_sql_and_python_read_a_standard_time_alike(text):
    ((_, in_sql),) = duckdb.sql(with_standard_times(f"SELECT '{text}' AS timestamp")).fetchall()

    assert in_sql == read_time_us(text, "dmy")


@given(st.text("0123456789:/-.,+ TZapm²٣", max_size=24), st.sampled_from(["dmy", "mdy", "ymd"]))
def test_any_text_is_a_time_or_none(text, order):
    assert isinstance(read_time_us(text, order), int | None)


@settings(max_examples=60, phases=[Phase.generate])
@given(
    form=st.sampled_from(
        ["clean", "german thousands", "utf-16", "month first", "json lines", "json array", "gzip", "xlsx"]
    ),
    edits=st.lists(
        st.tuples(
            st.floats(0, 1),
            st.integers(0, 9),
            st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b"{", b"\0"]),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_a_damaged_file_is_loaded_or_refused_and_never_crashes(load, form, edits):
    content = bytearray(FORMS[form].encode() if isinstance(FORMS[form], str) else FORMS[form])
    for share, length, inserted in edits:
        at = int(share * len(content))
        content[at : at + length] = inserted

    try:
        loaded = load(bytes(content))
    except InputError:
        return
    assert (len(loaded.events), len(loaded.rejects)) == (loaded.report.accepted, loaded.report.rejected)
