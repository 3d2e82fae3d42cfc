"""A protocol is only a decoder, a reader and a reply: all else comes from the collector."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantab_platform.server.collector.protocols import ROUTES
from quantab_platform.server.collector.protocols.route import Call, Reply, Route, decode_json, json_reply
from quantab_platform.server.collector.uploads import Upload
from quantab_platform.server.refusals import Limits, RefusedError
from tests.support.collector import call


def read_lines(lines, request):
    shared = {"metric": request.name, "user_id": "u", "timestamp": "2024-01-01T00:00:00Z"}
    rows = [{**shared, "event_id": line, "value": line} for line in lines]
    return Upload({"events": dict(enumerate(rows))}, None)


@pytest.fixture(autouse=True)
def _new_routes(monkeypatch):
    lines = Route(
        "/lines/{name}",
        "",
        lambda done, _: Reply(
            202, b"%d %d %d" % (done.counts.accepted, done.counts.duplicates, done.counts.rejected), []
        ),
        decode=lambda content, _: content.decode().split(),
        read=read_lines,
        refuse=lambda error, _: Reply(error.status, error.code.encode(), []),
    )
    echo = Route("/echo", "", lambda document, _: json_reply(document))
    for route in (lines, echo):
        monkeypatch.setitem(ROUTES, route.path, route)


def test_a_new_protocol_gets_keys_checks_and_deduplication(site):
    assert call(site.url, "/lines/load", b"1").content == b"unauthorized"
    answer = site.post(b"1 2 many", "/lines/load")
    assert (answer.status, answer.content) == (202, b"2 0 1")
    assert site.post(b"2 3", "/lines/load").content == b"1 1 0"


def test_a_route_that_stores_nothing_gets_keys_and_limits(site):
    assert call(site.url, "/echo", {"a": 1}).status == 401
    assert site.post({"a": 1}, "/echo").json() == {"a": 1}
    assert site.post(b"[" * 40 + b"]" * 40, "/echo").json()["code"] == "too-deep"


TEXTS = st.text('[]{}"\\a嬢', max_size=5)
VALUES = st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12)


def depth(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(TEXTS, VALUES, min_size=1), st.sampled_from(["utf-8", "utf-16"]))
def test_nesting_is_limited_exactly_whatever_the_strings_hold(document, encoding):
    def decode(limit):
        content = bytearray(json.dumps(document, ensure_ascii=False).encode(encoding))
        return decode_json(content, Call({}, b"", "", Limits(nesting=limit), None, None))

    assert decode(depth(document)) == document
    with pytest.raises(RefusedError, match="nested"):
        decode(depth(document) - 1)
