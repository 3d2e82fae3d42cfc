"""Segment's tracking API, turned into our rows."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from quantab_platform.domain.codec import about, optional
from quantab_platform.ingest import fields
from quantab_platform.ingest.metric_names import WEB_VITALS, is_unawaited_ttfb
from quantab_platform.ingest.numberless import StreamUses
from quantab_platform.ingest.requests import clock_skew_us
from quantab_platform.server.collector.protocols.route import Call, Reply, Route, json_reply
from quantab_platform.server.collector.uploads import Committed, Receipt, Upload, check_count
from quantab_platform.server.refusals import RefusedError
from quantab_platform.server.store_cache import CachedState

_EXPOSURE_EVENT = "Experiment Viewed"
_EXPERIMENT_FIELDS = ("experiment_id", "experimentId", "experiment_name", "experimentName")
_VARIANT_FIELDS = ("variation_id", "variationId", "variation_name", "variationName")
# Where a track call may have its number. All but the first count only if a metric asks for the event.
_VALUE_FIELDS = ("value", "revenue", "total")
# The groups of a message's context that hold one of our dimensions: its name, and its field there.
_CONTEXT = {
    "page": ("page", "path"),
    "device": ("device", "type"),
    "os": ("os", "name"),
    "location": ("country", "country"),
    "app": ("release", "version"),
}
_SCALARS = (str, int, float)


@dataclass
class MessageSchema:
    """A message of Segment's tracking API."""

    type: str = optional("Any type but track is skipped.")
    event: str = optional('The metric, or "Experiment Viewed" for an exposure.')
    properties: dict[str, Any] = optional(
        "value or revenue, and dimensions; or experiment_id and variation_id."
    )
    userId: str = optional("The user. A message needs this, anonymousId, or both.", fields.MAX_ID_LENGTH)
    anonymousId: str = optional("The visitor or device.", fields.MAX_ID_LENGTH)
    messageId: str = optional("The event_id, unless the properties have one.")
    timestamp: str = optional("As in an Event.")


@dataclass
class BatchSchema:
    """Several of Segment's messages."""

    batch: list[MessageSchema] = about("A list of Message.")
    writeKey: str = optional("The write key, if it is not in a header.")
    context: dict[str, Any] = optional("What a message's own context does not say.")
    sentAt: str = optional("As sent_at in an Upload.")


def _read(name: str, document: Mapping[str, Any], call: Call) -> Upload:
    """The rows of a batch, or of one message of the named type. What no metric could use is skipped."""
    messages = document.get("batch") if name == "batch" else [{"type": name, **document}]
    if not isinstance(messages, list):
        raise RefusedError(400, "invalid-body", 'The body needs a list of messages: {"batch": [{...}]}.')
    check_count(len(messages), call.limits)
    events: dict[int, object] = {}
    exposures: dict[int, object] = {}
    state = call.state
    shared = _labels(document, {}, ()) if name == "batch" else {}
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            events[index] = message  # The validator rejects it, with a reason.
        elif message.get("type", "track") == "track":
            properties = _object(message.get("properties"))
            if (event := message.get("event")) == _EXPOSURE_EVENT:
                exposures[index] = _exposure(message, properties, state)
            elif (value := _value(event, properties, state.uses)) is not None:
                events[index] = {
                    **shared,
                    **_labels(message, properties, state.dimensions),
                    **_who_and_when(message),
                    "metric": event,
                    "event_id": _event_id(message, properties),
                    **value,
                }
    skipped = len(messages) - len(events) - len(exposures)
    # A replay's `sentAt` is of its first delivery, so its distance from now is no error in a clock.
    sent_at = document.get("sentAt")
    if sent_at and any(_object(part).get("receivedAt") for part in (document, *messages)):
        sent_at = None
    return Upload({"exposures": exposures, "events": events}, sent_at, skipped)


def _who_and_when(message: Mapping[str, Any]) -> dict[str, object]:
    return {
        "user_id": message.get("userId"),
        "anonymous_id": message.get("anonymousId"),
        "timestamp": message.get("timestamp") or _uncorrected_time(message),
    }


def _uncorrected_time(message: Mapping[str, Any]) -> object:
    """The time of a message without a `timestamp`. A replayed one is corrected by its first delivery."""
    original, received = message.get("originalTimestamp"), message.get("receivedAt")
    original_us, received_us = fields.standard_time_us(original), fields.standard_time_us(received)
    if original_us is None or received_us is None:
        return original or received
    return original_us + clock_skew_us(message.get("sentAt"), received_us)


def _exposure(message: Mapping[str, Any], properties: Mapping[str, Any], state: CachedState) -> object:
    key = _first([properties.get(name) for name in _EXPERIMENT_FIELDS], state.experiments)
    experiment = state.experiments.get(key) if isinstance(key, str) else None
    declared = experiment.variant_names if experiment else ()
    variant = _first([properties.get(name) for name in _VARIANT_FIELDS], declared)
    return {**_who_and_when(message), "experiment": key, "variant": variant}


def _first(candidates: list[object], known: Collection[str]) -> object:
    """The candidate to use: an id before its name, unless only the name is one of ours."""
    given = [each for each in candidates if each not in (None, "")]
    for each in given:
        with suppress(fields.UnreadableError):
            if (name := fields.NAME.read(each)) in known:
                return name
    return next(iter(given), None)


def _value(event: object, properties: Mapping[str, Any], uses: StreamUses) -> dict[str, object] | None:
    """A track call's value as a field of its row, which a plain call lacks. None skips the call."""
    navigation = properties.get("navigationType")
    if navigation and any(is_unawaited_ttfb(name, navigation) for name in (event, properties.get("name"))):
        return None
    if _is_numeric(properties.get("value")):
        return {"value": properties["value"]}
    if not isinstance(event, str) or event not in uses.asked:
        return None
    given = [properties[name] for name in _VALUE_FIELDS if properties.get(name) is not None]
    # What is no number is rejected, unless the events are only counted.
    usable = [*filter(_is_numeric, given), *(() if uses.is_counted(event) else given)]
    return {"value": usable[0]} if usable else {}


def _labels(
    message: Mapping[str, Any], properties: Mapping[str, Any], dimensions: Collection[str]
) -> dict[str, object]:
    """The dimensions in a message's context and properties. Being free in form, a nested one is no fault."""
    labels: dict[str, object] = {}
    for group, given in _object(message.get("context")).items():
        if group in _CONTEXT:
            name, part = _CONTEXT[group]
            if isinstance(label := _object(given).get(part), _SCALARS):
                labels[name] = label
    for name in properties:
        if name in dimensions and isinstance(label := properties[name], _SCALARS):
            labels[name] = label
    return labels


def _event_id(message: Mapping[str, Any], properties: Mapping[str, Any]) -> object:
    # On any other event, `id` is more likely a product's, and would merge separate events.
    vitals_id = properties["id"] if "id" in properties and _is_web_vital(message, properties) else None
    return properties.get("event_id") or vitals_id or message.get("messageId")


def _is_web_vital(message: Mapping[str, Any], properties: Mapping[str, Any]) -> bool:
    names = (message.get("event"), properties.get("name"))
    named = any(isinstance(name, str) and name.lower() in WEB_VITALS for name in names)
    return named or "navigationType" in properties or ("delta" in properties and "rating" in properties)


def _is_numeric(value: object) -> bool:
    if not isinstance(value, str):
        return isinstance(value, (int, float))
    try:
        fields.VALUE.read(value)
    except fields.UnreadableError:
        return False
    return True


def _object(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _reply(committed: Committed, _call: Call) -> Reply:
    return json_reply({"success": True, **vars(committed.receipt())})


def _route(path: str, name: str, summary: str = "", takes: type | None = None) -> Route:
    read = partial(_read, name)
    return Route(f"/v1/{path}", summary, _reply, read=read, key_field="writeKey", takes=takes, gives=Receipt)


_OTHER_TYPES = ("identify", "page", "screen", "group", "alias")

ROUTES = [
    _route("track", "track", "Store one of Segment's messages. /v1/t is the same.", MessageSchema),
    _route("batch", "batch", "Store a batch of Segment's messages. So do /v1/import and /v1/b.", BatchSchema),
    _route("import", "batch"),
    *(_route(name, name) for name in _OTHER_TYPES),
    # The library for browsers writes only the first letter.
    *(_route(name[0], name) for name in ("track", "batch", *_OTHER_TYPES)),
]
