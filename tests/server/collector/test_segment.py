from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from growthbook import Experiment, GrowthBook
from segment.analytics import Client as Segment

from tests.support.collector import call, stored


def track(name, properties, **fields):
    return {"type": "track", "userId": "ann", "event": name, "properties": properties, **fields}


@pytest.mark.parametrize("gzip", [False, True])
def test_segments_library_delivers_an_experiment(each_site, gzip):
    each_site.platform.experiments.create("lazy", {"control": 1, "treatment": 1}, ["Page Load:p75"])
    values = np.random.default_rng(1).lognormal(7, 0.5, (200, 2))
    errors = []
    segment = Segment(
        each_site.key,
        host=each_site.url,
        gzip=gzip,
        upload_interval=0.05,
        on_error=lambda *why: errors.append(why),
    )
    start = datetime.now(UTC) - timedelta(hours=1)
    for user, loads in enumerate(values.tolist()):
        viewed = {"experiment_id": "lazy", "variation_id": ("control", "treatment")[user % 2]}
        segment.identify(f"u{user}", {"email": "ann@example.com"})
        segment.track(f"u{user}", "Experiment Viewed", viewed, timestamp=start)
        segment.page(f"u{user}", name="Home")
        segment.track(f"u{user}", "Signed Up")
        for load in loads:
            segment.track(f"u{user}", "Page Load", {"value": load, "device": "mobile"})
    segment.shutdown()
    assert errors == []
    (result,) = each_site.platform.analyze("lazy").to_dict()["results"]
    assert (result["control"]["users"], result["treatment"]["events"]) == (100, 200)
    assert result["control"]["estimate"] == pytest.approx(np.quantile(values[::2], 0.75))
    assert result["treatment"]["estimate"] == pytest.approx(np.quantile(values[1::2], 0.75))


def test_growthbooks_sdk_assigns_from_our_config_as_our_client_does(site):
    site.platform.experiments.create("lazy", {"old": 2, "new": 1}, coverage=0.6)
    (split,) = call(site.url, "/v1/config", key=site.key).json()["experiments"]
    experiment = Experiment(
        key=split["key"],
        variations=split["variants"],
        meta=[{"key": name} for name in split["variants"]],
        weights=split["weights"],
        coverage=split["coverage"],
        hashVersion=2,
    )
    viewed = []

    def on_viewed(experiment, result, **_):
        properties = {"experiment_id": experiment.key, "variation_id": result.key}
        viewed.append(track("Experiment Viewed", properties, userId=result.hashValue))

    users = [f"u{number}" for number in range(100)]
    theirs = [
        GrowthBook(attributes={"id": user}, on_experiment_viewed=on_viewed).run(experiment).value
        for user in users
    ]
    site.post({"batch": viewed}, "/v1/batch")
    logged = [(row["user_id"], row["variant"]) for row in stored(site.platform, "exposures")]
    with site.client() as client:
        assert [client.assign("lazy", user) for user in users] == theirs
    assert 40 < len(logged) < 80
    assert [(row["user_id"], row["variant"]) for row in stored(site.platform, "exposures")] == logged * 2


def test_the_key_may_be_in_the_body(site):
    message = track("lcp", {"value": "812.5"}, context={"page": {"path": "/cart"}, "ip": "192.0.2.1"})
    assert site.post(message | {"writeKey": "wrong"}, "/v1/track", key=None).status == 401
    assert (
        site.post(message | {"writeKey": site.key, "a": " " * 600_000}, "/v1/track", key=None).status == 413
    )
    assert site.post(message | {"writeKey": site.key}, "/v1/track", key=None).json()["success"] is True
    assert [(row["name"], row["value"], row["page"]) for row in stored(site.platform)] == [
        ("lcp", 812.5, "/cart")
    ]


def test_a_web_vitals_id_revises_and_a_products_id_does_not(site):
    batch = [
        track("INP", {"id": "v6-1", "value": 200}, messageId="1", timestamp="2026-03-04T09:30:00Z"),
        track("INP", {"id": "v6-1", "value": 80}, messageId="2", timestamp="2026-03-04T09:30:05Z"),
        track("Order", {"id": "sku-1", "value": 10}, messageId="3", timestamp="2026-03-04T09:30:00Z"),
        track("Order", {"id": "sku-1", "value": 11}, messageId="4", timestamp="2026-03-04T09:30:05Z"),
    ]
    site.post({"batch": batch}, "/v1/batch")
    assert site.post({"batch": batch}, "/v1/batch").json()["duplicates"] == 4
    assert site.values() == [80, 10, 11]


def test_a_restored_page_has_no_ttfb(site):
    reports = {"navigate": 120, "back-forward-cache": 0, "soft-navigation": 0}
    batch = [
        track("TTFB", {"id": how, "value": value, "navigationType": how}) for how, value in reports.items()
    ]
    site.post({"batch": batch}, "/v1/batch")
    assert site.values() == [120]


def test_an_exposures_name_is_used_when_only_it_is_ours(site):
    site.platform.experiments.create("lazy", ["control", "treatment"])
    both = {
        "experiment_id": "e-91",
        "experiment_name": "lazy",
        "variation_id": 1,
        "variation_name": "treatment",
    }
    unknown = {"experiment_id": "other", "experiment_name": "Other Test", "variation_id": 0}
    site.post(
        {"batch": [track("Experiment Viewed", properties) for properties in (both, unknown)]}, "/v1/batch"
    )
    rows = stored(site.platform, "exposures")
    assert [(row["name"], row["variant"]) for row in rows] == [("lazy", "treatment"), ("other", "0")]


def test_other_calls_are_skipped_and_errors_name_their_place_in_the_batch(site):
    batch = [{"type": "identify"}, track("Rated", {"value": "good"}), track("lcp", {"value": 1}, userId=None)]
    receipt = site.post({"batch": batch}, "/v1/batch").json()
    assert (receipt["skipped"], [error["index"] for error in receipt["errors"]]) == (2, [2])
    assert site.post({"userId": "ann", "properties": {"value": 1}}, "/v1/page").json()["skipped"] == 1


def test_a_boolean_value_is_one_or_zero(site):
    site.post({"batch": [track("Paid", {"value": True}), track("Paid", {"value": False})]}, "/v1/batch")
    assert sorted(row["value"] for row in stored(site.platform, "events")) == [0, 1]


def test_numbers_name_an_experiment_and_its_variants_as_text_does(each_site):
    each_site.platform.experiments.create("42", ["control", "treatment"])
    viewed = [{"experiment_id": key, "variation_id": 1, "variation_name": "treatment"} for key in (42, 42.0)]
    batch = [track("Experiment Viewed", each, userId=user) for user, each in enumerate(viewed)]
    each_site.post({"batch": batch}, "/v1/batch")
    rows = stored(each_site.platform, "exposures")
    assert [(row["name"], row["variant"]) for row in rows] == [("42", "treatment")] * 2


@pytest.mark.parametrize(
    "times",
    [
        {"timestamp": "2026-03-04T09:30:00Z", "originalTimestamp": "2026-03-04T11:30:00Z"},
        {"originalTimestamp": "2026-03-04T11:30:00Z"},
    ],
)
def test_a_replayed_message_keeps_its_time(each_site, times):
    # The phone's clock was two hours ahead.
    delivery = {"sentAt": "2026-03-04T11:30:10Z", "receivedAt": "2026-03-04T09:30:10Z"}
    each_site.post(track("alone", {"value": 1}, **times, **delivery), "/v1/track")
    batch = [track("batched", {"value": 1}, **times, **delivery)]
    each_site.post({"batch": batch, "sentAt": delivery["sentAt"]}, "/v1/batch")
    meant = datetime(2026, 3, 4, 9, 30, tzinfo=UTC).timestamp() * 1e6
    assert [row["time_us"] for row in stored(each_site.platform)] == [meant] * 2


def test_a_vital_revised_across_a_login_counts_once(each_site):
    for user, value in ((None, 200), ("ann", 320)):
        each_site.post(
            track("INP", {"id": "v6-1", "value": value}, userId=user, anonymousId="a"), "/v1/track"
        )
    assert [(row["user_id"], row["value"]) for row in stored(each_site.platform)] == [("ann", 320)]


@pytest.mark.parametrize("path", ["/v1/batch", "/v1/import", "/v1/b"])
def test_a_batchs_context_fills_what_its_messages_leave_out(site, path):
    context = {"app": {"version": "4.1"}, "os": {"name": "iOS"}}
    batch = [track("lcp", {"value": 1}), track("lcp", {"value": 2}, context={"os": {"name": "Android"}})]
    site.post({"batch": batch, "context": context, "writeKey": site.key}, path, key=None)
    labels = [(row["release"], row["os"]) for row in stored(site.platform)]
    assert labels == [("4.1", "iOS"), ("4.1", "Android")]


def test_the_browser_librarys_short_paths(site):
    message = {"userId": "ann", "event": "lcp", "properties": {"value": 1}, "writeKey": site.key}
    options = {"key": None, "headers": {"Content-Type": "text/plain", "Origin": "https://shop.example.com"}}
    receipts = [site.post(message, f"/v1/{letter}", **options).json() for letter in "tipsga"]
    assert [(each["accepted"], each["skipped"]) for each in receipts] == [(1, 0), *[(0, 1)] * 5]


def test_plain_calls_and_revenue_count_when_a_metric_asks_for_them(site):
    metrics = site.platform.metrics
    metrics.add("signups", base="Signed Up", per_user="any")
    metrics.add("revenue", base="Order Completed", per_user="sum")
    metrics.add("Shared")
    metrics.add("Page Load", unit="ms")
    errors = []
    segment = Segment(site.key, host=site.url, upload_interval=0.05, on_error=lambda *why: errors.append(why))
    for name, properties in [
        ("Signed Up", {"plan": "pro", "seats": 3}),
        ("Signed Up", {"value": "high"}),
        ("Order Completed", {"revenue": 25.5, "total": 30}),
        ("Order Completed", {"total": "12"}),
        ("Shared", {}),
        ("Order Refunded", {"revenue": 9}),
        ("Clicked", {}),
        ("Order Completed", {"revenue": "$5"}),
        ("Order Completed", {}),
        ("Page Load", {}),
    ]:
        segment.track("ann", name, properties)
    segment.shutdown()
    assert errors == []
    assert [(row["name"], row["value"]) for row in stored(site.platform)] == [
        *[("Signed Up", 1)] * 2,
        ("Order Completed", 25.5),
        ("Order Completed", 12),
        ("Shared", 1),
    ]
    reasons = sorted(each.reason for each in site.platform.ingest.rejects().rejects)
    assert reasons == ["value '$5' is not a number", "value is missing", "value is missing"]


def test_a_nested_property_leaves_its_dimension_to_the_context(site):
    message = track("lcp", {"value": 1, "page": {"title": "Cart"}}, context={"page": {"path": "/cart"}})
    assert site.post(message, "/v1/track").status == 200
    assert [row["page"] for row in stored(site.platform)] == ["/cart"]
