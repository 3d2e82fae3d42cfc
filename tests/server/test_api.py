"""The gate and the controls over HTTP."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantab_platform.monitoring import check
from quantab_platform.store.monitor import looks
from tests.support.collector import call
from tests.support.data import add_events
from tests.support.monitored import HOUR, MINUTE, SECOND, Watched, on_sqlite, scans

ONE = "/v1/experiments/test"
GATE = f"{ONE}/gate"
FILE = b'[experiments."shop/new"]\nvariants = ["a=1", "b=1"]\nsteps = "1%,100%"\n'


def decision(api):
    return api.read(GATE).json()["decision"]


def test_the_gate_gives_checks_document_and_the_status_that_was_asked_for(api, platform):
    def statuses():
        return [api.read(GATE + query).status for query in ("", "?expect=pass", "?expect=fail")]

    test = Watched(platform, guardrail={"on_breach": "stop"})
    assert (decision(api), statuses()) == ("undecided", [200, 412, 412])
    test.feed()
    assert (decision(api), statuses()) == ("pass", [200, 200, 412])
    served, checked = api.read(GATE).json(), json.loads(json.dumps(platform.check("test").to_dict()))
    assert served | {"id": 0, "commit": 0} == checked | {"id": 0, "commit": 0}
    test.feed(900, slowdown=2)
    assert (decision(api), statuses()) == ("fail", [200, 412, 200])
    assert platform.experiments.show("test").state == "stopped"


@on_sqlite
def test_polling_reads_events_again_only_when_the_look_is_out_of_date(api, platform, clock):
    def rescans():
        with scans(platform.store) as found:
            assert decision(api) == "pass"
        return bool(found)

    def trickle():
        add_events(platform.store, "test", ["stranger"], 1000.0, clock())

    test = Watched(platform).feed()
    assert [rescans(), rescans()] == [True, False]
    clock.advance(5 * MINUTE)
    assert not rescans()
    trickle()
    assert rescans()
    trickle()
    clock.advance(29 * SECOND)
    assert not rescans()
    clock.advance(SECOND)
    assert rescans()
    test.feed(10)
    assert rescans()
    clock.advance(-MINUTE)
    assert rescans()


@on_sqlite
@pytest.mark.parametrize("change", ["ramp", "tolerance", "direction", "stop", "silence"])
def test_no_pass_outlives_a_change(api, platform, clock, change):
    Watched(platform, coverage="10%", quiet_after="5m").feed(slowdown=0.5)
    assert decision(api) == "pass"
    {
        "ramp": lambda: platform.experiments.ramp("test", "50%"),
        "tolerance": lambda: platform.guardrails.add("test:p99.9", tolerance="0%", all=True),
        "direction": lambda: platform.metrics.set("test", better="higher"),
        "stop": lambda: platform.experiments.stop("test"),
        "silence": lambda: clock.advance(7 * MINUTE),
    }[change]()
    assert decision(api) != "pass"


@on_sqlite
def test_pollers_share_one_look_and_cannot_hold_up_a_stop(api, platform, monkeypatch):
    Watched(platform).feed()
    evaluate, stops = check.evaluate, []

    def slow(store, key):
        stops.append(api.admin("/v1/experiments/other/stop", b"").status)
        return evaluate(store, key)

    platform.experiments.create("other", ["a", "b"])
    monkeypatch.setattr(check, "evaluate", slow)
    with ThreadPoolExecutor(50) as pool:
        assert set(pool.map(lambda _: decision(api), range(50))) == {"pass"}
    with platform.store.read() as connection:
        assert (stops, len(looks.history(connection, "test"))) == ([200], 1)


def test_an_admin_key_steers_and_is_named_in_the_history(api, platform):
    Watched(platform, coverage="10%")
    steps = [
        ("ramp", {"coverage": "50%"}, 200, "running"),
        ("ramp", {"coverage": "20%"}, 409, None),
        ("stop", {"reason": "Errors"}, 200, "stopped"),
        ("ramp", {"coverage": "60%"}, 409, None),
        ("resume", b"", 200, "running"),
        ("ship", {"variant": "treatment"}, 200, "shipped"),
        ("resume", {}, 409, None),
        ("stop", b"", 200, "stopped"),
    ]
    for command, body, status, state in steps:
        reply = api.admin(f"{ONE}/{command}", body)
        assert (reply.status, reply.json().get("state")) == (status, state), command
    versions = [each.version for each in platform.experiments.history("test")[2:]]
    assert [each.note for each in versions] == ["ramp", "stop", "resume", "ship", "stop"]
    assert {each.author for each in versions} == {"key deploy"}


@on_sqlite
@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (f"{ONE}/ramp", {}, 400, "`coverage` is missing"),
        (f"{ONE}/ramp", {"coverage": 1}, 400, "text in quotes"),
        (f"{ONE}/ramp", {"coverage": "50%", "force": True}, 400, "Unknown key 'force'"),
        (f"{ONE}/ramp", b"coverage=50%", 400, "not JSON"),
        (f"{ONE}/ramp", b"[" * 5000, 400, "not JSON"),
        (f"{ONE}/ramp", [], 400, "must be an object"),
        (f"{ONE}/ship", {"variant": "nobody"}, 400, "treatment"),
        (f"{ONE}/ship?dry_run=true", {"variant": "treatment"}, 400, "Leave it out"),
        (f"{ONE}/stop", b" " * 5_000_000, 413, "may hold"),
        ("/v1/experiments/tset/stop", {}, 404, "no experiment"),
        ("/v1/experiments/%00/gate", None, 404, "no experiment"),
        (f"{GATE}?expected=pass", None, 400, "'expect'"),
        (f"{GATE}?expect=safe", None, 400, "pass, fail"),
    ],
    ids=range(13),
)
def test_a_mistake_is_refused_and_changes_nothing(api, platform, path, body, status, words):
    Watched(platform, coverage="10%")
    reply = api.admin(path, body)
    assert (reply.status, words in reply.json()["message"]) == (status, True), reply.content
    assert len(platform.experiments.history("test")) == 2


@on_sqlite
def test_each_key_opens_only_its_own_routes(api, platform):
    Watched(platform)
    write, read, admin = platform.keys.create("site").secret, api.read_key, api.admin_key

    def statuses(path, body=None, **options):
        return [call(api.url, path, body, key=key, **options).status for key in (None, write, read, admin)]

    for path in ("/v1/experiments", ONE, GATE, "/metrics", "/"):
        assert statuses(path) == [401, 403, 200, 200], path
        assert call(api.url, f"{path}?key={admin}").status == 401
    assert statuses("/v1/events", {"events": []}) == [401, 200, 403, 403]
    assert statuses("/v1/definitions", b"", method="PUT") == [401, 403, 403, 200]
    assert statuses(f"{ONE}/resume", {}) == [401, 403, 403, 200]
    inside = [call(api.url, GATE, {"metadata": {"key": key}}).status for key in (7, write, read, admin)]
    assert inside == [401, 403, 200, 200]
    basic = {"Authorization": f"Basic {base64.b64encode(f':{admin}'.encode()).decode()}"}
    assert call(api.url, f"{ONE}/stop", {}, headers=basic).status == 401
    assert call(api.url, f"{ONE}/stop", {"metadata": {"key": admin}}).status == 401
    platform.keys.revoke("deploy")
    assert api.admin(f"{ONE}/stop", {}).status == 401
    assert platform.experiments.show("test").state == "running"


@on_sqlite
def test_definitions_are_applied_but_never_a_destination_or_a_source(api, platform):
    def put(body, query=""):
        return api.admin(f"/v1/definitions{query}", body, method="PUT")

    assert (put(FILE, "?dry_run=true").json()["changed"], platform.experiments.list()) == (1, [])
    for forbidden in (
        b'[destinations.hook]\nurl = "env:HOOK_URL"',
        b"[destinations.hook]\nremove = true",
        b'[sources.lake]\nurl = "env:LAKE_URL"\nevents.table = "a"\nexposures.table = "b"',
    ):
        assert put(FILE + forbidden).status == 403
    assert [put(FILE, "?dryrun=true").status, put(b"[").status, put(b"#" * 1_000_001).status] == [400] * 3
    assert platform.experiments.list() == []
    assert [put(FILE).json()["changed"], put(FILE).json()["changed"]] == [1, 0]
    assert platform.experiments.history("shop/new")[0].version.author == "key deploy"
    assert api.read("/v1/experiments/shop/new").json()["rollout"]["next_coverage"] == 1


@on_sqlite
def test_experiments_come_with_their_latest_results_and_no_scan(api, platform):
    test = Watched(platform, schedules={"aa": "off"})
    assert [api.read(ONE).json()[name] for name in ("state", "analysis", "verdict")] == [
        "running",
        None,
        None,
    ]
    test.feed(slowdown=2).tick(HOUR)
    with scans(platform.store) as found:
        (listed,) = api.read("/v1/experiments").json()["experiments"]
    assert (found, listed) == ([], api.read(ONE).json())
    assert listed["recommendation"]["action"] == "do-not-ship"
    assert listed["analysis"]["id"] == platform.results.latest("test").id
    assert (listed["verdict"]["tone"], listed["guardrail_states"][0]["state"]) == ("breached", "breached")
