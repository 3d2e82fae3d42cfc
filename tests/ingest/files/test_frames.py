"""pandas, Polars and Arrow tables give what a file with the same rows gives."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from quantab_platform import Sample, compare, compare_table
from quantab_platform.errors import InputError
from quantab_platform.ingest.files.comparison import LeftOutWarning
from tests.ingest.stored import stored

RNG = np.random.default_rng(3)
USERS = RNG.integers(0, 400, 2000)
COLUMNS = {
    "user_id": USERS.tolist(),
    "variant": [("control", "new")[user % 2] for user in USERS],
    "value": RNG.lognormal(RNG.normal(7, 0.5, 400)[USERS], 0.3).round(3).tolist(),
}
FRAME = pd.DataFrame(COLUMNS)
TIME = datetime(2026, 3, 1, 9, 30, tzinfo=UTC)
KINDS = {
    "pandas": pd.DataFrame,
    "pandas, nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas, on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas, objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas, categories": lambda columns: pd.DataFrame(columns).astype("category"),
    "pandas, all in the index": lambda columns: pd.DataFrame(columns).set_index(list(columns)),
    "Polars": pl.DataFrame,
    "Polars, lazy": pl.LazyFrame,
    "Polars, categories": lambda columns: pl.DataFrame(columns).cast({pl.String: pl.Categorical}),
    "Arrow": pa.table,
    "Arrow, a batch": pa.record_batch,
    "Arrow, a reader": lambda columns: pa.table(columns).to_reader(1),
    "DuckDB": lambda columns: duckdb.connect().from_arrow(pa.table(columns)),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def on_arrays(frame, statistic="p90", **options):
    arms = (
        Sample(
            arm["user_id"], arm["value"], dimensions={name: arm[name] for name in options.get("within", ())}
        )
        for _, arm in frame.groupby("variant")
    )
    return pytest.approx(compare(*arms, statistic, **options).difference.to_dict())


def difference(table, *statistics, **options):
    return compare_table(table, *statistics, **options).results[0].difference.to_dict()


def events(**columns):
    size = len(next(iter(columns.values())))
    return {
        "user_id": [f"u{n}" for n in range(size)],
        "value": [1.0] * size,
        "timestamp": [TIME] * size,
    } | columns


@each_kind
def test_a_comparison_is_that_of_the_arrays(make):
    found = compare_table(
        make(COLUMNS), ["p50", "p90"], user="user_id", variant="variant", value="value", within=[]
    )

    assert [result.difference.to_dict() for result in found.results] == [
        on_arrays(FRAME, "p50"),
        on_arrays(FRAME),
    ]


def test_a_table_prints_and_resamples_as_its_file_does(cli, tmp_path):
    FRAME.to_csv(path := tmp_path / "in.csv", index=False)

    found = compare_table(FRAME, method="bootstrap", seed=4)

    assert found.results == compare_table(path, method="bootstrap", seed=4).results
    assert cli("compare", path, "--method", "bootstrap", "--seed", "4").stdout == f"{found!r}\n"
    assert "<table" in found._repr_html_()


@each_kind
def test_a_load_is_that_of_the_file(load, make):
    columns = events(user_id=[7, None, 9, 10], value=[1.234, 2.0, None, 4.0], page=["/a?q", "/b", "/c", None])
    file = f"user_id,value,timestamp,page\n7,1.2340,{TIME},/a?q\n,2,{TIME},/b\n9,,{TIME},/c\n10,4,{TIME},\n"

    loaded = load(make(columns), metric="lcp")

    assert loaded.events == load(file, metric="lcp").events
    assert loaded.faults == {2: "user_id is missing", 3: "value is missing"}


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pd.array([2**60 + 1, None], "Int64"), str(2**60 + 1)),
        (pd.Categorical.from_codes([0, -1], [2**60 + 1]), str(2**60 + 1)),
        (np.array([1001, np.nan], "float32"), "1001"),
        ([1001.0, 1.4e18], "1001"),
        (["007", float("nan")], "007"),
        (pd.Series(["é", "a\udce9"], dtype=object), "é"),
        (pd.Series([np.int64(7), True], dtype=object), "7"),
        (pd.Series([Decimal("1E+3"), pd.NA], dtype=object), "1000"),
        (["é".encode(), b"\xff"], "é"),
        ([UUID(int=5), pd.NaT], str(UUID(int=5))),
        (["a", {"id": 1}], "a"),
        (pl.Series([2**70, None], dtype=pl.Int128), str(2**70)),
        (pl.Series([1001.0, float("nan")]), "1001"),
        (pl.Series([UUID(int=5), None], dtype=pl.Object), str(UUID(int=5))),
        (pl.Series(["é".encode(), b"\xff"]), "é"),
    ],
    ids=str,
)
def test_an_id_is_exact_or_its_row_is_rejected(load, ids, expected):
    make = pl.DataFrame if isinstance(ids, pl.Series) else pd.DataFrame

    loaded = load(make(events(user_id=ids, note=[None, None])), metric="load")

    assert (loaded.column("user_id"), list(loaded.faults)) == ([expected], [2])


@pytest.mark.parametrize(
    "times",
    [
        pd.Series([TIME]).dt.tz_convert("Asia/Kolkata"),
        pd.Series([TIME]).dt.tz_localize(None).dt.as_unit("s"),
        pd.Series([TIME]).dt.tz_convert("America/Lima").astype(object),
        pd.Series([pd.Period("2026-03-01 09:30", "min")]),
        pd.Series([TIME.timestamp()]),
        pl.Series([TIME]).dt.convert_time_zone("Europe/Paris").dt.cast_time_unit("ns"),
    ],
    ids=lambda times: str(times.dtype),
)
def test_a_time_keeps_its_instant(load, times):
    make = pl.DataFrame if isinstance(times, pl.Series) else pd.DataFrame

    assert load(make(events(timestamp=times)), metric="load").column("timestamp") == ["2026-03-01T09:30:00Z"]


@each_kind
def test_durations_are_converted_to_the_metrics_unit_whatever_their_column_says(platform, make):
    platform.metrics.add("wait", unit="s")
    columns = events(taken_us=[timedelta(milliseconds=1234.5), timedelta(days=1), None])

    for metric in ("wait", "load"):
        platform.ingest.events(make(columns), metric=metric, columns={"value": "taken_us"}, timestamp=TIME)

    assert [row["value"] for row in stored(platform)] == [1234.5, 1.2345, 86_400_000, 86_400]


def test_columns_may_be_numbered_in_levels_nested_or_the_index():
    expected = on_arrays(FRAME)
    levels = pd.MultiIndex.from_tuples([("user_id", ""), ("variant", ""), ("load", "last")])
    nested = COLUMNS | {"value": [{"ms": value} for value in COLUMNS["value"]]}

    assert difference(FRAME.set_axis([0, 1, 2], axis=1), user=0, variant=1, value=2) == expected
    assert difference(FRAME.set_axis(levels, axis=1), value="load.last") == expected
    assert difference(FRAME.set_index("user_id", drop=False)) == expected
    assert difference(FRAME.set_index("user_id").rename_axis(None), user="index") == expected
    for make in (pd.DataFrame, pl.DataFrame):
        assert difference(make(nested), value="value.ms") == expected


@pytest.mark.parametrize("variants", [USERS % 2, USERS % 2 == 1, USERS % 2 * 1.0])
def test_the_control_may_be_a_number_or_a_boolean(variants):
    assert difference(FRAME.assign(variant=variants), control=variants.min()) == on_arrays(FRAME)


def test_columns_that_are_not_read_may_hold_anything_and_are_left_as_they_were():
    odd = FRAME.assign(bins=pd.cut(FRAME["value"], 3), wave=1j, thing=object(), tags=[[1]] * len(FRAME))
    odd = pd.concat([odd, odd["wave"]], axis=1)
    before = odd.copy()

    assert difference(odd) == on_arrays(FRAME)
    pd.testing.assert_frame_equal(odd, before)


def test_rows_that_are_left_out_are_announced():
    gaps = FRAME.assign(value=FRAME["value"].mask(FRAME.index % 100 == 2))

    with pytest.warns(LeftOutWarning, match="left out: 20, such as line 3: value is missing"):
        found = compare_table(gaps)

    assert found.results[0].difference.to_dict() == on_arrays(gaps.dropna())
    assert "left out of these results: 20" in repr(found)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.concat([FRAME, FRAME["value"]], axis=1), "more than one column for value"),
        (pa.table([*COLUMNS.values(), USERS], [*COLUMNS, "value"]), "more than one column for value"),
        (FRAME[:0], "no row that can be compared"),
        (pl.DataFrame(COLUMNS).clear(), "no row that can be compared"),
        (pd.DataFrame(), "no columns"),
        (pl.DataFrame(), "no columns"),
        (FRAME.assign(user_id=USERS * 1e17 + 1e17), "inexact number"),
        (FRAME["value"], "got Series"),
        (pl.Series([1]), "got Series"),
        (COLUMNS, "got dict"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_a_table_that_cannot_be_compared_says_why(table, message):
    with pytest.raises(InputError, match=message):
        compare_table(table)


def test_an_empty_table_loads_nothing(load):
    loaded = load(pd.DataFrame(columns=["user_id", "metric", "value", "timestamp"]))

    assert (loaded.events, loaded.report.files[0].notes) == ([], ["The file has no rows."])


@pytest.mark.parametrize("options", [{}, {"timestamp": TIME}])
def test_loading_a_table_again_adds_nothing_even_in_another_order(platform, options):
    frame = pd.DataFrame(events(user_id=["a", "a", "b"])).drop(columns=[*options])

    tables = [frame, frame.copy(), frame[::-1], pl.from_pandas(frame).lazy()]
    report = platform.ingest.events(tables, metric="load", **options)

    assert [file.counts.accepted for file in report.files] == [3, 0, 0, 0]


def test_tables_without_ids_share_users_only_if_they_are_the_same(platform):
    first, second = (pd.DataFrame({"variant": ["a", "b"], "lcp": [1, n], "inp": [3, 4]}) for n in (1, 2))

    for frame, metric in ((first, "lcp"), (first, "inp"), (first, "lcp"), (second, "lcp")):
        platform.ingest.events(frame, metric=metric, experiment="e", timestamp=TIME, row_per_user=True)

    assert (len(stored(platform)), len(stored(platform, "exposures"))) == (6, 4)


def test_exposures_load_from_a_table(load):
    loaded = load(pl.DataFrame(events(variant=[True, False])), kind="exposures", experiment="e")

    assert [row["variant"] for row in loaded.exposures] == ["true", "false"]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_each_library_works_without_the_others(library):
    script = f"""
import sys
sys.modules.update(dict.fromkeys({{"pandas", "polars", "pyarrow"}} - {{"{library}"}}))
from {library} import DataFrame
from quantab_platform import compare_table
found = compare_table(DataFrame({COLUMNS}))
print(found.results[0].control.events)
"""
    done = subprocess.run([sys.executable, "-"], input=script, capture_output=True, text=True, check=False)

    assert done.stdout == f"{COLUMNS['variant'].count('control')}\n", done.stderr


def test_within_compares_at_the_common_mix_of_any_column(cli, tmp_path):
    heavy = RNG.random(len(FRAME)) < np.where(USERS % 2, 0.6, 0.3)
    frame = FRAME.assign(
        value=FRAME["value"] * (1 + 3 * heavy), **{"Plan Tier": np.where(heavy, "big", "small")}
    )
    frame.to_csv(path := tmp_path / "in.csv", index=False)

    found = compare_table(frame, "p50", within="Plan Tier")

    assert found.results[0].difference.to_dict() == on_arrays(frame, "p50", within=["Plan Tier"])
    assert abs(found.results[0].difference.estimate) < difference(frame, "p50")["estimate"]
    assert cli("compare", path, "--statistic", "p50", "--within", "plan_tier").stdout == f"{found!r}\n"
    with pytest.raises(InputError, match=r"no column plan_tear .* Did you mean"):
        compare_table(frame.rename(columns={"Plan Tier": "plan_tier"}), within=["plan_tear"])
