"""Ids that stand for nobody or went through a float, and reused event ids, by each way in."""

import json

import duckdb
import openpyxl
import pytest

from quantab_platform.domain.ids import NOBODY
from quantab_platform.ingest import fields
from quantab_platform.ingest.files.options import ReadOptions
from quantab_platform.ingest.files.samples import read_samples
from tests.support.collector import open_site, stored
from tests.support.ids import EXACT, ROUNDED

TIME = "2026-03-04T09:30:00Z"
HEADER = "user_id,anonymous_id,metric,value,timestamp,event_id\n"


def compared(tmp_path, rows):
    path = tmp_path / "compared.csv"
    path.write_text(
        "user_id,anonymous_id,value,timestamp,event_id,variant\n" + "".join(f"{row},a\n" for row in rows)
    )
    sample = read_samples(path, ReadOptions()).by_variant["a"]
    return len(set(sample.users.tolist())), sorted(sample.values.tolist())


@pytest.mark.parametrize(("given", "meant"), EXACT.items())
def test_an_id_is_read_as_it_was_before_any_float(given, meant):
    assert fields.ID.read(given) == fields.EVENT_ID.read(given) == meant
    assert fields.ID.read_usual(["a", given, None]) in (None, ["a", meant, None])


@pytest.mark.parametrize("given", ROUNDED)
def test_an_id_that_lost_digits_is_refused(given):
    assert fields.ID.read_usual(["a", given]) is None
    with pytest.raises(fields.UnreadableError, match="as text"):
        fields.ID.read(given)


def test_nobody_is_no_id_in_a_file_a_request_or_a_segment_message(database_url, tmp_path):
    words = sorted({*NOBODY, "NA"})
    path = tmp_path / "rows.csv"
    path.write_text(HEADER + "".join(f"{word},file-{n},lcp,1,{TIME},\n" for n, word in enumerate(words)))
    with open_site(database_url) as site:
        site.platform.ingest.events(path)
        site.send(
            *(
                {"user_id": word, "anonymous_id": f"http-{word}", "metric": "lcp", "value": 1}
                for word in words
            )
        )
        track = {"event": "lcp", "properties": {"value": 1}}
        site.post(
            {"batch": [{"userId": f"user-{word}", "anonymousId": word, **track} for word in words]},
            "/v1/batch",
        )
        rows = stored(site.platform)
        assert len(rows) == 3 * len(words)
        assert all(bool(row["user_id"]) != bool(row["anonymous_id"]) for row in rows)
        assert site.platform.users.erase("file-0").events == 1
        receipt = site.send({"user_id": "NULL", "metric": "lcp", "value": 1})
        assert "'NULL' stands for nobody" in receipt["errors"][0]["reason"]


def test_events_with_a_placeholder_id_and_no_time_are_not_merged(database_url):
    with open_site(database_url) as site:
        for _ in range(2):
            site.send({"user_id": "ann", "metric": "lcp", "value": 1, "event_id": "null"})
        assert site.values() == [1, 1]


def test_equal_rows_of_visitors_behind_null_are_all_kept(load):
    # Enough of them to fill more than one commit.
    rows = "".join(f"NULL,v{n % 10_500},order,1,{TIME},\n" for n in range(21_000))
    assert load(HEADER + rows).report.accepted == 21_000


def test_floats_give_the_same_ids_in_every_format(load, tmp_path):
    ids = [1001.0, 1.4e18]
    rows = [{"user_id": user, "metric": "lcp", "value": 1, "timestamp": TIME} for user in ids]
    lines = tmp_path / "rows.jsonl"
    lines.write_text("".join(json.dumps(row) + "\n" for row in rows))
    duckdb.sql(f"COPY (FROM '{lines}') TO '{tmp_path}/rows.parquet'")
    book = openpyxl.Workbook()
    for row in (list(rows[0]), *(list(row.values()) for row in rows), [1234567890123450, "lcp", 1, TIME]):
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")
    text = HEADER + "".join(f"{user},,lcp,1,{TIME},\n" for user in ids)

    for content in (text, lines, tmp_path / "rows.parquet", tmp_path / "rows.xlsx"):
        loaded = load(content)
        assert loaded.column("user_id") == ["1001"]
        assert loaded.faults
        assert all(reason.endswith("as text") for reason in loaded.faults.values())


def test_compare_tells_people_apart_as_the_store_does(tmp_path):
    people = ["NULL,v1", "NULL,v2", "NA,v3", "42,", ",42", "1001,", "1001.0,"]
    rows = [f"{ids},{value},{TIME},e" for value, ids in enumerate(people[:-1])]
    assert compared(tmp_path, [*rows, f"{people[-1]},6,{TIME},f"]) == (6, list(range(7)))


def test_compare_counts_a_revision_once_and_a_reused_id_each_time(tmp_path):
    rows = [
        ",phone,1,2026-03-04T09:30:00Z,e",
        "ann,phone,2,2026-03-04T09:30:05Z,e",
        "bob,phone,3,2026-03-04T09:30:09Z,e",
        "ann,phone,4,2026-01-01T00:00:00Z,e",
        "ann,,5,2026-01-01T01:00:00Z,e",
    ]
    assert compared(tmp_path, rows) == (2, [2, 3, 5])
