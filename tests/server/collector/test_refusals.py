import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantab_platform.server import Limits
from tests.support.collector import call, connect, event, open_site
from tests.support.waiting import wait_until

GZIP = {"Content-Encoding": "gzip"}
EMPTY = b'{"events":[]}'


def nested(depth):
    return b'{"events":[],"a":%b}' % (b"[" * (depth - 1) + b"]" * (depth - 1))


def test_each_limit_and_malformed_body_has_its_answer(site):
    size = Limits().body_bytes
    for body, headers, status, code in [
        (EMPTY.ljust(size), {}, 200, None),
        (EMPTY.ljust(size + 1), {}, 413, "body-too-large"),
        (iter([EMPTY, b" " * size]), {}, 413, "body-too-large"),
        (gzip.compress(EMPTY.ljust(size)), GZIP, 200, None),
        (gzip.compress(EMPTY.ljust(5 * size)), GZIP, 413, "body-too-large"),
        (gzip.compress(EMPTY)[:-3], GZIP, 400, "invalid-gzip"),
        (gzip.compress(EMPTY) * 2, GZIP, 400, "invalid-gzip"),
        (EMPTY, GZIP, 400, "invalid-gzip"),
        (EMPTY, {"Content-Encoding": "br"}, 415, "unsupported-encoding"),
        (nested(32), {}, 200, None),
        (nested(33), {}, 400, "too-deep"),
        (nested(100_000), {}, 400, "too-deep"),
        ({"events": [], "a": "[" * 100}, {}, 200, None),
        ({"events": [0] * 10_001}, {}, 413, "too-many-rows"),
        (b"\xef\xbb\xbf" + EMPTY, {}, 200, None),
        (b"", {}, 400, "invalid-json"),
        (b'{"events":["\xff"]}', {}, 400, "invalid-json"),
        (b'{"events":[%b]}' % (b"9" * 10_000), {}, 400, "invalid-json"),
        ([event()], {}, 400, "invalid-body"),
        (event(), {}, 400, "invalid-body"),
        ({"events": event()}, {}, 400, "invalid-body"),
    ]:
        reply = site.post(body, headers=headers)
        assert (reply.status, reply.json().get("code")) == (status, code), str(body)[:80]
    assert call(site.url, "/v1/events", key=site.key).status == 405
    assert call(site.url, "/healthz", headers={"X-Long": "a" * 1_000_000}).status == 400
    assert site.values() == []


def test_a_long_text_costs_its_row_and_is_not_echoed(site):
    long = "x" * 100_000
    reply = site.post(
        {"events": [event(user_id=long), event(metric=long), event(page=long), event(**{long: 1})]}
    )
    assert (reply.json()["accepted"], reply.json()["rejected"]) == (1, 3)
    assert len(reply.content) < 1_000


def test_a_body_that_stalls_or_breaks_off_stores_nothing(sqlite_url):
    with open_site(sqlite_url, Limits(upload_seconds=0.2, open_requests=2)) as site:
        body = json.dumps({"events": [event()]}).encode()
        headers = {"Authorization": f"Bearer {site.key}", "Content-Length": str(len(body) + 1)}
        broken, stalled = connect(site.url), connect(site.url)
        for connection in (broken, stalled):
            connection.request("POST", "/v1/events", body, headers)
        broken.close()
        assert stalled.getresponse().status == 408
        stalled.close()
        assert site.values() == []


@pytest.mark.parametrize("limits", [Limits(open_requests=2), Limits(open_bytes=250_000)])
def test_overload_is_refused_at_once_and_passes(sqlite_url, limits):
    body = json.dumps({"events": [event()]}).encode().ljust(100_000)
    with open_site(sqlite_url, limits) as site, ThreadPoolExecutor() as pool:
        with site.platform.store.write():
            replies = [pool.submit(site.post, body) for _ in range(3)]
            (refused,) = wait_until(lambda: [reply.result() for reply in replies if reply.done()])
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert sorted(reply.result().status for reply in replies) == [200, 200, 503]
        assert site.post(body).status == 200
        assert len(site.values()) == 3


def test_a_locked_store_gives_503_and_the_retry_is_not_doubled(database_url):
    body = {"events": [event(event_id="once")]}
    with open_site(database_url, Limits(store_seconds=0.3)) as site:
        with site.platform.store.write():
            replies = [site.post(body) for _ in range(2)]
            assert call(site.url, "/healthz").status == 200
        assert [(reply.status, reply.headers["Retry-After"]) for reply in replies] == [(503, "2")] * 2
        wait_until(lambda: site.post(body).status == 200)
        assert len(site.values()) == 1


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(10**30), 10**30),
    st.floats(),
    st.text(st.characters(exclude_categories=()), max_size=12),
    st.sampled_from(
        ["", " ", "\0", "\ud800", "9999-12-31T23:59:59-23:59", "0001-01-01", "1e999", "x" * 3_000, 10**400]
    ),
)
ANYTHING = st.one_of(
    SCALARS, st.lists(SCALARS, max_size=2), st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)
)


def spoiled(sound):
    """A sound object with anything in up to two of its fields."""
    fields = {
        name: value if isinstance(value, st.SearchStrategy) else st.just(value)
        for name, value in sound.items()
    }
    changes = st.dictionaries(st.sampled_from(list(sound)), ANYTHING, max_size=2)
    return st.builds(lambda base, changed: base | changed, st.fixed_dictionaries(fields), changes)


THEN = "2026-03-04T09:30:00Z"
ROWS = st.lists(
    spoiled(event(anonymous_id="a", timestamp=THEN, event_id=None, page="/", experiment="e", variant="v"))
    | ANYTHING,
    max_size=4,
)
MESSAGES = spoiled(
    {
        "type": "track",
        "event": st.sampled_from(["LCP", "Experiment Viewed"]),
        "userId": "ann",
        "messageId": "m",
        "timestamp": THEN,
        "sentAt": None,
        "context": spoiled({"page": spoiled({"path": "/"})}),
        "properties": spoiled(
            {"value": 1, "id": "i", "name": "LCP", "experiment_id": "e", "variation_id": 0, "os": "x"}
        ),
    }
)


def test_fuzzed_rows_are_each_accounted_for(each_site, caplog):
    @settings(max_examples=120)
    @given(ROWS, ROWS, st.none() | ANYTHING, st.lists(MESSAGES | ANYTHING, max_size=4))
    def check(events, exposures, sent_at, batch):
        for path, body, rows in [
            (
                "/v1/events",
                {"events": events, "exposures": exposures, "sent_at": sent_at},
                events + exposures,
            ),
            ("/v1/batch", {"batch": batch, "sentAt": sent_at}, batch),
        ]:
            reply = each_site.post(body, path)
            assert reply.status == 200, reply.content
            outcomes = ("accepted", "duplicates", "rejected", "skipped")
            assert sum(reply.json().get(outcome, 0) for outcome in outcomes) == len(rows)

    check()
    assert each_site.values()
    assert "Traceback" not in caplog.text


def test_fuzzed_bytes_and_headers_get_no_server_error(site, caplog):
    sound = json.dumps({"events": [event()], "batch": [{"event": "a"}], "writeKey": site.key}).encode()
    header = st.text(
        st.characters(min_codepoint=32, max_codepoint=255, exclude_characters="\x7f"), max_size=20
    )
    names = st.sampled_from(["Authorization", "Origin", "Referer", "Content-Type", "Content-Encoding"])
    statuses = set()

    @settings(max_examples=300)
    @given(
        st.sampled_from(["/v1/events", "/v1/batch", "/v1/track", "/v1/config", "/metrics"]),
        st.sampled_from(["", f"?key={site.key}", f"?key={site.key}", "?key=%ff%00", "?&&=&key"]),
        st.dictionaries(
            names, header | header.map("Basic ".__add__) | header.map("Bearer ".__add__), max_size=2
        ),
        st.booleans(),
        st.integers(0, len(sound)),
        st.binary(max_size=4),
    )
    def check(path, query, headers, packed, position, noise):
        whole = gzip.compress(sound, mtime=0) if packed else sound
        body = whole[:position] + noise + whole[position + len(noise) :]
        is_get = path in ("/v1/config", "/metrics")
        reply = call(
            site.url, path + query, None if is_get else body, headers=(GZIP if packed else {}) | headers
        )
        statuses.add(reply.status)
        assert reply.status < 500

    check()
    assert statuses >= {200, 400, 401}
    assert "Traceback" not in caplog.text
