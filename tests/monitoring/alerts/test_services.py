"""Apprise's own plugins, with each request that they make turned to a receiver on loopback."""

import json
from urllib.parse import urlsplit

import apprise
import pytest
import requests
from apprise.manager_plugins import NotificationManager

from quantab_platform.monitoring.alerts import outbox
from quantab_platform.store.monitor.alerts import Cause
from tests.support.monitored import HOUR, add_destination, on_sqlite

TOKEN = "0123456789abcdef" * 2
UUID = "01234567-89ab-4def-8123-456789abcdef"
PAGERDUTY = f"pagerduty://{TOKEN}@{TOKEN}"
RUNBOOK = "Runbook: https://wiki.example.com/lazy-images"
LONG = "\n".join(["The finding.", *(f"Also: {'x' * 500}" for _ in range(80)), "Stop it.", RUNBOOK])

# For each service: its URL, the field that names the incident, and what a request that closes it holds.
INCIDENT_SERVICES = [
    (PAGERDUTY, "dedup_key", '"event_action": "resolve"'),
    (f"{PAGERDUTY}?action=trigger&dedup=shared", "dedup_key", '"event_action": "resolve"'),
    ("pagertree://int_0123456789", "id", '"event_type": "resolve"'),
    (f"signl4://{TOKEN}?status=new", "X-S4-ExternalID", '"X-S4-Status": "resolved"'),
    (f"splunk://route@{TOKEN}", "entity_id", '"message_type": "RECOVERY"'),
    (f"goalert://localhost/{UUID}", "dedup", '"action": "close"'),
    (f"firehydrant://{TOKEN}", "idempotency_key", '"status": "CLOSED"'),
    (f"ilert://{TOKEN}", "alertKey", '"eventType": "RESOLVE"'),
    (f"squadcast://{TOKEN}", "event_id", '"status": "resolve"'),
    (f"incidentio://source/{TOKEN}", "deduplication_key", '"status": "resolved"'),
    (f"opsimate://{TOKEN}@localhost", "id", '"status": "resolved"'),
    (f"teampager://1234567890/tpwh_{TOKEN}", "dedupKey", '"status": "resolved"'),
    (f"amonit://{TOKEN}@team", "alias", '"action": "resolve"'),
]


@pytest.fixture(autouse=True)
def _every_service_is_the_receiver(receiver, monkeypatch):
    send = requests.Session.send

    def to_receiver(session, request, **options):
        request.url = receiver.url + urlsplit(request.url).path
        return send(session, request, **options | {"proxies": {}})

    monkeypatch.setattr(requests.Session, "send", to_receiver)
    monkeypatch.setattr(apprise.URLBase, "throttle", lambda *_, **__: None)
    receiver.start()


def raise_alert(store, message="The feed is quiet."):
    cause = Cause(experiment="test", kind="feed-quiet", title="test: quiet", message=message, details={})
    with store.write() as commit:
        alert = outbox.open_alert(commit, cause, None)
    outbox.deliver(store, "ops")
    return alert.id


def recover(platform, alert_id):
    alert = platform.alerts.get(alert_id)
    with platform.store.write() as commit:
        outbox.resolve(commit, alert)
    return outbox.deliver(platform.store, "ops")


@on_sqlite
@pytest.mark.parametrize(("url", "field", "closing"), INCIDENT_SERVICES)
def test_a_recovery_closes_its_own_incident_and_no_other(platform, receiver, url, field, closing):
    add_destination(platform.store, "ops", url)
    first, _ = raise_alert(platform.store), raise_alert(platform.store)
    assert recover(platform, first) == 1
    keys = [each.json[field] for each in receiver.requests[:2]]
    texts = [f"{each.method} {each.path} {each.body.decode()}" for each in receiver.requests]
    assert [closing in text for text in texts] == [False, False, True]
    assert [key in texts[2] for key in keys] == [True, False]


@pytest.mark.parametrize("scheme", ["opsgenie", "jira"])
def test_an_incident_is_closed_by_the_id_that_its_service_gave(platform, receiver, scheme):
    add_destination(platform.store, "ops", f"{scheme}://{TOKEN}")
    receiver.answer = lambda *_: (202, b'{"requestId": "id-%d"}' % len(receiver.requests))
    raise_alert(platform.store)
    assert recover(platform, raise_alert(platform.store)) == 1
    assert [each.path.partition("/alerts")[2] for each in receiver.requests] == ["", "", "/id-1/close"]
    assert platform.alerts.test()[0].delivered
    assert receiver.requests[3].json["message"] == "Test from quantab"


@on_sqlite
def test_good_news_reaches_a_chat_and_pages_nobody(platform, receiver):
    add_destination(platform.store, "ops", PAGERDUTY)
    add_destination(platform.store, "chat", f"json://{receiver.address}/chat")
    experiment = platform.experiments.create("test", ["a", "b"])
    cause = Cause(
        experiment="test", kind="rollout-shipped", title="Shipped", message="It is out.", details={}
    )
    with platform.store.write() as commit:
        outbox.tell(commit, cause, experiment)
    assert [outbox.deliver(platform.store, name) for name in ("ops", "chat")] == [1, 1]
    assert [(each.path, each.json["type"]) for each in receiver.requests] == [("/chat", "info")]


def test_every_plugin_that_can_close_an_incident_is_tried_above():
    def can_close(plugin):
        actions = plugin.template_args.get("action", {}).get("values", ())
        return "dedup" in plugin.template_args or {"resolve", "close"} & set(actions)

    tried = {url.partition(":")[0] for url, *_ in INCIDENT_SERVICES} | {"opsgenie", "jira"}
    plugins = NotificationManager()
    assert set(filter(can_close, plugins.plugins())) <= {plugins[scheme] for scheme in tried}


@on_sqlite
@pytest.mark.parametrize("message", [LONG, LONG.replace("finding.", "finding." + "é" * 5000)])
@pytest.mark.parametrize(
    ("url", "text", "limit"),
    [
        (PAGERDUTY, lambda sent: sent["payload"]["summary"], 1024),
        (f"opsgenie://{TOKEN}", lambda sent: sent["description"], 15_000),
        (f"splunk://route@{TOKEN}", lambda sent: sent["state_message"], 400),
        (f"discord://1234567890/{TOKEN}", lambda sent: sent["content"], 2000),
    ],
)
def test_a_long_message_fits_and_keeps_its_finding_and_runbook(platform, receiver, message, url, text, limit):
    add_destination(platform.store, "ops", url)
    raise_alert(platform.store, message)
    (sent,) = (text(each.json) for each in receiver.requests)
    assert len(sent) <= limit
    assert "The finding." in sent
    assert sent.endswith(f"Stop it.\n{RUNBOOK}\nIn full: quantab alerts show 1")


@on_sqlite
def test_a_url_that_asks_for_a_split_gets_every_piece_once(platform, clock, receiver):
    add_destination(platform.store, "ops", f"discord://1234567890/{TOKEN}?overflow=split")
    receiver.answer = lambda *_: (503 if len(receiver.requests) == 1 else 200, b"")
    raise_alert(platform.store, " ".join(f"w{number}" for number in range(1000)))
    clock.advance(HOUR)
    assert outbox.deliver(platform.store, "ops") == 1
    words = [word for each in receiver.accepted() for word in each.json["content"].split() if word[0] == "w"]
    assert sorted(words) == sorted(f"w{number}" for number in range(1000))


def test_a_dead_channel_costs_the_live_one_no_copy(platform, clock, receiver):
    add_destination(platform.store, "ops", "slack://xoxb-1234-1234-abcd/#live/#dead")
    receiver.answer = lambda _, body: (200, json.dumps({"ok": b"#live" in body, "channel": "C1"}).encode())
    raise_alert(platform.store)
    for _ in range(5):
        clock.advance(12 * HOUR)
        outbox.deliver(platform.store, "ops")
    assert sorted(each.json["channel"] for each in receiver.requests) == ["#dead"] * 3 + ["#live"]
    (delivery,) = platform.alerts.get(1).deliveries
    assert delivery.state == "cancelled"
    assert delivery.error.startswith("Only some of its targets have the message. The service refused")


@on_sqlite
def test_of_several_urls_only_the_one_that_failed_is_tried_again(platform, clock, receiver):
    add_destination(platform.store, "ops", f"json://{receiver.address}/up, json://{receiver.address}/down")
    receiver.answer = lambda *_: (503 if len(receiver.requests) == 1 else 200, b"")
    raise_alert(platform.store)
    clock.advance(HOUR)
    assert outbox.deliver(platform.store, "ops") == 1
    assert [each.path for each in receiver.requests] == ["/up", "/down", "/down"]
