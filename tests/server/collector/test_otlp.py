import contextlib
import gzip
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from google.rpc.status_pb2 import Status
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openfeature.evaluation_context import EvaluationContext
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.trace import SpanKind, StatusCode

from quantab_platform.server import Limits
from tests.support import sdks
from tests.support.collector import call, connect, open_site, stored
from tests.support.otlp import (
    ANN,
    JSON,
    MESSAGES,
    PROTOBUF,
    START_NS,
    document,
    encode,
    flag,
    pairs,
    record,
    span,
    vital,
)

each_encoding = pytest.mark.parametrize("encoding", [PROTOBUF, JSON])


def export(site, signal, items, encoding, resource=None, **options):
    """Send spans or records, and return the partial success, which is empty after a whole one."""
    body = encode(signal, document(signal, items, resource), encoding)
    reply = site.post(body, f"/v1/{signal}", headers={"Content-Type": encoding}, **options)
    assert (reply.status, reply.headers["Content-Type"]) == (200, encoding), reply.content
    answer = (
        reply.json() if encoding == JSON else MessageToDict(MESSAGES[signal][1].FromString(reply.content))
    )
    assert answer != {"partialSuccess": {}}
    return answer.get("partialSuccess", {})


def rows(site, *fields, kind="events"):
    return [tuple(map(row.get, fields)) for row in stored(site.platform, kind)]


@pytest.mark.parametrize("compression", [Compression.NoCompression, Compression.Gzip])
def test_a_service_is_assigned_by_openfeature_and_measured_by_opentelemetry(each_site, cli, compression):
    platform = each_site.platform
    platform.experiments.create("lazy", ["old", "new"], ["request_time:p50", "request_failed:mean"])
    platform.guardrails.add("lazy", "request_time:p50", "50ms")
    platform.guardrails.add("lazy", "request_failed:mean", "1pp")
    flags, provider = sdks.openfeature(each_site), sdks.traces(each_site, compression=compression)
    tracer, sent = provider.get_tracer("shop"), {"old": [], "new": []}
    for user in range(60):
        variant = flags.get_string_value("lazy", "old", EvaluationContext(f"u{user}"))
        end_ns, ms, failed = time.time_ns(), 1_000 + user, user % 5 == 0
        attributes = {"user.id": f"u{user}", "http.route": "/cart/{id}", "url.path": f"/cart/{user}"}
        request = tracer.start_span("GET", None, SpanKind.SERVER, attributes, start_time=end_ns - ms * 10**6)
        tracer.start_span("SELECT", kind=SpanKind.CLIENT, attributes=attributes).end()
        request.set_status(StatusCode.ERROR if failed else StatusCode.UNSET)
        request.end(end_ns)
        sent[variant].append((ms, failed))
    provider.shutdown()
    analysis = platform.analyze("lazy")
    timed, failures = analysis.to_dict()["results"]
    for arm, variant in (("control", "old"), ("treatment", "new")):
        times, failed = np.array(sent[variant]).T
        assert timed[arm]["estimate"] == pytest.approx(np.median(times))
        assert failures[arm]["estimate"] == pytest.approx(failed.mean())
    assert set(rows(each_site, "page")) == {("/cart/{id}",)}
    shown = cli("analyze", "lazy").output
    assert re.search(r"request_time:p50.*?1,0\d\d(\.\d+)? ms", shown, re.DOTALL)
    assert re.search(rf"request_failed:mean.*? {int(100 * failed.mean())}\.\d+%", shown, re.DOTALL)


def test_the_sdks_events_give_vitals_and_exposures(site):
    provider = sdks.logs(site, {"enduser.pseudo.id": "phone", "service.version": "2.1"})
    logger = provider.get_logger("shop")
    logger.emit(event_name="feature_flag.evaluation", attributes=flag("split"))
    for value in (900.0, 1200.5):
        logger.emit(event_name="browser.web_vital", attributes=vital("lcp", value))
    logger.emit(event_name="browser.web_vital", body={"name": "CLS", "value": 0, "id": "v2", "delta": 0})
    logger.emit(body="The cart is empty.")
    provider.shutdown()
    assert rows(site, "name", "value", "anonymous_id", "release") == [
        ("lcp", 1200.5, "phone", "2.1"),
        ("cls", 0, "phone", "2.1"),
    ]
    assert rows(site, "name", "variant", "user_id", kind="exposures") == [("lazy", "treatment", "ann")]


def test_a_span_is_stored_once_in_whichever_encoding_it_is_sent_again(each_site):
    spans = [span(1), span(2), span(2, traceId="cd" * 16)]
    assert [export(each_site, "traces", spans, each) for each in (JSON, PROTOBUF, JSON)] == [{}] * 3
    end_us = START_NS // 1000 + 250_000
    expected = [("request_failed", 0, end_us)] * 3 + [("request_time", 250, end_us)] * 3
    assert sorted(rows(each_site, "name", "value", "time_us")) == expected


@each_encoding
def test_a_request_failed_if_its_status_or_its_http_code_says_so(site, encoding):
    cases = [(0, 200, 0), (0, 404, 0), (0, 503, 1), (2, 200, 1), (1, 500, 0)]
    spans = [
        span(number, ANN | {"http.response.status_code": code}, status={"code": status})
        for number, (status, code, _) in enumerate(cases)
    ]
    export(site, "traces", spans, encoding)
    failed = [value for name, value in rows(site, "name", "value") if name == "request_failed"]
    assert failed == [expected for *_, expected in cases]


@each_encoding
def test_spans_without_a_user_are_counted_and_reported_and_not_stored(site, encoding, caplog):
    nobody = [{}, {"session.id": "s1"}, {"enduser.id": "anonymous"}, {"user.id": ""}]
    spans = [*map(span, range(4), nobody), span(5, {}, kind=3), span(6, {"enduser.id": 7}), span(7, ms=-1)]
    for _ in range(2):
        answer = export(site, "traces", spans, encoding)
    assert answer["rejectedSpans"] == "5"
    assert re.search(r"user: 4\. Set user\.id.*ends before", answer["errorMessage"])
    assert rows(site, "user_id") == [("7",)] * 2
    assert caplog.text.count("name no user") == 1
    metrics = call(site.url, "/metrics", key=site.platform.keys.create("me", "read").secret).content
    assert b'quantab_rows_total{outcome="userless"} 8.0' in metrics


@each_encoding
def test_only_a_random_evaluation_is_an_exposure(site, encoding):
    site.platform.experiments.create("visitors", ["control", "treatment"], id="anonymous_id")
    name = "feature_flag.evaluation"
    others = ["targeting_match", "static", "default", "cached", "disabled", "stale", "unknown", "error"]
    assert export(site, "logs", [record(name, flag(reason)) for reason in others], encoding) == {}
    answer = export(site, "logs", [record(name, flag(None)), record(name, flag("split", None))], encoding)
    assert answer["rejectedLogRecords"] == "1"
    assert "result.reason" in answer["errorMessage"]
    assert rows(site, kind="exposures") == []

    older = {
        "feature_flag.key": "lazy",
        "feature_flag.variant": "b",
        "feature_flag.evaluation.reason": "SPLIT",
    }
    valued = {
        "feature_flag.key": "on",
        "feature_flag.result.value": True,
        "feature_flag.result.reason": "split",
    }
    records = [record(name, flag("split", "phone", "visitors")), record("", {"event.name": name, **valued})]
    assert export(site, "logs", records, encoding, resource=ANN) == {}
    event = {"name": "feature_flag", "timeUnixNano": START_NS, "attributes": pairs(older)}
    assert export(site, "traces", [span(1, kind=1, events=[event])], encoding) == {}
    assert rows(site, "name", "variant", "user_id", "anonymous_id", kind="exposures") == [
        ("visitors", "treatment", "ann", "phone"),
        ("on", "true", "ann", None),
        ("lazy", "b", "ann", None),
    ]


@each_encoding
def test_a_vital_needs_its_value_and_a_restored_page_has_no_ttfb(site, encoding):
    vitals = [vital("lcp", None), vital("ttfb", 0, navigation_type="back-forward-cache"), vital("inp", 40)]
    records = [record("browser.web_vital", each | {"device": "mobile"}) for each in vitals]
    answer = export(site, "logs", records, encoding, resource=ANN)
    assert (answer["rejectedLogRecords"], "value is missing" in answer["errorMessage"]) == ("1", True)
    assert rows(site, "name", "value", "device") == [("inp", 40, "mobile")]


def test_request_time_is_in_the_unit_that_it_is_registered_with_and_else_in_ms(site):
    assert site.platform.metrics.add("request_time", cap=30_000).unit == "ms"
    site.platform.metrics.set("request_time", unit="s")
    export(site, "traces", [span(1)], JSON)
    assert rows(site, "name", "value")[0] == ("request_time", 0.25)


def test_a_key_tied_to_request_time_loses_no_span(site):
    key = site.platform.keys.create("tied", metrics=["request_time"]).secret
    assert export(site, "traces", [span(1)], JSON, key=key)["rejectedSpans"] == "0"
    assert rows(site, "name") == [("request_time",)]


@each_encoding
def test_a_refusal_is_a_status_in_the_requests_encoding(sqlite_url, encoding):
    with open_site(sqlite_url, Limits(rows=2, body_bytes=5_000)) as site:
        headers = {"Content-Type": f"{encoding}; charset=utf-8"}
        many = encode("traces", document("traces", [span(number) for number in range(3)]), encoding)
        for status, body, options in [
            (401, many, {"key": None, "headers": headers}),
            (413, many, {"headers": headers}),
            (413, gzip.compress(b" " * 6_000), {"headers": headers | {"Content-Encoding": "gzip"}}),
            (400, b'{"resourceSpans": [7]}', {"headers": headers}),
        ]:
            reply = site.post(body, "/v1/traces", **options)
            assert reply.status == status
            assert reply.json()["message"] if encoding == JSON else Status.FromString(reply.content).message
        assert site.post(b"{}" if encoding == JSON else b"", "/v1/logs", headers=headers).status == 200
        assert site.post(b"{}", "/v1/traces", headers={"Content-Type": "text/plain"}).status == 415


def test_a_slow_upload_gets_a_status_that_exporters_retry(sqlite_url):
    with (
        open_site(sqlite_url, Limits(upload_seconds=0.05)) as site,
        contextlib.closing(connect(site.url)) as line,
    ):
        line.request(
            "POST", "/v1/traces", headers={"Authorization": f"Bearer {site.key}", "Content-Length": 9}
        )
        assert line.getresponse().status == 503


def places(value, path=()):
    yield path
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield from places(child, (*path, key))


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_json_of_any_wrong_shape_is_refused_or_read_and_never_retried(site, data):
    event = {"name": "feature_flag", "attributes": pairs(flag("split"))}
    body = {"kvlistValue": {"values": pairs({"name": "lcp", "value": 1.5})}}
    signal, item = data.draw(
        st.sampled_from(
            [
                ("traces", span(1, ANN | {"http.route": "/"}, events=[event], status={"code": 2})),
                ("logs", record("browser.web_vital", ANN, body=body)),
            ]
        )
    )
    parent = whole = document(signal, [item])
    *path, last = data.draw(st.sampled_from(list(places(whole))[1:]))
    for key in path:
        parent = parent[key]
    parent[last] = data.draw(
        st.sampled_from([None, True, -1, 1e999, 10**400, "", "x\0", [], [[]], {"a": {}}])
    )
    assert site.post(whole, f"/v1/{signal}", headers={"Content-Type": JSON}).status in (200, 400)


def test_protobuf_is_not_loaded_until_a_request_needs_it():
    code = "import sys, quantab_platform.server; sys.exit('google.protobuf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
