"""Sending through Apprise: a message fits the service, goes to each target once, and closes its incident."""

import hashlib
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from quantab_platform.monitoring.alerts.attempt import DeliveryError, hold_back_logs, is_refusal
from quantab_platform.store.monitor.alerts import Progress

# The plugins that can close an incident and have no `dedup` option, with the attribute that names one.
_INCIDENT_KEYS = {
    "NotifyAmonit": "alias",
    "NotifyJira": "alias",
    "NotifyOpsgenie": "alias",
    "NotifySplunk": "entity_id",
}
# What Apprise puts between a title and a body that travel as one text.
_TITLE_MARKUP = len("<b></b><br />\r\n")


def notify(url: str, payload: Mapping[str, Any], progress: Progress) -> None:
    """Send to each service in `url`, less the targets that `progress` says have the message."""
    import apprise

    with hold_back_logs() as logs:
        # Without async_mode, Apprise sends in this thread's context, where its logs are held back.
        services = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False, app_id="quantab"))
        try:
            added = services.add(url)
            # A target may be known by its place in the URL, so what was reached holds for this URL alone.
            sent = added and [
                _send(service, f"{place} {url}", payload, progress) for place, service in enumerate(services)
            ]
        except Exception as error:  # noqa: BLE001 - a plugin may raise anything, with the URL in its text
            raise DeliveryError(f"Apprise failed with {type(error).__name__}.") from None
    if not sent:
        raise DeliveryError("Apprise cannot use the URL. Check its scheme and tokens.", refused=True)
    if not all(sent):
        raise _failure(logs, partly=bool(progress.reached))


def _send(service: Any, scope: str, payload: Mapping[str, Any], progress: Progress) -> bool:
    from apprise import Apprise, NotifyFormat, NotifyType, OverflowMode

    if _incident_key(service) and not payload["type"].startswith("alert."):
        # Good news must page nobody.
        return True
    alert = payload["data"]
    kinds = {"alert.opened": NotifyType.FAILURE, "alert.resolved": NotifyType.SUCCESS}
    kind, body = kinds.get(payload["type"], NotifyType.INFO), alert["message"]
    if service.overflow_mode == OverflowMode.UPSTREAM:
        # Apprise would send it whole, to be refused. Its own cut is left for limits in bytes or with markup.
        service.overflow_mode = OverflowMode.TRUNCATE
        body = _shortened(alert, service)
    _skip_reached(service, scope, progress)
    if key := _incident_key(service):
        # One key for each alert, whatever the URL says: with a shared one, a recovery would close a breach.
        setattr(service, key, progress.incident)
        if kind == NotifyType.SUCCESS:
            service.action, service.status = "map", None
        elif kind == NotifyType.INFO:
            # Some take information for a note on an incident, and send nothing if there is none.
            kind = NotifyType.WARNING
        for name, ids in progress.incident_ids.get(_digest(scope), {}).items():
            service.store.set(name, ids)
    sent = Apprise(service, asset=service.asset).notify(
        title=alert["title"], body=body, notify_type=kind, body_format=NotifyFormat.TEXT
    )
    # Opsgenie and Jira close by the ids that they answered with. Other plugins keep tokens in this store.
    if key and (names := service.store.keys()):
        progress.incident_ids[_digest(scope)] = {name: service.store.get(name) for name in names}
    return bool(sent)


def _incident_key(service: Any) -> str | None:
    """The attribute that names an incident, if the service can close one."""
    if option := service.template_args.get("dedup"):
        return str(option.get("alias_of", "dedup"))
    return _INCIDENT_KEYS.get(type(service).__name__)


def _shortened(alert: Mapping[str, Any], service: Any) -> str:
    """The message within the service's limit. The finding comes first and what to do last, so those stay."""
    message, room = str(alert["message"]), service.body_maxlen - service.body_reserved
    if service.title_maxlen <= 0 or service.overflow_amalgamate_title:
        room -= len(alert["title"]) + _TITLE_MARKUP
    if len(message) <= room or "id" not in alert:
        return message
    first, *others = message.split("\n")
    tail = [f"In full: quantab alerts show {alert['id']}"]
    for line in reversed(others):
        if len("\n".join([first[: room // 2], line, *tail])) <= room:
            tail.insert(0, line)
    left = room - len("\n".join(["", *tail]))
    if len(first) > left:
        first = f"{first[: max(left - 3, 0)]}..."
    return "\n".join([first, *tail])


def _skip_reached(service: Any, scope: str, progress: Progress) -> None:
    """Have the plugin's record of the targets that it reached, which lasts one call, outlive the process."""

    def name(key: object, per_message: bool) -> str:
        return _digest(scope, service._slot(key, per_message))

    service.is_delivered = lambda key, per_message=False: name(key, per_message) in progress.reached
    service.mark_delivered = lambda key, per_message=False: progress.reached.append(name(key, per_message))


def _digest(*parts: object) -> str:
    # Apprise marks a whole message with a bare object, whose address differs between processes.
    text = re.sub(r"<object object at \w+>", "", repr(parts))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _failure(logs: list[str], *, partly: bool) -> DeliveryError:
    """Apprise gives no reason but in its log, which has a line for each target that failed."""
    statuses = [int(status) for status in re.findall(r"error=(\d{3})\b", " ".join(logs))]
    if not statuses:
        cause = "Apprise could not reach the service."
    elif statuses[0] < HTTPStatus.MULTIPLE_CHOICES:
        cause = "The service refused the message. Check the URL's token and targets."
    else:
        cause = f"The service answered with HTTP {statuses[0]}."
    # A target that could not be reached has a line without a status, and is worth more attempts.
    all_answered = bool(statuses) and not any("connection error" in line.lower() for line in logs)
    return DeliveryError(
        f"Only some of its targets have the message. {cause}" if partly else cause,
        refused=all(map(is_refusal, statuses)) and (all_answered or partly),
        gone=all_answered and set(statuses) == {HTTPStatus.GONE},
    )
