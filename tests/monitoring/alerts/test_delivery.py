"""Delivery to a real receiver on loopback."""

import base64
import logging
import threading
import time
from email.utils import formatdate

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from quantab_platform.errors import InputError
from quantab_platform.monitoring.alerts import outbox, senders
from quantab_platform.store import definitions
from tests.support.monitored import DAY, HOUR, MINUTE, SECOND, Watched, add_destination, on_sqlite
from tests.support.waiting import wait_until

SECRET = "whsec_" + base64.b64encode(b"a signing key of 32 random bytes").decode()


def breached(platform, **options):
    """An experiment whose breach waits in the outbox."""
    watched = Watched(platform, **options).feed(100, slowdown=2)
    platform.check(watched.key)
    return watched


def test_a_receiver_that_is_down_at_first_gets_the_signed_alert_once(platform, receiver, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    add_destination(platform.store, "flags", receiver.url, "env:HOOK_SECRET")
    watched = breached(platform, guardrail={"on_breach": "stop", "notify": ["flags"]})
    assert watched.tick().undelivered == 1
    assert "Alerts are not reaching flags. Could not connect." in platform.status().problems
    receiver.start().status = 503
    assert watched.tick().undelivered == 1
    receiver.status = 200
    assert watched.tick().delivered == 1
    assert watched.tick(HOUR).delivered == 0

    refused, accepted = receiver.requests
    assert (refused.headers["webhook-id"], refused.body) == (accepted.headers["webhook-id"], accepted.body)
    data = Webhook(SECRET).verify(accepted.body, accepted.headers)["data"]
    assert (data["kind"], data["experiment"], data["stopped"]) == ("guardrail-breached", "test", True)
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(accepted.body.replace(b"test", b"best"), accepted.headers)
    assert [(each.state, each.attempts) for each in platform.alerts.get(1).deliveries] == [("delivered", 3)]


def test_retries_back_off_never_give_up_and_survive_a_jump_back(platform, clock, receiver):
    add_destination(platform.store, "ops", receiver.url)
    breached(platform)
    waits = []
    for _ in range(9):
        assert outbox.due_destinations(platform.store) == ["ops"]
        outbox.deliver(platform.store, "ops")
        assert outbox.due_destinations(platform.store) == []
        waits.append((platform.alerts.get(1).deliveries[0].due_at - clock.now) / SECOND)
        clock.advance(waits[-1] * SECOND)
    assert waits == [5, 10, 20, 40, 80, 160, 300, 300, 300]
    clock.advance(-DAY)
    receiver.start()
    assert outbox.deliver(platform.store, "ops") == 1


def test_a_message_in_flight_is_left_alone_until_its_sender_is_surely_dead(platform, clock, receiver):
    add_destination(platform.store, "ops", receiver.start().url)
    breached(platform)
    receiver.answering.clear()
    stuck = threading.Thread(target=outbox.deliver, args=(platform.store, "ops"))
    stuck.start()
    wait_until(lambda: receiver.requests)
    assert outbox.due_destinations(platform.store, eager=True) == []
    clock.advance(2 * MINUTE)
    assert outbox.due_destinations(platform.store) == ["ops"]
    receiver.answering.set()
    stuck.join()
    assert outbox.due_destinations(platform.store) == []


def test_a_recovery_does_not_overtake_its_alert(platform, receiver):
    add_destination(platform.store, "ops", receiver.url)
    watched = Watched(platform).feed(50)
    watched.tick(DAY)
    watched.feed(5).tick()
    receiver.start()
    watched.tick()
    assert [each.json["type"] for each in receiver.requests] == ["alert.opened", "alert.resolved"]


@on_sqlite
def test_alerts_go_to_the_named_destinations_or_else_to_all(platform, receiver):
    for name in ("team", "pager", "other"):
        add_destination(platform.store, name, f"{receiver.url}/{name}")
    add_destination(platform.store, "broken", "env:QUANTAB_TEST_UNSET")
    receiver.start()
    breached(platform, key="named", notify=["broken", "team"], guardrail={"notify": ["pager", "team"]})
    assert breached(platform, key="unnamed").tick().undelivered == 2
    sent = sorted((each.json["data"]["experiment"], each.path) for each in receiver.requests)
    assert sent == [("named", "/pager"), ("named", "/team")] + [
        ("unnamed", path) for path in ("/other", "/pager", "/team")
    ]


@on_sqlite
def test_messages_for_a_removed_destination_are_cancelled(platform, receiver):
    add_destination(platform.store, "old", receiver.url)
    watched = breached(platform)
    with platform.store.write() as commit:
        definitions.remove(commit, definitions.destination(commit.connection, "old"))
    assert watched.tick().undelivered == 0
    assert [each.state for each in platform.alerts.get(1).deliveries] == ["cancelled"]


def test_a_receiver_that_is_gone_is_left_alone_and_the_others_get_its_alert(platform, receiver):
    for name in ("old", "other"):
        add_destination(platform.store, name, f"{receiver.url}/{name}")
    receiver.start().answer = lambda path, _: (410 if path == "/old" else 200, b"")
    watched = breached(platform, notify=["old"])
    assert [watched.tick().undelivered for _ in range(3)] == [0, 0, 0]
    assert [(each.path, each.json["data"]["id"]) for each in receiver.requests] == [
        ("/old", 1),
        ("/other", 1),
    ]
    assert [each.state for each in platform.alerts.get(1).deliveries] == ["cancelled", "delivered"]
    problem = "Alerts are not reaching old. The receiver answered with HTTP 410. The message was given up."
    assert problem in platform.status().problems
    platform.alerts.acknowledge(1)
    assert problem not in platform.status().problems


@on_sqlite
@pytest.mark.parametrize("scheme", ["http", "json"])
@pytest.mark.parametrize(
    ("statuses", "state"),
    [
        ([410], "cancelled"),
        ([400, 404, 413], "cancelled"),
        ([401, 401, 200], "delivered"),
        ([503, 503, 503, 404, 404], "pending"),
        ([404, 404, 500, 404], "pending"),
        ([429, 408, 429, 408], "pending"),
    ],
)
def test_only_a_day_of_refusals_ends_the_retries(platform, clock, receiver, scheme, statuses, state):
    add_destination(platform.store, "ops", f"{scheme}://{receiver.start().address}")
    breached(platform)
    for receiver.status in statuses:
        outbox.deliver(platform.store, "ops")
        clock.advance(12 * HOUR)
    assert [(each.state, each.attempts) for each in platform.alerts.get(1).deliveries] == [
        (state, len(statuses))
    ]


@on_sqlite
def test_a_refused_message_holds_up_no_other(platform, receiver):
    add_destination(platform.store, "ops", receiver.start().url)
    receiver.answer = lambda _, body: (400 if b"first" in body else 200, b"")
    breached(platform, key="first")
    breached(platform, key="second")
    assert outbox.deliver(platform.store, "ops", eager=True) == 1
    assert [each.status for each in receiver.requests] == [400, 200]


@on_sqlite
@pytest.mark.parametrize(("header", "seconds"), [("1200", 1200), ("9" * 400, 3600), ("tomorrow", 3600)])
def test_retry_after_pauses_the_whole_destination(platform, clock, receiver, header, seconds):
    add_destination(platform.store, "ops", receiver.start().url)
    receiver.headers["retry-after"] = header.replace(
        "tomorrow", formatdate(time.time() + 86_400, usegmt=True)
    )
    receiver.status = 429
    breached(platform, key="first")
    outbox.deliver(platform.store, "ops")
    receiver.status = 200
    watched = breached(platform, key="second")
    assert [watched.tick(wait * SECOND).delivered for wait in (1, seconds - 2, 1)] == [0, 0, 2]


@on_sqlite
def test_a_garbled_retry_after_is_ignored(platform, receiver):
    add_destination(platform.store, "ops", receiver.start().url)
    receiver.status, receiver.headers["retry-after"] = 503, "soon"
    watched = breached(platform)
    assert watched.tick().undelivered == 1
    receiver.status = 200
    assert watched.tick(SECOND).delivered == 1


@on_sqlite
def test_apprise_carries_the_alert_and_is_retried(platform, receiver):
    add_destination(platform.store, "chat", f"json://{receiver.address}/chat")
    watched = breached(platform, owner="web-team")
    assert watched.tick().undelivered == 1
    receiver.start()
    assert watched.tick().delivered == 1
    sent = receiver.requests[0].json
    alert = platform.alerts.get(1)
    assert (sent["title"], sent["message"], sent["type"]) == (alert.title, alert.message, "failure")


@on_sqlite
@pytest.mark.parametrize(
    ("url", "status", "error"),
    [
        ("http://user:hunter2@{}/hunter2?token=hunter2", 200, None),
        ("http://user:hunter2@{}/hunter2?token=hunter2", None, "Could not connect."),
        ("http://{}/hunter2", 307, "The receiver answered with HTTP 307."),
        ("https://{}/hunter2", 200, "The secure connection failed. Check the receiver's certificate."),
        ("http://{}hunter2/", 200, "The URL is malformed."),
        ("json://user:hunter2@{}/hunter2", 200, None),
        ("json://user:hunter2@{}/hunter2", 401, "The service answered with HTTP 401."),
        ("json://user:hunter2@{}/hunter2", None, "Apprise could not reach the service."),
        ("nosuchservice://{}/hunter2", 200, "Apprise cannot use the URL. Check its scheme and tokens."),
    ],
)
def test_no_log_or_error_holds_a_secret(platform, receiver, caplog, url, status, error):
    add_destination(platform.store, "ops", url.format(receiver.address), "hunter2")
    if status:
        receiver.start().status = status
    for name in (None, "apprise", "urllib3"):
        caplog.set_level(1, name)
    assert [trial.error for trial in platform.alerts.test()] == [error]
    assert len(receiver.requests) <= 1
    assert "hunter2" not in caplog.text
    logging.getLogger("urllib3.connectionpool").debug("The host's own request")
    assert "The host's own request" in caplog.text


@on_sqlite
def test_a_receiver_that_never_answers_times_out(platform, receiver, monkeypatch):
    monkeypatch.setattr(senders, "TIMEOUT_SECONDS", 0.1)
    add_destination(platform.store, "ops", receiver.start().url)
    receiver.answering.clear()
    assert platform.alerts.test("ops")[0].error == "No answer came within 0.1 seconds."


@on_sqlite
def test_a_plain_secret_is_the_key_itself_and_a_garbled_one_is_named(platform, receiver):
    add_destination(platform.store, "plain", receiver.start().url, "open sesame")
    add_destination(platform.store, "garbled", receiver.url, "whsec_not base64!")
    errors = {trial.destination: trial.error for trial in platform.alerts.test()}
    assert errors == {"plain": None, "garbled": "What follows whsec_ in the secret must be base64."}
    (request,) = receiver.requests
    assert Webhook(b"open sesame").verify(request.body, request.headers)["type"] == "alert.test"


@on_sqlite
@pytest.mark.parametrize("secret", [SECRET.removeprefix("whsec_"), SECRET[6:].rstrip("="), "0123abcd" * 8])
def test_a_base64_secret_without_its_prefix_verifies_decoded_and_as_text(platform, receiver, secret):
    add_destination(platform.store, "ops", receiver.start().url, secret)
    platform.alerts.test()
    (request,) = receiver.requests
    for key in (secret, f"whsec_{secret}", secret.encode()):
        assert Webhook(key).verify(request.body, request.headers)["type"] == "alert.test"


@on_sqlite
def test_the_heartbeat_follows_a_pass_and_its_failure_stops_nothing(platform, receiver, monkeypatch, caplog):
    monkeypatch.setenv("QUANTAB_HEARTBEAT_URL", f"{receiver.url}/hunter2")
    watched = Watched(platform)
    assert watched.tick().runs
    assert "Could not send the heartbeat" in caplog.text
    assert "hunter2" not in caplog.text
    receiver.start()
    watched.tick()
    assert [(each.method, each.path) for each in receiver.requests] == [("GET", "/hunter2")]
    with pytest.raises(InputError, match="must start with http"):
        platform.monitor.run_once("example.com/ping")
