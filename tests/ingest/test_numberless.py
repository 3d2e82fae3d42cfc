"""An event that has no number is stored as 1, and a measurement that lost its number never is."""

import duckdb
import pandas as pd
import pytest

from quantab_platform.errors import InputError
from tests.support.collector import open_site, stored

TIME = "2026-03-04T09:30:00Z"
ADVICE = "--from signup --per-user any"
VARIANTS = ["control", "treatment"]


@pytest.fixture
def load(site, tmp_path):
    def load(text, **options):
        (tmp_path / "in.csv").write_text(text.replace("TIME", TIME))
        return site.platform.ingest.events(tmp_path / "in.csv", **options)

    return load


def row(metric="signup", **fields):
    return {"user_id": "ann", "metric": metric, **fields}


def count_them(site, stream="signup"):
    site.platform.metrics.add("conversion", base=stream, per_user="any")


def test_it_needs_no_definition_by_any_path(site, load):
    site.send(row(timestamp=TIME, plan="pro"))
    assert site.send(row(timestamp=TIME))["duplicates"] == 1
    with site.client() as client:
        client.track("signup", "bob", page="/join")
        client.track("signup", "bob", None)
    assert client.delivery.dropped == {"invalid": 1}
    report = load("user_id,timestamp,email\nann,TIME,a@example.com\ncy,TIME,\ncy,TIME,\n", metric="signup")
    assert (report.accepted, report.duplicates) == (2, 1)
    assert "stored with the value 1" in report.files[0].notes[0]
    rows = [(each["user_id"], each["value"]) for each in stored(site.platform)]
    assert rows == [("ann", 1), ("bob", 1), ("cy", 1), ("cy", 1)]


@pytest.mark.parametrize(
    ("name", "define"),
    [
        ("lcp", lambda platform: None),
        ("LCP", lambda platform: None),
        ("request_failed", lambda platform: None),
        ("wait", lambda platform: platform.metrics.add("wait", unit="ms")),
        ("wait", lambda platform: platform.metrics.add("spent", base="wait", per_user="sum")),
        ("wait", lambda platform: platform.experiments.create("lazy", VARIANTS, ["wait:p90"])),
    ],
)
def test_a_measurement_needs_its_value_even_if_its_events_are_counted_too(site, load, name, define):
    define(site.platform)
    count_them(site, name)
    for sent in (row(name), row(name, value=None)):
        assert [error["reason"] for error in site.send(sent)["errors"]] == ["value is missing"]
    assert load("user_id,value,timestamp\nann,,TIME\n", metric=name).rejected == 1
    with pytest.raises(InputError, match="has no column for value"):
        load("user_id,timestamp\nann,TIME\n", metric=name)
    assert site.values() == []


@pytest.mark.parametrize(
    "rows",
    [[row(value=None)], [row(value="")], [row(duration=182)], [row(data={"ms": 3})], [row(), row(value=7)]],
)
def test_what_may_be_a_lost_value_is_rejected_until_a_metric_counts_the_events(site, rows):
    (error,) = site.send(*rows)["errors"]
    assert (error["index"], ADVICE in error["reason"]) == (0, True)
    assert 1 not in site.values()
    count_them(site)
    assert site.send(*rows)["errors"] == []
    assert 1 in site.values()


def test_stored_measurements_show_that_a_value_is_lost(database_url, tmp_path):
    with open_site(database_url) as site:
        site.send(row(value=182))
        receipt = site.send(row("shared"), row(), row("other", value=3), row())
        assert [(error["index"], ADVICE in error["reason"]) for error in receipt["errors"]] == [
            (1, True),
            (3, True),
        ]
        assert site.send(row())["rejected"] == 1
        (tmp_path / "in.csv").write_text(f"user_id,timestamp\nann,{TIME}\n")
        with pytest.raises(InputError, match=ADVICE):
            site.platform.ingest.events(tmp_path / "in.csv", metric="signup")
        assert site.values() == [182, 1, 3]


@pytest.mark.parametrize("cell", ["182", "$5", "false", ""])
def test_a_column_that_may_be_the_value_is_not_passed_over_unless_the_events_are_counted(site, load, cell):
    text = f"user_id,timestamp,taken\nann,TIME,{cell}\n"
    with pytest.raises(InputError, match=f"--column value=NAME.*{ADVICE}"):
        load(text, metric="signup")
    count_them(site)
    assert load(text, metric="signup").accepted == 1


@pytest.mark.parametrize("name", ["in.parquet", "in.json", "in.xlsx"])
def test_every_format_tells_a_label_from_what_may_be_the_value(site, tmp_path, name):
    def load(**others):
        frame, path = pd.DataFrame([{"user_id": "ann", "timestamp": TIME, **others}]), tmp_path / name
        if name == "in.parquet":
            duckdb.from_df(frame).write_parquet(str(path))
        else:
            frame.to_excel(path, index=False) if name == "in.xlsx" else frame.to_json(path, orient="records")
        return site.platform.ingest.events(path, metric="signup")

    with pytest.raises(InputError, match=ADVICE):
        load(taken=182)
    assert load(plan="pro").accepted == 1


def test_a_file_may_mix_events_with_measurements(site, load):
    text = "user_id,metric,value,timestamp\nann,signup,,TIME\nann,lcp,900,TIME\nbob,lcp,,TIME\n"
    assert load(text).rejected == 2
    count_them(site)
    assert [reject.line for reject in load(text).files[0].first_rejects] == [4]
    assert load("user_id,metric,timestamp\nbob,signup,TIME\nbob,lcp,TIME\n").rejected == 1
    assert site.values() == [900, 1, 1]


def test_an_empty_cell_of_a_wide_file_is_no_event(site, load):
    count_them(site)
    load("user_id,signup,timestamp\nann,1,TIME\nbob,,TIME\n")
    assert [each["user_id"] for each in stored(site.platform)] == ["ann"]


def test_several_kinds_of_event_are_not_pooled_under_one_name(load):
    with pytest.raises(InputError, match="more than one metric"):
        load("user_id,event,timestamp\nann,signup,TIME\nbob,login,TIME\n", metric="signup")
