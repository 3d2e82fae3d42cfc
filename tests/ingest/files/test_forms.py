"""A file as people save it gives the clean file's rows, or a message that names the option to add."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime, timedelta, timezone

import duckdb
import openpyxl
import pytest

from quantab_platform.errors import InputError
from quantab_platform.ingest.files.dates import read_time_us

HEADER = ["user_id", "metric", "value", "timestamp", "country"]
ROWS = [
    ["007", "lcp", 1234.5, datetime(2026, 3, 4, 9, 30, 5, tzinfo=UTC), "España"],
    ["7", "lcp", 987.0, datetime(2026, 3, 14, 0, 5, tzinfo=UTC), "NA"],
    ["Zoë", "lcp", 1234567.25, datetime(2026, 11, 2, 12, 0, 59, tzinfo=UTC), 'a, "b"; c'],
]
SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)


def text(header=HEADER, number=repr, time=datetime.isoformat, **dialect):
    out = io.StringIO()
    rows = [[user, metric, number(value), time(when), country] for user, metric, value, when, country in ROWS]
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return out.getvalue()


def objects():
    return [dict(zip(HEADER, [*row[:3], row[3].isoformat(), row[4]], strict=True)) for row in ROWS]


def workbook(sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([cell.replace(tzinfo=None) if isinstance(cell, datetime) else cell for cell in row])
    book.save(out)
    return out.getvalue()


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def spelt(pattern, hours=0):
    return text(time=lambda when: when.astimezone(timezone(timedelta(hours=hours))).strftime(pattern))


FORMS = {
    "clean": text(),
    "tabs": text(delimiter="\t"),
    "pipes": text(delimiter="|"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "crlf": text(lineterminator="\r\n"),
    "cr": text(lineterminator="\r"),
    "mixed line ends": text().replace("\n", "\r\n", 2),
    "no final newline": text().rstrip(),
    "semicolons and decimal commas": text(delimiter=";", number=lambda value: str(value).replace(".", ",")),
    "thousands": text(number="{:,}".format),
    "german thousands": text(delimiter=";", number=german),
    "french thousands": text(delimiter=";", number=lambda value: german(value).replace(".", "\u202f")),
    "swiss thousands": text(number=lambda value: f"{value:,}".replace(",", "’")),
    "scientific": text(number="{:.10E}".format),
    "bom": text().encode("utf-8-sig"),
    "utf-16": text(delimiter="\t").encode("utf-16"),
    "utf-16 without a bom": text().encode("utf-16-le"),
    "windows-1252": text().encode("cp1252"),
    "header case and spaces": text([" User ID", "METRIC ", "Value (ms)", "timeStamp", "Country"]),
    "padded cells": text(number=" {} ".format).replace(",lcp", " , lcp"),
    "title rows": 'Export of "March,,,,\nMetric,lcp\n\n' + text(),
    "sep line": "sep=;\n" + text(delimiter=";"),
    "empty rows": text().replace("\n", "\n\n,,,,\n  \n"),
    "comments": "# made today\n" + text() + "# 3 rows\n",
    "in a code fence": f"```csv\n{text()}```\n",
    "repeated header": text() + text().partition("\n")[0],
    "trailing separators": text(lineterminator=",\n"),
    "day first": spelt("%d/%m/%Y %H:%M:%S"),
    "month first": spelt("%m/%d/%y %I:%M:%S %p"),
    "dotted": spelt("%d.%m.%Y %H:%M:%S"),
    "month names": spelt("%B %d, %Y, %I:%M:%S %p"),
    "email date": spelt("%a, %d %b %Y %H:%M:%S %z", hours=-5),
    "log date": spelt("%d/%b/%Y:%H:%M:%S %z", hours=2),
    "iso with an offset": spelt("%Y-%m-%dT%H:%M:%S%z", hours=5.5),
    "iso with pm": spelt("%Y-%m-%d %I:%M:%S %p"),
    "iso with a zone name": spelt("%Y-%m-%d %H:%M:%S EST", hours=-5),
    "compact": spelt("%Y%m%d%H%M%S"),
    "date and time apart": spelt("%Y-%m-%d@%H:%M:%S").replace("@", ",").replace("timestamp", "date,time"),
    "epoch seconds": text(time=datetime.timestamp),
    "epoch milliseconds": text(time=lambda when: int(when.timestamp()) * 10**3),
    "epoch microseconds": text(time=lambda when: int(when.timestamp()) * 10**6),
    "epoch nanoseconds": text(time=lambda when: int(when.timestamp()) * 10**9),
    "spreadsheet days": text(time=lambda when: round((when - SPREADSHEET_EPOCH) / timedelta(days=1), 6)),
    "gzip": gzip.compress(text().encode()),
    "json lines": "".join(json.dumps(row) + "\n" for row in objects()),
    "json lines with a bom and nan": "\ufeff"
    + "\r\n\r\n".join(json.dumps(row | {"x": float("nan")}) for row in objects()),
    "json lines with comments": "\n// next\n".join(map(json.dumps, objects())),
    "json keys in two spellings": json.dumps(objects()).replace("user_id", "userId", 1),
    "json array": json.dumps(objects(), indent=2),
    "json request body": json.dumps({"events": objects()}),
    "json objects in a row": "\n".join(json.dumps(row, indent=2) for row in objects()),
    "xlsx": workbook({"data": [HEADER, *ROWS]}),
    "xlsx with notes and margins": workbook(
        {
            "about": [["Made today"]],
            "data": [[], [None, "March"], *([None, *row] for row in (HEADER, [], *ROWS))],
        }
    ),
}


def assert_clean(loaded):
    assert loaded.faults == {}
    found = [[event[name] for name in HEADER] for event in loaded.events]
    assert [[*row[:3], datetime.fromisoformat(row[3]), row[4]] for row in found] == ROWS


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_rows(load, form):
    assert_clean(load(FORMS[form], name="export"))


@pytest.mark.parametrize("time_type", ["TIMESTAMPTZ", "TIMESTAMP", "TIMESTAMP_NS", "VARCHAR"])
def test_parquet(load, tmp_path, time_type):
    (tmp_path / "in.csv").write_text(text())
    duckdb.connect().execute(
        f"COPY (SELECT * REPLACE (value::DOUBLE AS value, timestamp::{time_type} AS timestamp), [1] AS extra "
        f"FROM read_csv('{tmp_path}/in.csv', all_varchar = true)) TO '{tmp_path}/in.parquet'"
    )

    assert_clean(load((tmp_path / "in.parquet").read_bytes(), name="it's [a]*.parquet"))


def values(*texts, delimiter=","):
    rows = (delimiter.join([f"u{n}", "lcp", f'"{value}"', "2026-03-04"]) for n, value in enumerate(texts))
    return "\n".join([delimiter.join(HEADER[:4]), *rows])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (values("1.234", "2.500"), [1.234, 2.5]),
        (values("1,234", "1.5"), [1234, 1.5]),
        (values("1,234", "1,5"), [1.234, 1.5]),
        (values("1,230", "987"), [1230, 987]),
        (values("1.234", "0.125", delimiter=";"), [1.234, 0.125]),
        (values("1.234", "1.234.567", delimiter=";"), [1234, 1234567]),
        (values("12,34,567", "−2"), [1234567, -2]),
    ],
)
def test_other_rows_settle_what_a_separator_means(load, content, expected):
    assert load(content).column("value") == expected


@pytest.mark.parametrize(
    ("content", "with_point", "with_comma"),
    [
        (values("1,234", "2,500"), 1234, 1.234),
        (values("1.234", "2.500", delimiter=";"), 1.234, 1234),
        (values("1.234", "987"), 1.234, 1234),
        (values("1,234", "1,5", "1.5"), 1234, 1.234),
    ],
)
def test_an_ambiguous_number_asks_for_the_decimal_mark(load, content, with_point, with_comma):
    with pytest.raises(InputError, match=r"line 2: the value '1.234'.*--decimal"):
        load(content)
    assert load(content, decimal="point").column("value")[0] == with_point
    assert load(content, decimal="comma").column("value")[0] == with_comma


def test_typed_numbers_keep_their_point_beside_text_with_commas(load):
    rows = [[f"u{n}", "lcp", value, "2026-03-04"] for n, value in enumerate([1.234, "2.500", *["3,5"] * 11])]

    assert load(workbook({"data": [HEADER[:4], *rows]})).column("value")[:2] == [1.234, 2500]


@pytest.mark.parametrize("others", [["05/06/2026"], ["13/04/2026", "04/13/2026"]])
def test_an_ambiguous_date_asks_for_the_order(load, others):
    content = "user_id,value,timestamp\n" + "".join(
        f"u{n},1,{day}\n" for n, day in enumerate(["03/04/2026", *others])
    )

    with pytest.raises(InputError, match=r"line 2: the date '03/04/2026'.*--date-order dmy"):
        load(content, metric="lcp")
    assert load(content, metric="lcp", date_order="dmy").column("timestamp")[0].startswith("2026-04-03")
    assert load(content, metric="lcp", date_order="mdy").column("timestamp")[0].startswith("2026-03-04")


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("4th of March 2026", "2026-03-04T00:00"),
        ("04-Mar-26", "2026-03-04T00:00"),
        ("2026/3/4 9:30", "2026-03-04T09:30"),
        ("Mar 4, 2026 at 12:30 a.m.", "2026-03-04T00:30"),
        ("Wed Mar  4 09:30:00 UTC 2026", "2026-03-04T09:30"),
        ("Wed Mar 04 2026 10:30:00 GMT+0100 (Central European Standard Time)", "2026-03-04T09:30"),
        ("2026-07-04 11:30:00 Europe/Paris", "2026-07-04T09:30"),
        ("2026-03-04 09:30:00,25", "2026-03-04T09:30:00.250"),
        ("2026-03-04 10:30:00.5 +0100 CET", "2026-03-04T09:30:00.500"),
        ("20260304T093000Z", "2026-03-04T09:30"),
        ("2026-03-04 09:30:00 IST", None),
        ("2026-02-30", None),
        ("March 2026", None),
        ("09:30:00", None),
    ],
)
def test_date_spellings(spelling, expected):
    moment = expected and datetime.fromisoformat(expected + "Z")

    assert read_time_us(spelling, "mdy") == (moment and round(moment.timestamp() * 1e6))


def test_other_encodings_are_named(load):
    content = "user_id,value,timestamp\nŁódź,1,2026-03-04\n".encode("cp1250")

    assert "Windows-1252" in load(content, metric="lcp").report.files[0].notes[0]
    assert load(content, metric="lcp", encoding="cp1250").column("user_id") == ["Łódź"]


def test_an_accent_far_down_a_file_decides_its_encoding(load):
    content = (
        f"user_id,value,timestamp,note\n{'a,1,2026-03-04,' + 'x' * 999 + chr(10)}"
        + "\n" * 300_000
        + "é,1,2026-03-04,\n"
    )

    assert load(content.encode("cp1252"), metric="lcp").column("user_id") == ["a", "é"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_one_odd_character_in_a_small_file_is_read_as_written(load, encoding):
    for user in ["€", "José", "£5", *([] if encoding == "cp1252" else ["−2", "Ж"])]:
        content = f"user_id,value,timestamp\n{user},1,2026-03-04\n".encode(encoding)

        assert load(content, metric="lcp").column("user_id") == [user]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1252"])
def test_an_accent_at_the_end_of_a_block_is_read_as_written(load, encoding):
    content = "user_id,value,timestamp".ljust(2**18 - 1, "\n") + "é,1,2026-03-04\n"

    assert load(content.encode(encoding), metric="lcp").column("user_id") == ["é"]


def test_text_in_no_known_encoding_asks_for_its_name(load):
    content = "user_id,value,timestamp\n東京、港区,1,2026-03-04\n".encode("shift_jis")

    with pytest.raises(InputError, match="--encoding"):
        load(content, metric="lcp")
    assert load(content, metric="lcp", encoding="shift_jis").column("user_id") == ["東京、港区"]


def test_rows_in_several_sheets_ask_for_one(load):
    book = workbook({"March": [HEADER, *ROWS], "April": [HEADER, ROWS[0]]})

    with pytest.raises(InputError, match="--sheet March"):
        load(book)
    assert_clean(load(book, sheet="March"))


WIDE = """user_id,timestamp,LCP (ms),cart_time,phone,experiment,variant
u1,2026-03-04,1200,3.5,5550100,lazy,a
u2,2026-03-04,N/A,4.5,5550101,lazy,b
u3,2026-03-04,,,5550102,lazy,b
,2026-03-04,1,2,5550103,lazy,b
"""
LONG = """user_id,timestamp,metric,value
u1,2026-03-04,lcp,1200
u1,2026-03-04,cart_time,3.5
u2,2026-03-04,cart_time,4.5
"""


def test_a_wide_file_gives_the_long_one(load):
    loaded = load(WIDE, metric=["lcp", "cart_time"])

    assert loaded.events == load(LONG).events
    assert [row["user_id"] for row in loaded.exposures] == ["u1", "u2", "u3"]
    assert (loaded.report.rejected, loaded.faults) == (1, {5: "user_id is missing"})


def test_only_known_metrics_are_taken_from_a_wide_file_unasked(platform, tmp_path):
    (path := tmp_path / "wide.csv").write_text(WIDE.replace("03-04", "03-01"))

    assert platform.ingest.events(path).ignored_columns == ["cart_time", "phone"]
    platform.metrics.add("cart_time", unit="s")
    report = platform.ingest.events(path)

    assert (report.accepted, report.duplicates, report.ignored_columns) == (2, 1, ["phone"])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        (
            "visitor,value\na,1",
            {},
            r"(?s)user_id, metric, timestamp.*visitor, value.*--column user_id=NAME.*--timestamp",
        ),
        ("user_id,timestamp,a,b\nu,2026-03-04,1,2", {}, "--metric lcp --metric inp"),
        (WIDE, {"metric": ["lcp", "cart_tim"]}, "Did you mean 'cart_time'"),
        (text(), {"columns": {"user_id": "visitor"}}, "no column visitor"),
        (text(), {"metric": ["a", "b"]}, "Several --metric"),
        (text(), {"experiment": "lazy"}, "no column for variant"),
        (text(), {"encoding": "base64"}, "Unknown --encoding"),
        (text(), {"kind": "exposures", "columns": {"visitor": "user_id"}}, "Put our name first"),
        (text([*HEADER[:4], "value"]), {}, "more than one column for value"),
        (json.dumps(objects(), indent=1)[:-30], {}, "starts on line 16 is incomplete"),
        (json.dumps(objects())[:-1], {}, "not one whole JSON list"),
        (FORMS["xlsx"][:-50], {}, "not a readable workbook"),
        (FORMS["utf-16"][:-1], {"encoding": "utf-16"}, "cut short"),
        (workbook({"data": [HEADER, *[[]] * 2000, [*[None] * 16_383, 1]]}), {}, "reaches cell XFD2002"),
        (b"PAR1 and no more", {}, "damaged Parquet"),
        ("x" * 1_000_001, {}, "1,000,000 characters"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_says_what_to_do(load, content, options, message):
    with pytest.raises(InputError, match=message):
        load(content, **options)


@pytest.mark.parametrize("content", [",".join(HEADER), "[]"])
def test_a_file_without_rows_is_no_failure(load, content):
    assert load(content).report.files[0].notes == ["The file has no rows."]
