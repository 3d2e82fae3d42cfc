import gzip
import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.client import HTTPResponse

import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.openapi.models import OpenAPI
from prometheus_client.parser import text_string_to_metric_families

from quantab_platform import Platform
from quantab_platform.server import create_app, serve
from quantab_platform.store.database import commit_number
from quantab_platform.store.events import rejects
from tests.support.collector import Reply, call, connect, event, running, stored
from tests.support.load import request
from tests.support.waiting import wait_until

THEN = "2026-03-04T09:30:00Z"


def counts(receipt):
    return receipt["accepted"], receipt["duplicates"], receipt["rejected"]


def readings(site, key):
    text = call(site.url, "/metrics", key=key).content.decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}


def test_events_and_exposures_are_stored_when_the_answer_comes(each_site):
    body = {
        "exposures": [{"user_id": "007", "experiment": "lazy", "variant": "control"}],
        "events": [event(812.5, user_id="007", page="/cart?token=abc", email="ann@example.com")],
    }
    receipt = each_site.post(body).json()
    assert counts(receipt) == (2, 0, 0)
    assert receipt["ignored_columns"] == ["email"]
    (row,), (exposure,) = stored(each_site.platform), stored(each_site.platform, "exposures")
    assert (row["user_id"], row["value"], row["page"], row.get("email")) == ("007", 812.5, "/cart", None)
    assert row["time_us"] == exposure["time_us"] == pytest.approx(time.time() * 1e6, abs=60e6)


def test_a_retry_adds_nothing_and_equal_rows_stay_apart(each_site):
    rows = [event(timestamp=THEN), event(timestamp=THEN), event(2.0, event_id="a", timestamp=THEN)]
    assert counts(each_site.send(*rows)) == (3, 0, 0)
    assert counts(each_site.send(*rows)) == (0, 3, 0)
    for _ in range(2):
        each_site.send(event(3.0))
        each_site.send(event(4.0, event_id="b"))
    assert sorted(each_site.values()) == [1, 1, 2, 3, 3, 4]


def test_the_latest_revision_stands_whatever_the_order_of_arrival(site):
    site.send(event(80.0, event_id="v", timestamp="2026-03-04T09:30:02Z"))
    site.send(event(200.0, event_id="v", timestamp="2026-03-04T09:30:01Z"))
    assert site.values() == [80]


def test_a_request_and_a_file_share_their_identities(site, tmp_path):
    file = tmp_path / "events.csv"
    file.write_text(f"user_id,metric,value,timestamp\nann,page_load,1.5,{THEN}\n")
    site.platform.ingest.events(file)
    assert counts(site.send(event(1.5, timestamp=THEN))) == (0, 1, 0)


def test_bad_rows_are_kept_as_rejects_and_cost_no_other_row(each_site):
    bad = [
        event(float("nan")),
        event(user_id="a\0b"),
        event(user_id="\ud800"),
        7,
        event(timestamp="2999-01-01"),
    ]
    receipt = each_site.send(event(5.0), *bad, event(6.0))
    assert counts(receipt) == (2, 0, 5)
    assert [error["index"] for error in receipt["errors"]] == [1, 2, 3, 4, 5]
    assert "not a number" in receipt["errors"][0]["reason"]
    assert each_site.values() == [5, 6]
    with each_site.platform.store.read() as connection:
        assert {reject.source for reject in rejects.listing(connection)} == {"events sent with key site"}
        assert rejects.count(connection) == 5


def test_a_clock_that_is_days_wrong_is_corrected(site):
    wrong = (datetime.now(UTC) + timedelta(days=14)).isoformat()
    assert counts(site.post({"events": [event(timestamp=wrong)], "sent_at": wrong}).json()) == (1, 0, 0)
    assert stored(site.platform)[0]["time_us"] == pytest.approx(time.time() * 1e6, abs=90e6)


def test_a_dimension_from_config_is_kept_from_the_next_request(site, tmp_path):
    assert site.send(event(plan="pro"))["ignored_columns"] == ["plan"]
    config = tmp_path / "quantab.toml"
    config.write_text('[store]\ndimensions = ["plan"]\n')
    site.platform.apply(config)
    site.send(event(plan="pro"))
    assert [row.get("plan") for row in stored(site.platform)] == [None, "pro"]


def post_in_one_piece(site, body):
    """A head that came ahead of its body would count as an open request before it is waiting."""
    with closing(connect(site.url)) as line:
        line.send(request(site.url, site.key, "/v1/events", json.dumps(body).encode()))
        with HTTPResponse(line.sock) as response:
            response.begin()
            return Reply(response.status, response.headers, response.read())


def send_as_one_group(site, bodies):
    """Hold the write lock until every request is waiting, so that they share commits."""
    reader = site.platform.keys.create("reader", "read").secret
    site.send()
    with ThreadPoolExecutor(len(bodies)) as pool:
        with site.platform.store.write() as commit:
            replies = [pool.submit(post_in_one_piece, site, body) for body in bodies]
            wait_until(lambda: readings(site, reader)["quantab_open_requests",] == len(bodies))
        return [reply.result() for reply in replies], commit.number


def test_concurrent_requests_share_a_commit_and_get_their_own_counts(each_site):
    each_site.send(event(0.0, event_id="old", timestamp=THEN))
    bodies = [
        {"events": [event()] * n + [event(0.0, event_id="old", timestamp=THEN)] * (n % 2) + [None] * (n % 3)}
        for n in range(1, 17)
    ]
    replies, before = send_as_one_group(each_site, bodies)
    assert [counts(reply.json()) for reply in replies] == [(n, n % 2, n % 3) for n in range(1, 17)]
    with each_site.platform.store.read() as connection:
        assert commit_number(connection) - before <= 2


def test_a_request_that_the_database_refuses_does_not_fail_its_group(site):
    with site.platform.store.write() as commit:
        commit.connection.exec_driver_sql(
            "CREATE TRIGGER host_rule BEFORE INSERT ON quantab_events WHEN new.value IN (3, 8) "
            "BEGIN SELECT RAISE(ABORT, 'refused'); END"
        )
    replies, _ = send_as_one_group(site, [{"events": [event(float(n), page=f"/{n}")]} for n in range(10)])
    assert [n for n, reply in enumerate(replies) if reply.status != 200] == [3, 8]
    assert sorted(site.values()) == [0, 1, 2, 4, 5, 6, 7, 9]


def test_gzip_chunks_and_a_large_body(site):
    body = json.dumps({"events": [event(float(n), user_id=f"u{n}") for n in range(10_000)]}).encode()
    packed = gzip.compress(body)
    chunks = (packed[start : start + 999] for start in range(0, len(packed), 999))
    assert counts(site.post(chunks, headers={"Content-Encoding": "gzip"}).json()) == (10_000, 0, 0)


def test_a_beacon_and_its_preflight(site):
    origin = {"Origin": "https://shop.example"}
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "content-type"}
    preflight = call(site.url, "/v1/events", method="OPTIONS", headers=origin | asks)
    assert preflight.headers["Access-Control-Allow-Headers"] == "content-type"
    plain = origin | {"Content-Type": "text/plain;charset=UTF-8"}
    beacon = site.post({"events": [event()]}, f"/v1/events?key={site.key}", key=None, headers=plain)
    refusal = site.post({"events": []}, key="wrong", headers=origin)
    assert (preflight.status, beacon.status, refusal.status) == (200, 200, 401)
    for reply in (preflight, beacon, refusal):
        assert reply.headers["Access-Control-Allow-Origin"] == "https://shop.example"
        assert reply.headers["Access-Control-Allow-Credentials"] == "true"


def test_config_lists_what_runs_and_follows_changes_at_once(site):
    experiments = site.platform.experiments
    experiments.create("lazy", {"old": 3, "new": 1}, coverage=0.2, id="anonymous_id", owner="Web team")
    experiments.create("even", ["control", "b", "c"])
    experiments.create("later", ["control", "b"], start="2900-01-01")
    config = call(site.url, "/v1/config", key=site.key).json()
    splits = {split.pop("key"): split for split in config["experiments"]}
    assert splits.keys() == {"lazy", "even"}
    assert splits["even"]["weights"] == [1 / 3] * 3
    expected = {"variants": ["old", "new"], "weights": [0.75, 0.25], "coverage": 0.2, "id": "anonymous_id"}
    assert splits["lazy"] == {**expected, "phase": 1}
    experiments.stop("lazy")
    experiments.phase("even", {"control": 2, "b": 1, "c": 1})
    config = call(site.url, "/v1/config", key=site.key).json()
    assert [(split["weights"], split["phase"]) for split in config["experiments"]] == [([0.5, 0.25, 0.25], 2)]
    assert config["controls"] == {"lazy": "old"}


def test_metrics_count_requests_and_rows(site):
    site.send(event(), event(), None)
    site.post(b"{")
    values = readings(site, site.platform.keys.create("prometheus", "read").secret)
    assert values["quantab_rows_total", "accepted"] == 2
    assert values["quantab_rows_total", "rejected"] == 1
    assert values["quantab_requests_total", "/v1/events", "400"] == 1


def test_the_api_docs_are_true_and_need_nothing_from_outside(site):
    specification = call(site.url, "/openapi.json").json()
    OpenAPI.model_validate(specification)
    for path, operations in specification["paths"].items():
        for method, operation in operations.items():
            status = call(site.url, path, None if method == "get" else b"{}", method=method.upper()).status
            assert status == (401 if operation["security"] else 200), path
    documented = specification["components"]["schemas"]["Receipt"]["properties"]
    assert site.post({"batch": []}, "/v1/batch").json().keys() == {*documented, "success"}
    page = call(site.url, "/docs").content.decode()
    assert "POST /v1/events" in page
    assert (
        page.index("<code>metric</code>") < page.index("<code>user_id</code>") < page.index("<code>os</code>")
    )
    assert "//" not in page.replace(site.url, "")


def test_it_mounts_under_a_prefix_with_no_lifespan(sqlite_url):
    with Platform(sqlite_url) as platform:
        key, reader = platform.keys.create("site").secret, platform.keys.create("me", "read").secret
        host = FastAPI()
        host.mount("/tools/quantab", create_app(platform))
        with running(host) as root:
            url = f"{root}/tools/quantab"
            assert call(url, "/v1/events", {"events": [event()]}, key=key).json()["accepted"] == 1
            assert call(url, "/v1/config", key=key).status == 200
            assert call(url, "/", key=reader).status == 200
            assert call(url, "/openapi.json").json()["servers"] == [{"url": "/tools/quantab"}]
            assert call(root, "/v1/events", {"events": [event()]}, key=key).status == 404


def test_a_hosts_access_log_does_not_get_the_key(sqlite_url, caplog):
    caplog.set_level(logging.INFO, "uvicorn.access")
    with Platform(sqlite_url) as platform, serve.listen("127.0.0.1", 0) as listener:
        key, url = platform.keys.create("site").secret, serve.address(listener)
        logging.getLogger("uvicorn.access").propagate = True
        server = uvicorn.Server(uvicorn.Config(create_app(platform), log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            assert call(url, f"/v1/events?key={key}", {"events": []}).status == 200
            assert call(url, f"/mistyped?a=1&key={key}").status == 404
        finally:
            server.should_exit = True
            thread.join()
    assert caplog.text.count("key=hidden") >= 2
    assert key not in caplog.text


@pytest.mark.parametrize("number", [2**64 - 1, 2**64 + 1, -(2**63) - 1, 2**127 + 1])
def test_a_long_id_that_is_sent_as_a_number_keeps_its_digits(site, number):
    site.send(event(user_id=number))
    assert [row["user_id"] for row in stored(site.platform)] == [str(number)]


def test_an_answer_can_name_a_field_that_is_not_valid_text(site):
    assert site.send(event(**{"\ud800": 1}))["ignored_columns"] == ["\ud800"]
