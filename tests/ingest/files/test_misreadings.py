"""Files that are easy to misread give the clean file's rows, or a message that names the cause."""

import csv
import io
import json

import duckdb
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from quantab_platform.errors import InputError
from tests.ingest.files.test_forms import workbook
from tests.ingest.stored import stored

DAY = "2026-03-01"


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(rows):
    out = io.StringIO()
    csv.writer(out).writerows([rows[0], *(row.values() for row in rows)])
    return out.getvalue()


@pytest.fixture(params=["csv", "jsonl", "xlsx", "parquet"])
def saved(request, tmp_path):
    """Writes rows in each format. Where it has no nested cells, those are JSON text."""

    def save(rows):
        path = tmp_path / f"saved.{request.param}"
        flat = [{k: json.dumps(v) if isinstance(v, dict) else v for k, v in row.items()} for row in rows]
        if request.param == "xlsx":
            path.write_bytes(workbook({"data": [list(rows[0]), *(list(row.values()) for row in flat)]}))
        elif request.param == "parquet":
            (tmp_path / "rows.jsonl").write_text(json_lines(rows))
            duckdb.connect().execute(f"COPY (FROM '{tmp_path}/rows.jsonl') TO '{path}'")
        else:
            path.write_text(as_csv(flat) if request.param == "csv" else json_lines(rows))
        return path

    return save


def table(**columns):
    rows = enumerate(zip(*columns.values(), strict=True))
    return [{"user_id": f"u{n}", "timestamp": DAY, **dict(zip(columns, row, strict=True))} for n, row in rows]


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("place", [0, 1, 3])
def test_two_stray_quotes_do_not_swallow_the_rows_between_them(load, delimiter, place):
    pages = ["shoes"] * 1000
    pages[9], pages[499], pages[700] = '"nike air', 'monitor 24"', '"big" tent'
    rows = [["user_id", "value", "timestamp"], *([f"u{n:03}", str(n), DAY] for n in range(1000))]
    lines = [[*row[:place], page, *row[place:]] for row, page in zip(rows, ["page", *pages], strict=True)]

    loaded = load("\n".join(map(delimiter.join, lines)), metric="lcp")

    assert (loaded.faults, loaded.column("page"), loaded.column("value")) == ({}, pages, [*range(1000)])


@settings(max_examples=20, phases=[Phase.generate])
@given(st.lists(st.tuples(*[st.sampled_from(["a", '"b', 'c"', 'd "e" f', '"g" h'])] * 2), min_size=1))
def test_a_tsv_that_quotes_nothing_is_read_as_written(load, cells):
    rows = "".join(f"{page}\tu{n:03}\t1\t{DAY}\t{os}\n" for n, (page, os) in enumerate(cells))

    loaded = load("page\tuser_id\tvalue\ttimestamp\tos\n" + rows, metric="lcp")

    assert list(zip(loaded.column("page"), loaded.column("os"), strict=True)) == cells


def test_a_quoted_cell_may_still_span_lines(load):
    pages = ["a\nb, c, d, e\nf", "g,\n\nh"]

    assert load(as_csv(table(value=[1, 2], page=pages)), metric="lcp").column("page") == pages


def test_a_stray_quote_in_an_id_or_a_title_costs_no_other_row(load):
    content = f'"March\nuser_id,value,timestamp,page\n"u1,1,{DAY},a\nu2,2,{DAY},24"\n'

    loaded = load(content, metric="lcp")

    assert (loaded.faults, loaded.column("page")) == ({3: "a quotation mark is never closed"}, ['24"'])


def test_a_header_cell_may_span_lines(load):
    loaded = load(f'user_id,"Value\n(ms)",timestamp\nu1,5,{DAY}\nu2,x,{DAY}\n', metric="lcp")

    assert (list(loaded.faults), loaded.column("value")) == ([4], [5])


@pytest.mark.parametrize("column", ["name", "what", "metric_name"])
def test_a_given_metric_never_pools_those_of_an_unnamed_column(load, saved, column):
    several = saved(table(value=[1, 2, 3], **{column: ["CLS", "LCP", "TTFB"]}))

    with pytest.raises(InputError, match=f"cls, lcp, ttfb.*--column metric={column}"):
        load(several, metric="lcp")
    assert load(several).column("metric") == ["cls", "lcp", "ttfb"]
    assert load(saved(table(value=[1], **{column: ["LCP"]})), metric="lcp").column("metric") == ["lcp"]


def test_a_given_experiment_never_pools_those_of_an_unnamed_column(load):
    content = as_csv(table(variant="ab", flag=["lazy", "hero"]))

    with pytest.raises(InputError, match="--column experiment=flag"):
        load(content, kind="exposures", experiment="lazy")


def test_names_of_people_and_kept_dimensions_are_not_metrics(load):
    content = as_csv(table(value=[1, 2], name=["Ada", "Lin"], step=["cart", "pay"]))

    assert load(content, metric="cart", dimensions="step").column("metric") == ["cart", "cart"]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"Value (s)": [1.84, 0.0041]}, {}),
        ({"LCP [seconds]": [1.84, 0.0041]}, {}),
        ({"Value (in µs)": [1_840_000, 4_100]}, {}),
        ({"Value (ms)": [1840, 4.1]}, {}),
        ({"Value (avg)": [1840, 4.1]}, {}),
        ({"load_secs": [1.84, 0.0041]}, {"columns": {"value": "load_secs"}}),
        ({"loadSeconds": [1.84, 0.0041]}, {"columns": {"value": "loadSeconds"}}),
        ({"load_min": [1840, 4.1]}, {"columns": {"value": "load_min"}}),
        ({"taken": [1.84, 0.0041]}, {"columns": {"value": "taken (s)"}}),
        ({"value": [1.84, 4.1], "unit": ["s", "ms"]}, {}),
    ],
)
def test_values_are_converted_to_the_metrics_unit(platform, saved, columns, options):
    platform.metrics.add("lcp", unit="ms")

    platform.ingest.events(saved(table(**columns)), metric="lcp", **options)

    assert [event["value"] for event in stored(platform)] == [1840, 4.1]


@pytest.mark.parametrize("other", [None, "score"])
def test_a_column_of_units_counts_though_its_top_rows_have_none(platform, saved, other):
    rows = table(metric=["cls"] * 250 + ["lcp"], value=[0.25] * 250 + [1.5], unit=[other] * 250 + ["s"])
    platform.metrics.add("lcp", unit="ms")

    platform.ingest.events(saved(rows))

    assert {(event["metric"], event["value"]) for event in stored(platform)} == {("cls", 0.25), ("lcp", 1500)}


@pytest.mark.parametrize("column", ["value", "lcp"])
def test_a_row_under_the_header_may_state_the_unit(platform, tmp_path, column):
    (path := tmp_path / "in.csv").write_text(f"user_id,{column},timestamp\n,[s],UTC\nu1,1.84,{DAY}\n")
    platform.metrics.add("lcp", unit="ms")

    report = platform.ingest.events(path, metric="lcp")

    assert (report.rejected, [event["value"] for event in stored(platform)]) == (0, [1840])


def test_each_metric_gets_its_own_unit_and_a_misfit_is_refused(platform, tmp_path):
    (path := tmp_path / "in.csv").write_text(as_csv(table(metric="ab", **{"value (s)": [90, 90]})))
    platform.metrics.add("a", unit="ms")

    with pytest.raises(InputError, match="quantab metric add b --unit s"):
        platform.ingest.events(path)
    platform.metrics.add("b", unit="kB")
    with pytest.raises(InputError, match="in s, but b is measured in kB"):
        platform.ingest.events(path)
    platform.metrics.set("b", unit="min")
    platform.ingest.events(path)

    assert [event["value"] for event in stored(platform)] == [90_000, 1.5]


def test_a_zone_in_the_header_is_that_of_the_times_without_one(load):
    times = ["2026-03-01 10:30:00", "1 Mar 2026 10:30 AM", "2026-03-01T04:30:00-05:00", "1772357400"]
    content = "user_id,value,Time (CET)\n" + "".join(f"u{n},1,{time}\n" for n, time in enumerate(times))

    assert load(content, metric="lcp").column("timestamp") == ["2026-03-01T09:30:00Z"] * 4
    assert "IST' is not a time" in load(content.replace("CET", "IST"), metric="lcp").faults[2]


def timed(*times):
    return "user_id;value;timestamp\n" + "".join(f"u{n};1;{time}\n" for n, time in enumerate(times))


@pytest.mark.parametrize("time", ["1.79772E+12", "1,79772E+12", "1.8E+09", "1.797724e+12", "1.7977248E+18"])
def test_a_rounded_time_is_rejected(load, time):
    assert "was rounded" in load(timed(time, "1772357400"), metric="lcp").faults[2]


def test_a_time_in_scientific_notation_with_all_its_digits_is_read(load):
    times = ["1.772357401E9", "1.772357402123e+12", "1,772357403E+09", "1.7723574E9", "1.79772E+12"]

    loaded = load(timed(*times), metric="lcp")

    assert [time[11:19] for time in loaded.column("timestamp")] == [f"09:30:0{n}" for n in (1, 2, 3, 0)]
    assert list(loaded.faults) == [6]


def test_rounded_times_that_were_saved_again_as_numbers_are_refused(load, saved):
    times = [1797720000000, 1797720000000, 1797730000000, 1797740000000]

    with pytest.raises(InputError, match="rounded"):
        load(saved(table(value=[1, 2, 3, 4], timestamp=times)), metric="lcp")


def test_times_in_parquet_floats(load, tmp_path):
    def loaded(time):
        query = f"SELECT 'u' AS user_id, 1 AS value, {time} AS timestamp"
        duckdb.connect().execute(f"COPY ({query}) TO '{tmp_path}/in.parquet'")
        return load(tmp_path / "in.parquet", metric="lcp")

    assert "was rounded" in loaded("1772357401::FLOAT").faults[1]
    assert loaded("1772357400e9::DOUBLE").column("timestamp") == ["2026-03-01T09:30:00Z"]


@pytest.mark.parametrize(
    "marks",
    [
        {"id": ["v4-1772357400000-1234567890123"] * 2 + ["v4-1772357400000-3210987654321"]},
        {"id": "aab", "delta": [0.1, 0.2, 0.05]},
    ],
)
def test_a_web_vital_that_is_reported_again_replaces_its_earlier_value(load, saved, marks):
    rows = table(user_id="uuu", name=["CLS"] * 3, value=[0.1, 0.3, 0.05], **marks)

    assert sorted(load(saved(rows)).column("value")) == [0.05, 0.3]


NAVIGATIONS = ["navigate", "back-forward-cache", "prerender", "soft-navigation", "back-forward", None]


@pytest.mark.parametrize("dimension", [{}, {"navigation": "navigationType"}])
def test_a_ttfb_that_nobody_waited_for_is_left_out(load, saved, dimension):
    rows = table(name=["TTFB"] * 6 + ["LCP"], value=range(7), navigationType=[*NAVIGATIONS, "prerender"])

    loaded = load(saved(rows), columns=dimension)

    assert sorted(loaded.column("value")) == [0, 4, 5, 6]
    assert "TTFBs left out, of restores, prerenders and soft navigations: 3." in loaded.report.files[0].notes


def test_such_a_ttfb_is_left_out_of_wide_and_nested_rows_too(load, saved):
    wide = table(ttfb=[80, 0], lcp=[900, 30], navigation_type=NAVIGATIONS[:2])
    nested = table(data=[{"name": "TTFB", "value": 80, "navigationType": each} for each in NAVIGATIONS])

    assert sorted(load(saved(wide)).column("value")) == [30, 80, 900]
    assert load(saved(nested), columns={"value": "data.value"}).report.accepted == 3


def test_a_web_vitals_key_may_first_appear_far_down(load):
    rows = table(name=["TTFB"] * 300, value=[80] * 300, id=[f"m{n}" for n in range(300)])
    rows[-1] |= {"value": 0, "navigationType": "prerender"}

    loaded = load(json_lines(rows))

    assert loaded.column("value") == [80] * 299
    assert sorted(loaded.column("event_id")) == sorted(row["id"] for row in rows[:-1])


def test_any_other_id_column_merges_no_events(load):
    assert load(as_csv(table(user_id="uu", id="77", value=[1, 2])), metric="lcp").report.accepted == 2


def test_booleans_are_variants_and_values(load, saved):
    loaded = load(saved(table(variant=[True, False], value=[False, True])), metric="paid", experiment="e")

    assert [row["variant"].lower() for row in loaded.exposures] == ["true", "false"]
    assert (loaded.faults, loaded.column("value")) == ({}, [0, 1])


def test_a_boolean_among_measurements_is_no_measurement(load):
    values = ["TRUE", "f", "Yes", "0", "1840", "FALSE"]

    loaded = load(as_csv(table(metric=["paid"] * 4 + ["lcp"] * 2, value=values)))

    assert loaded.column("value") == [1, 0, 1, 0, 1840]
    assert loaded.faults == {7: "value 'FALSE (among measurements)' is not a number"}


def test_nested_cells_are_named_by_their_path(load, saved):
    data = [{"value": 1.234, "at": {"user": 7, "page": "/a?b"}}, {"value": 5, "at": {"user": 8}}, None]
    path = saved(table(data=data))
    columns = {"value": "data.value", "user_id": "data.at.user", "page": "data.at.page"}

    loaded = load(path, metric="lcp", columns=columns)

    assert [loaded.column(name) for name in columns] == [[1.234, 5], ["7", "8"], ["/a", None]]
    assert list(loaded.faults.values()) == ["user_id is missing"]
    assert "data" not in loaded.report.ignored_columns
    with pytest.raises(InputError, match=r"Did you mean 'data.value'"):
        load(path, metric="lcp", columns={"value": "data.valu"})
    with pytest.raises(InputError, match=r"data\.value, data\.at\.user"):
        load(path, metric="lcp")


@pytest.mark.parametrize("key", ["data", "metric"])
def test_a_nested_value_keeps_the_metric_and_the_id_beside_it(load, saved, key):
    reports = [("CLS", 0.1, "v4-1-1"), ("CLS", 0.3, "v4-1-1"), ("LCP", 1840, "v4-1-2")]
    vitals = [dict(zip(("name", "value", "id"), report, strict=True)) for report in reports]
    path, columns = saved(table(user_id="uuu", **{key: vitals})), {"value": f"{key}.value"}

    loaded = load(path, columns=columns)

    assert (loaded.column("metric"), loaded.column("value")) == (["cls", "lcp"], [0.3, 1840])
    with pytest.raises(InputError, match=f"--column metric={key}.name"):
        load(path, columns=columns, metric="LCP")


def test_json_text_in_a_parquet_column(load, tmp_path):
    query = f"""SELECT 'u' AS user_id, '{DAY}' AS timestamp, unnest(['{{"v": 2.5}}', 'broken']) AS data"""
    duckdb.connect().execute(f"COPY ({query}) TO '{tmp_path}/in.parquet'")

    loaded = load(tmp_path / "in.parquet", metric="lcp", columns={"value": "data.v"})

    assert (loaded.column("value"), loaded.faults) == ([2.5], {2: "value is missing"})


CLEAN = f'user_id,value,timestamp,page\nu1,1840,{DAY} 09:30:00,"""a|b"\nu2,7.5,{DAY} 09:31:00,\n'
PRINTED = {
    "a cdn's log": f"""#Version: 1.0
#Fields: date time user-id value page
{DAY}\t09:30:00\tu1\t1840\t"a|b
{DAY}\t09:31:00\tu2\t7.5\t-
""",
    "a web server's log, whose fields change": f"""#Software: A web server of many words 10.0
#Fields: date time user-id value page
{DAY} 09:30:00 u1 1840 "a|b
#Software: A web server of many words 10.0
#Fields: value date time s-ip user-id
7.5 {DAY} 09:31:00 - u2
""",
    "psql": f""" user_id | value |      timestamp      | page
---------+-------+---------------------+------
 u1      |  1840 | {DAY} 09:30:00 | "a|b
 u2      |   7.5 | {DAY} 09:31:00 |
(2 rows)

Time: 0.412 ms
""",
    "psql with a cell of two lines": f""" user_id | note | value |      timestamp      | page
---------+------+-------+---------------------+------
 u1      | one +|  1840 | {DAY} 09:30:00 | "a|b
         | two  |       |                     |
 u2      |      |   7.5 | {DAY} 09:31:00 |
(2 rows)
""",
    "mysql": f"""+---------+-------+---------------------+------+
| user_id | value | timestamp           | page |
+---------+-------+---------------------+------+
| u1      |  1840 | {DAY} 09:30:00 | "a|b |
| u2      |   7.5 | {DAY} 09:31:00 |      |
+---------+-------+---------------------+------+
2 rows in set (0.00 sec)
""",
    "boxed": f"""┌─────────┬───────┬─────────────────────┬──────┐
│ user_id │ value │      timestamp      │ page │
├─────────┼───────┼─────────────────────┼──────┤
│ u1      │ 1840  │ {DAY} 09:30:00 │ "a|b │
│ u2      │ 7.5   │ {DAY} 09:31:00 │      │
└─────────┴───────┴─────────────────────┴──────┘
""",
    "markdown": rf"""| user_id | value | timestamp | page |
|:--|--:|---|---|
| u1 | 1840 | {DAY} 09:30:00 | "a\|b |
| u2 | 7.5 | {DAY} 09:31:00 | |
""",
    "csv with a rule": CLEAN.replace("page\n", "page\n-------,-----,---------,----\n"),
    "csv with a count": CLEAN + "\n(2 rows affected)\n",
}


@pytest.mark.parametrize("form", PRINTED)
def test_logs_and_printed_tables_give_the_clean_rows(load, form):
    loaded = load(PRINTED[form], metric="lcp")

    assert (loaded.faults, loaded.events) == ({}, load(CLEAN, metric="lcp").events)


def test_a_file_without_ids_is_read_once_each_row_is_said_to_be_a_user(load):
    content = f"variant,lcp,inp,timestamp\na,1,2,{DAY}\na,1,2,{DAY}\nb,3,,{DAY}\n"

    with pytest.raises(InputError, match="--row-per-user"):
        load(content, experiment="e")
    loaded = load(content, experiment="e", row_per_user=True)
    other = load(content + f"b,4,,{DAY}\n", experiment="e", row_per_user=True)

    variants = {row["user_id"]: row["variant"] for row in loaded.exposures}
    assert [variants[user] for user in loaded.column("user_id")] == list("aaaab")
    assert len(variants) == 3
    assert variants.keys().isdisjoint(other.column("user_id"))


@pytest.mark.parametrize(("column", "early"), [("what", "search_time"), ("name", None)])
def test_a_given_metric_that_first_shows_far_down_pools_nothing(load, saved, column, early):
    rows = table(value=[1] * 302, **{column: [early] * 300 + ["search_time", "cart_time"]})

    with pytest.raises(InputError, match=f"--column metric={column}"):
        load(saved(rows), metric="cart_time")


def test_a_key_or_an_experiment_that_first_shows_far_down_pools_nothing(load):
    late = json_lines(table(value=[1] * 300) + table(value=[1, 2], name=["search_time", "cart_time"]))
    flags = as_csv(table(variant="a" * 301, flag=["hero"] * 300 + ["lazy"]))

    with pytest.raises(InputError, match="--column metric=name"):
        load(late, "in.jsonl", metric="cart_time")
    with pytest.raises(InputError, match="--column experiment=flag"):
        load(flags, kind="exposures", experiment="lazy")
