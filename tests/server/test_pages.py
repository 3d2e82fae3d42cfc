import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from html import unescape
from urllib.parse import urljoin

import pytest
from fastapi import FastAPI
from typer.testing import CliRunner

from quantab_platform.cli.main import app
from quantab_platform.reporting.html.site import overview_page
from quantab_platform.server import create_app
from quantab_platform.server.pages import REUSE_WHILE_CHANGING, REUSE_WHILE_STILL, Reports
from quantab_platform.store.database import commit_number
from tests.support.collector import call, running
from tests.support.data import add_events
from tests.support.experiments import run_experiment
from tests.support.postgres import PASSWORD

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


def test_the_commands_on_both_pages_act_on_the_served_store(platform):
    platform.metrics.add("load", unit="ms")
    run_experiment(platform, users=1500, effect=0.3, options={"description": "<code>quantab mine"})
    platform.analyze("test")
    key = platform.keys.create("reader", scope="read").secret
    with running(create_app(platform)) as url:
        overview, report, download = (
            call(url, path, key=key).content.decode()
            for path in ("/", "/experiments/test", "/experiments/test?format=html")
        )
    for page in (overview, report):
        [stop] = re.findall(r"<code>([^<]* stop test)</code>", page)
        assert shlex.split(unescape(stop))[:2] == ["quantab", "--db"]
        assert (f":{PASSWORD}@" in page, "&lt;code&gt;quantab mine" in page) == (False, True)
    assert "--db" not in download
    typed = shlex.split(unescape(stop).replace("PASSWORD", PASSWORD))
    assert CliRunner().invoke(app, typed[1:]).exit_code == 0
    assert platform.experiments.show("test").state == "stopped"


def test_keys_that_differ_only_in_case_keep_their_own_owners(platform):
    for key in ("Cart", "cart"):
        platform.experiments.create(key, ["a", "b"], owner=f"{key} team", schedules={"guardrails": "off"})
        platform.guardrails.add(key, "load:p90", "5%")
    now = overview_page(platform.status(), ()).partition('id="experiments"')[0]
    assert re.findall(r"(?s)(\w+) is running.*?Owner: (\w+)", now) == [("Cart", "Cart"), ("cart", "cart")]


def test_a_wrong_address_is_explained(platform):
    run_experiment(platform)
    key = platform.keys.create("reader", scope="read").secret
    wrong = {"tset": 404, "a%00b": 400, "test?by=email": 400, "test?format=pdf": 400}
    with running(create_app(platform)) as url:
        assert {path: call(url, f"/experiments/{path}", key=key).status for path in wrong} == wrong


def test_the_address_narrows_the_report(platform, clock):
    run_experiment(platform)
    clock.advance(3600 * SECOND)
    platform.experiments.phase("test", ["control=10", "treatment=90"])
    key = platform.keys.create("reader", scope="read").secret
    users = {"": 0, "phase=1": 400, "phase=1&where=device=mobile&by=day": 200, "phase=1&until=2020-01-01": 0}
    wrong = {"phase=3": 404, "phase=last": 400, "where=mobile": 400, "where=email=a": 400, "since=soon": 400}
    with running(create_app(platform)) as url:
        replies = {
            query: call(url, f"/experiments/test?format=json&{query}", key=key) for query in users | wrong
        }
    assert {
        query: json.loads(replies[query].content)["results"][0]["control"]["users"] for query in users
    } == users
    assert {query: replies[query].status for query in wrong} == wrong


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
        found = list(pool.map(lambda _: reports.get("test"), range(6)))
    assert all(report is found[0] for report in found)


def test_a_report_is_reused_until_it_may_be_out_of_date(platform, reports, clock):
    first = reports.get("test")
    clock.advance(REUSE_WHILE_STILL - SECOND)
    assert reports.get("test") is first
    clock.advance(SECOND)
    second = reports.get("test")
    assert second is not first

    add_events(platform.store, "load", [0], 900, clock.now)
    assert reports.get("test") is second
    clock.advance(REUSE_WHILE_CHANGING)
    assert (
        reports.get("test").analysis.results[0].control.events == first.analysis.results[0].control.events + 1
    )


def test_a_stop_shows_at_once(platform, reports):
    reports.get("test")
    platform.experiments.stop("test", "enough")
    assert reports.get("test").experiment.stop_reason == "enough"
