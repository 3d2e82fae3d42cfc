"""One measurement has one metric and one rule for booleans, however it arrives."""

import json
from itertools import count

import numpy as np
import pytest

from tests.ingest.stored import stored
from tests.support.data import add_events

DAY = "2026-03-01T00:00:00Z"


@pytest.fixture
def send(site, tmp_path):
    """Sends a value as a saved object, over HTTP and through Segment, and counts the rejected."""
    numbers = count()

    def by_every_path(metric, value):
        saved, direct, tracked = (f"u{next(numbers)}" for _ in range(3))
        row = {"user_id": saved, "name": metric, "value": value, "timestamp": DAY}
        (path := tmp_path / "saved.jsonl").write_text(json.dumps(row))
        message = {"userId": tracked, "event": metric, "properties": {"value": value}}
        return [
            site.platform.ingest.events(path, columns={"metric": "name"}).rejected,
            site.send({"user_id": direct, "metric": metric, "value": value})["rejected"],
            site.post(message, "/v1/track").json()["rejected"],
        ]

    return by_every_path


def metrics(site):
    return sorted(row["metric"] for row in stored(site.platform))


@pytest.mark.parametrize("value", [False, True, " FALSE"])
def test_a_boolean_is_no_time_or_size(site, send, value):
    for name, unit in {"wait": "s", "weight": "kB", "paid": ""}.items():
        site.platform.metrics.add(name, unit=unit)

    for name in ("wait", "weight", "page_load", "request_time", "LCP", "cls"):
        assert send(name, value) == [1, 1, 1]
    assert send("paid", value) == [0, 0, 0]
    assert site.values() == [value is True] * 3


def test_the_python_client_does_not_turn_a_boolean_into_a_time(site):
    with site.client() as client:
        for metric in ("page_load", "paid"):
            client.track(metric, "ann", False)
            client.track(metric, "ann", np.False_)

    assert metrics(site) == ["paid"] * 2


def test_a_web_vital_is_in_lower_case_and_no_other_name_is_touched(site, send):
    for name in ("LCP", "lcp", "Paid"):
        send(name, 5)

    assert metrics(site) == ["Paid"] * 3 + ["lcp"] * 6


@pytest.mark.parametrize(
    "name_it",
    [
        lambda platform: platform.metrics.add("LCP"),
        lambda platform: platform.experiments.create("e", ["control", "b"], ["LCP:p75"]),
        lambda platform: add_events(platform.store, "LCP", ["old"], [5]),
    ],
    ids=["metric", "experiment", "events"],
)
def test_a_store_keeps_the_spelling_that_it_has(site, send, name_it):
    name_it(site.platform)

    for name in ("LCP", "lcp"):
        assert send(name, 5) == [0, 0, 0]

    assert set(metrics(site)) == {"LCP"}


def test_a_store_with_both_spellings_keeps_them_apart(site, send):
    site.platform.metrics.add("lcp")
    add_events(site.platform.store, "LCP", ["old"], [5])

    for name in ("LCP", "lcp"):
        send(name, 5)

    assert metrics(site) == ["LCP"] * 4 + ["lcp"] * 3


def test_a_key_can_send_the_spelling_that_it_is_tied_to(site):
    key = site.platform.keys.create("tied", metrics=["LCP"]).secret

    assert site.send({"user_id": "ann", "metric": "LCP", "value": 5}, key=key)["accepted"] == 1


def test_an_option_and_a_wide_file_follow_the_store_too(site, tmp_path):
    site.platform.metrics.add("LCP", unit="ms")
    (wide := tmp_path / "wide.csv").write_text(f"user_id,lcp (s),timestamp\na,1.5,{DAY}\n")
    (bare := tmp_path / "bare.csv").write_text(f"user_id,value,timestamp\nb,7,{DAY}\n")

    site.platform.ingest.events([wide, bare], metric="lcp")
    site.platform.ingest.events(bare, metric="INP")

    found = [(row["metric"], row["value"]) for row in stored(site.platform)]
    assert found == [("LCP", 1500), ("INP", 7), ("LCP", 7)]
