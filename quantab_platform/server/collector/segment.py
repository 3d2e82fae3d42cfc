"""Segment's tracking API, turned into our rows."""

from collections.abc import Collection, Mapping
from typing import Any

from quantab_platform.ingest import fields
from quantab_platform.server.collector.uploads import Upload, check_count
from quantab_platform.server.directory import DirectoryState
from quantab_platform.server.replies import RefusedError

CALLS = ("track", "batch", "identify", "page", "screen", "group", "alias")

_EXPOSURE_EVENT = "Experiment Viewed"
_EXPERIMENT_FIELDS = ("experiment_id", "experimentId", "experiment_name", "experimentName")
_VARIANT_FIELDS = ("variation_id", "variationId", "variation_name", "variationName")
_WEB_VITALS = ("CLS", "FCP", "INP", "LCP", "TTFB")
# Where Segment's libraries put our dimensions, within a message's context.
_CONTEXT = {
    "page": ("page", "path"),
    "device": ("device", "type"),
    "os": ("os", "name"),
    "country": ("location", "country"),
    "release": ("app", "version"),
}


def read_segment(call: str, document: Mapping[str, Any], snapshot: DirectoryState, limit: int) -> Upload:
    """The body of `POST /v1/<call>`. Messages that are neither a measurement nor an exposure are skipped."""
    messages = document.get("batch") if call == "batch" else [{"type": call, **document}]
    if not isinstance(messages, list):
        raise RefusedError(400, "invalid-body", 'The body needs a list of messages: {"batch": [{...}]}.')
    check_count(len(messages), limit)
    events: dict[int, object] = {}
    exposures: dict[int, object] = {}
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            events[index] = message  # The validator rejects it, with a reason.
        elif message.get("type", "track") == "track":
            properties = _object(message.get("properties"))
            if message.get("event") == _EXPOSURE_EVENT:
                exposures[index] = _exposure(message, properties, snapshot)
            elif _is_numeric(properties.get("value")):
                events[index] = _event(message, properties, snapshot.dimensions)
    skipped = len(messages) - len(events) - len(exposures)
    return Upload({"exposures": exposures, "events": events}, document.get("sentAt"), skipped)


def _who_and_when(message: Mapping[str, Any]) -> dict[str, object]:
    return {
        "user_id": message.get("userId"),
        "anonymous_id": message.get("anonymousId"),
        "timestamp": message.get("timestamp") or message.get("originalTimestamp"),
    }


def _exposure(message: Mapping[str, Any], properties: Mapping[str, Any], snapshot: DirectoryState) -> object:
    keys = snapshot.registered.get("experiment", ())
    key = _first([properties.get(name) for name in _EXPERIMENT_FIELDS], keys)
    declared = next((each.variant_names for each in snapshot.experiments if each.key == key), ())
    variant = _first([properties.get(name) for name in _VARIANT_FIELDS], declared)
    return {**_who_and_when(message), "experiment": key, "variant": variant}


def _first(candidates: list[object], known: Collection[str]) -> object:
    """An id comes before its name, unless only the name is one of ours."""
    given = [each for each in candidates if each not in (None, "")]
    ours = [each for each in given if isinstance(each, str | int) and str(each) in known]
    return next(iter(ours + given), None)


def _event(message: Mapping[str, Any], properties: Mapping[str, Any], dimensions: Collection[str]) -> object:
    context = _object(message.get("context"))
    labels = {name: _object(context.get(group)).get(part) for name, (group, part) in _CONTEXT.items()}
    labels |= {name: properties[name] for name in dimensions if name in properties}
    # On any other event, `id` is more likely a product's, and would merge separate events.
    vitals_id = properties.get("id") if _is_web_vital(message, properties) else None
    return {
        # Segment's properties are free in form, so a nested `page` or `device` is no fault in the event.
        **{name: label for name, label in labels.items() if isinstance(label, str | int | float)},
        **_who_and_when(message),
        "metric": message.get("event"),
        "value": properties["value"],
        "event_id": properties.get("event_id") or vitals_id or message.get("messageId"),
    }


def _is_web_vital(message: Mapping[str, Any], properties: Mapping[str, Any]) -> bool:
    names = (message.get("event"), properties.get("name"))
    named = any(isinstance(name, str) and name.upper() in _WEB_VITALS for name in names)
    return named or "navigationType" in properties or ("delta" in properties and "rating" in properties)


def _is_numeric(value: object) -> bool:
    if not isinstance(value, str):
        return type(value) in (int, float)
    try:
        fields.VALUE.read(value)
    except fields.UnreadableError:
        return False
    return True


def _object(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
