"""Times, durations, shares, tolerances, names and secrets, as people write them."""

import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantab_platform.domain.destination import Destination
from quantab_platform.domain.experiment import Variant
from quantab_platform.domain.guardrail import Tolerance
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.schedule import Schedule
from quantab_platform.domain.secrets import reveal, scrub
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import check_name, parse_pairs, printable
from quantab_platform.domain.times import format_duration, from_us, iso, parse_duration, parse_time, to_us
from quantab_platform.domain.units import parse_share
from quantab_platform.errors import InputError

NOON = datetime(2026, 3, 4, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    "text",
    ["2026-03-04T12:00:00Z", "2026-03-04 12:00", "2026-03-04t14:00+02:00", "2026-03-04 12:00:00 UTC", NOON],
)
def test_a_time_is_utc_whatever_the_zone_of_the_host(text, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        parsed = parse_time(text)
    time.tzset()
    assert (parsed, parsed.tzinfo) == (NOON, UTC)


def test_a_bare_date_is_the_midnight_that_begins_it():
    assert parse_time(date(2026, 3, 4)) == NOON - timedelta(hours=12)


@given(st.integers(0, 2**54))
def test_times_survive_every_form_to_the_microsecond(microseconds):
    assert to_us(parse_time(iso(from_us(microseconds)))) == microseconds


@given(st.timedeltas(timedelta(0), timedelta(days=3650)))
def test_a_duration_reads_back_as_written(duration):
    assert parse_duration(format_duration(duration)) == duration


@pytest.mark.parametrize(("text", "seconds"), [("1h30m", 5400), ("2w", 1209600), ("250ms", 0.25), ("0", 0)])
def test_durations(text, seconds):
    assert parse_duration(text).total_seconds() == seconds


@pytest.mark.parametrize(
    ("text", "share"), [("2%", 0.02), ("7 %", 0.07), ("100%", 1), ("0.25", 0.25), (1.0, 1)]
)
def test_shares(text, share):
    assert parse_share("coverage", text) == share


@pytest.mark.parametrize(
    ("read", "texts"),
    [
        (parse_time, ["03/04/2026", "tomorrow", "0001-01-01T00:00+14:00", ""]),
        (parse_duration, ["30", "-5m", "", "1y", "999999999w"]),
        (lambda text: parse_share("coverage", text), ["20", "1", "101%", "-1%", "5ms", float("nan")]),
        (Tolerance.parse, ["5", "-5%", "%", "nan%", "1,5%"]),
        (Variant.parse, ["a=0", "a=-1", "a=nan", "a=inf", "a=half", "=50"]),
        (Measure.parse, ["page_load", ":p90", "page_load:p100", "page_load:median"]),
        (Schedule.parse, ["often", "0s", "* * *"]),
        (lambda text: check_name("name", text), ["", " a", "a\n", "a\x1b[31m", "\ud800", "a" * 129, 7]),
        (lambda texts: parse_pairs("filter", texts), [["device"], ["device="], ["os=a", "os=b"]]),
    ],
)
def test_what_is_unclear_is_refused(read, texts):
    for text in texts:
        with pytest.raises(InputError):
            read(text)


@given(st.text() | st.text("0123456789.:=%-+eTZ pmsh", max_size=24))
def test_any_text_is_read_or_refused_with_a_message(text):
    for read in (parse_time, parse_duration, Tolerance.parse, Variant.parse, Measure.parse, Schedule.parse):
        with suppress(InputError):
            assert read(text) is not None


@pytest.mark.parametrize(
    ("tolerance", "unit", "statistic", "margin"),
    [
        ("7%", "", "p90", 0.07),
        ("5%", "ms", "over3000", 0.05),
        ("100ms", "ms", "p90", 100),
        ("0.1s", "ms", "p90", 100),
        ("100 ms", "seconds", "mean", 0.1),
        ("2KiB", "bytes", "p50", 2048),
        ("0.5pp", "ms", "over3000", 0.005),
        ("0.5pp", "", "mean", 0.005),
        ("0.5pp", "errors", "mean", 0.005),
        ("0.5pp", "%", "mean", 0.5),
        ("0.02units", "", "p75", 0.02),
        ("3fps", "fps", "p5", 3),
    ],
)
def test_a_tolerance_converts_to_the_unit_of_its_metric(tolerance, unit, statistic, margin):
    parsed = Tolerance.parse(tolerance)
    assert parsed.margin(Metric(name="m", unit=unit), Statistic.parse(statistic)) == margin
    assert Tolerance.parse(str(parsed)) == parsed


@pytest.mark.parametrize(
    ("tolerance", "metric", "statistic", "advice"),
    [
        ("100ms", {}, "p90", "quantab metric set m --unit"),
        ("100ms", {"unit": "bytes"}, "p90", "Give it in bytes"),
        ("100ms", {"unit": "ms"}, "over3000", "percentage points"),
        ("0.5pp", {"unit": "ms"}, "p90", "only a share"),
        ("0.5pp", {"unit": "s"}, "mean", "only a share"),
        ("0.5pp", {"unit": "kB"}, "mean", "only a share"),
        ("0.5pp", {}, "p90", "only a share"),
        ("100%", {"better": "higher"}, "p5", "less than 100%"),
    ],
)
def test_a_tolerance_that_does_not_fit_is_never_guessed_at(tolerance, metric, statistic, advice):
    with pytest.raises(InputError, match=advice):
        Tolerance.parse(tolerance).margin(Metric(name="m", **metric), Statistic.parse(statistic))


def test_a_metric_name_may_hold_spaces_and_colons():
    assert Measure.parse("api: Page Load:P99.90") == Measure("api: Page Load", Statistic("quantile", 0.999))


def test_control_characters_are_spelled_out():
    assert printable("é日\x1b[2J\n\u202e") == "é日\\x1b[2J\\n\\u202e"


def test_a_destination_shows_no_credential():
    destination = Destination(name="team", url="slack://hunter2/hunter2", secret="hunter2")
    assert "hunter2" not in f"{destination!r} {destination.to_dict()}"
    assert Destination.from_dict(destination.to_stored()) == destination


def test_a_reference_is_looked_up_in_the_environment():
    assert reveal("env:HOOK", {"HOOK": "value"}) == "value"
    with pytest.raises(InputError, match="HOOK is not set"):
        reveal("env:HOOK", {})


@pytest.mark.parametrize(
    "url",
    ["postgresql://me:hunter2@db/x", "postgresql://me:a/b@hunter2@db", "trino://db?access_token=hunter2"],
)
def test_passwords_are_scrubbed_from_messages(url):
    assert "hunter2" not in scrub(f"Could not open {url}: refused")


def test_scrubbing_leaves_an_ordinary_address_alone():
    message = "Listening on http://127.0.0.1:8000/docs for me@example.com"
    assert scrub(message) == message
