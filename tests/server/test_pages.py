from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from urllib.parse import urljoin

import pytest
from fastapi import FastAPI

from quantab_platform.server import create_app
from quantab_platform.server.pages import REUSE_WHILE_CHANGING, REUSE_WHILE_STILL, Reports
from quantab_platform.store.database import commit_number
from tests.support.collector import call, running
from tests.support.data import add_events
from tests.support.experiments import run_experiment

SECOND = timedelta(seconds=1)


def last_commit(platform):
    with platform.store.read() as connection:
        return commit_number(connection)


def test_pages_need_a_read_key_and_write_nothing(platform):
    run_experiment(platform)
    platform.guardrails.add("test", "load:p90", "5%")
    platform.monitor.run_once()
    read, write = (platform.keys.create(scope, scope=scope).secret for scope in ("read", "write"))
    before = last_commit(platform)
    with running(create_app(platform)) as url:
        for path in ("/", "/experiments/test", "/experiments/test?by=device&format=csv"):
            assert call(url, path).status == 401
            assert call(url, path, key=write).status in (401, 403)
            reply = call(url, path, key=read)
            assert (reply.status, b"cluster-score" in reply.content) == (200, True)
            assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
    assert last_commit(platform) == before


def test_a_wrong_address_is_explained(platform):
    run_experiment(platform)
    key = platform.keys.create("reader", scope="read").secret
    wrong = {"tset": 404, "a%00b": 400, "test?by=email": 400, "test?format=pdf": 400}
    with running(create_app(platform)) as url:
        assert {path: call(url, f"/experiments/{path}", key=key).status for path in wrong} == wrong


def test_links_hold_under_a_prefix(platform):
    run_experiment(platform)
    key, host = platform.keys.create("reader", scope="read").secret, FastAPI()
    host.mount("/tools/ab", create_app(platform))
    with running(host) as url:
        assert b'href="experiments/test"' in call(url, "/tools/ab/", key=key).content
        assert b'href="../"' in call(url, urljoin("/tools/ab/", "experiments/test"), key=key).content


@pytest.fixture
def reports(platform):
    run_experiment(platform)
    return Reports(platform.store)


def test_readers_at_once_share_one_scan(reports):
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda _: reports.get("test", None), range(6)))
    assert all(report is found[0] for report in found)


def test_a_report_is_reused_until_it_may_be_out_of_date(platform, reports, clock):
    first = reports.get("test", None)
    clock.advance(REUSE_WHILE_STILL - SECOND)
    assert reports.get("test", None) is first
    clock.advance(SECOND)
    second = reports.get("test", None)
    assert second is not first

    add_events(platform.store, "load", [0], 900, clock.now)
    assert reports.get("test", None) is second
    clock.advance(REUSE_WHILE_CHANGING)
    assert (
        reports.get("test", None).analysis.results[0].control.events
        == first.analysis.results[0].control.events + 1
    )


def test_a_stop_shows_at_once(platform, reports):
    reports.get("test", None)
    platform.experiments.stop("test", "enough")
    assert reports.get("test", None).experiment.stop_reason == "enough"
