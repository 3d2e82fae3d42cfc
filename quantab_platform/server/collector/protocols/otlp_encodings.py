"""OTLP's two encodings, protobuf and JSON, read into the same few fields. Protobuf loads on first use."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from quantab_platform.server.collector.protocols.route import Call, Reply, decode_json, json_reply
from quantab_platform.server.collector.uploads import check_count
from quantab_platform.server.refusals import RefusedError

Signal = Literal["traces", "logs"]
Attributes = Mapping[str, str | int | float | None]

_PROTOBUF = b"application/x-protobuf"
_SCALARS = frozenset({"string_value", "bool_value", "int_value", "double_value"})
_JSON_SCALARS = frozenset({"stringValue", "boolValue", "intValue", "doubleValue"})
# Of a log record's body, which is free in form.
_BODY_FIELDS = frozenset({"name", "value", "id", "navigation_type"})
_SERVER = 2
# The protocol asks for numbers, but protobuf's own JSON writers give names.
_ENUMS: Mapping[Any, int] = {"SPAN_KIND_SERVER": _SERVER, "STATUS_CODE_OK": 1, "STATUS_CODE_ERROR": 2}


class LogEvent(NamedTuple):
    """A log record or a span's event. Its attributes include those of its span and its resource."""

    name: str
    time_ns: int
    attributes: Attributes


class TraceSpan(NamedTuple):
    """A span. `id` is its trace's and its own, in hex, and `status` is the protocol's code."""

    id: str
    is_server: bool
    start_ns: int
    end_ns: int
    status: object
    attributes: Attributes
    events: Sequence[LogEvent]


def decode(signal: Signal, content: bytearray, call: Call, wanted: Container[str]) -> list[Any]:
    """The spans or the log records, with only the attributes and spans' events that are `wanted`."""
    if _content_type(call) == _PROTOBUF:
        return _from_protobuf(signal, content, call, wanted)
    if _content_type(call) != b"application/json":
        message = "Send OTLP with the Content-Type application/x-protobuf or application/json."
        raise RefusedError(415, "unsupported-type", message)
    try:
        return _from_json(signal, decode_json(content, call), call, wanted)
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise RefusedError(400, "invalid-body", f"The body is JSON, but not OTLP's {signal}.") from None


def success(signal: Signal, rejected: int, message: str, call: Call) -> Reply:
    """The answer to an export, in the request's encoding. With a message, it is a partial success."""
    field = "rejectedSpans" if signal == "traces" else "rejectedLogRecords"
    document = {"partialSuccess": {field: str(rejected), "errorMessage": message}} if message else {}
    if _content_type(call) != _PROTOBUF:
        return json_reply(document)
    return _protobuf_reply(document, _classes(signal)[1](), 200)


def failure(status: int, message: str, call: Call) -> Reply:
    if _content_type(call) != _PROTOBUF:
        return json_reply({"message": message}, status)
    from google.rpc.status_pb2 import Status

    return _protobuf_reply({"message": message}, Status(), status)


def _content_type(call: Call) -> bytes:
    return call.headers.get(b"content-type", b"").partition(b";")[0].strip().lower()


@cache
def _classes(signal: Signal) -> tuple[Any, Any]:
    from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

    if signal == "traces":
        return traces.ExportTraceServiceRequest, traces.ExportTraceServiceResponse
    return logs.ExportLogsServiceRequest, logs.ExportLogsServiceResponse


def _protobuf_reply(document: Mapping[str, object], empty: Any, status: int) -> Reply:
    from google.protobuf.json_format import ParseDict

    return Reply(status, ParseDict(document, empty).SerializeToString(), [(b"content-type", _PROTOBUF)])


def _record(name: object, time_ns: int, attributes: Attributes, body: Attributes) -> LogEvent:
    """A log record as an event. Older senders name it in an attribute, and put its fields in the body."""
    name = str(name or attributes.get("event.name"))
    if body:
        attributes = {**{f"{name}.{field}": value for field, value in body.items()}, **attributes}
    return LogEvent(name, time_ns, attributes)


def _from_protobuf(signal: Signal, content: bytearray, call: Call, wanted: Container[str]) -> list[Any]:
    from google.protobuf.message import DecodeError

    try:
        request = _classes(signal)[0].FromString(bytes(content))
    except DecodeError:
        raise RefusedError(400, "invalid-body", f"The body is not OTLP's {signal} in protobuf.") from None

    def attributes(pairs: Sequence[Any], inherited: Attributes, names: Container[str] = wanted) -> Attributes:
        found = dict(inherited)
        # A list is much quicker to go through than protobuf's container.
        for pair in pairs[:]:
            if (key := pair.key) in names:
                if text := (value := pair.value).string_value:
                    found[key] = text
                elif (kind := value.WhichOneof("value")) in _SCALARS:
                    found[key] = getattr(value, kind)
        return found

    def span(each: Any, resource: Attributes) -> TraceSpan:
        own = attributes(each.attributes, resource)
        return TraceSpan(
            (each.trace_id + each.span_id).hex(),
            each.kind == _SERVER,
            each.start_time_unix_nano,
            each.end_time_unix_nano,
            each.status.code,
            own,
            [event(one, own) for one in each.events[:] if one.name in wanted],
        )

    def event(each: Any, span: Attributes) -> LogEvent:
        return LogEvent(each.name, each.time_unix_nano, attributes(each.attributes, span))

    def record(each: Any, resource: Attributes) -> LogEvent:
        time_ns = each.time_unix_nano or each.observed_time_unix_nano
        body = attributes(each.body.kvlist_value.values, {}, _BODY_FIELDS) if each.HasField("body") else {}
        return _record(each.event_name, time_ns, attributes(each.attributes, resource), body)

    if signal == "traces":
        groups = [(of.resource, [each.spans for each in of.scope_spans]) for of in request.resource_spans]
    else:
        groups = [(of.resource, [each.log_records for each in of.scope_logs]) for of in request.resource_logs]
    read = span if signal == "traces" else record
    return _read_all(groups, lambda resource: attributes(resource.attributes, {}), read, call)


def _from_json(signal: Signal, document: Mapping[str, Any], call: Call, wanted: Container[str]) -> list[Any]:
    """Read by hand: protobuf's parser of JSON is slow, and would take the hex of an id for base64."""

    def span(each: Any, resource: Attributes) -> TraceSpan:
        own = _json_attributes(each.get("attributes"), resource, wanted)
        kind, status = each.get("kind"), (each.get("status") or {}).get("code") or 0
        return TraceSpan(
            f"{each.get('traceId') or ''}{each.get('spanId') or ''}".lower(),
            _ENUMS.get(kind, kind) == _SERVER,
            _nanoseconds(each.get("startTimeUnixNano")),
            _nanoseconds(each.get("endTimeUnixNano")),
            _ENUMS.get(status, status),
            own,
            [event(one, own) for one in each.get("events") or () if one.get("name") in wanted],
        )

    def event(each: Any, span: Attributes) -> LogEvent:
        attributes = _json_attributes(each.get("attributes"), span, wanted)
        return LogEvent(each.get("name"), _nanoseconds(each.get("timeUnixNano")), attributes)

    def record(each: Any, resource: Attributes) -> LogEvent:
        time_ns = _nanoseconds(each.get("timeUnixNano")) or _nanoseconds(each.get("observedTimeUnixNano"))
        pairs = "body" in each and ((each["body"] or {}).get("kvlistValue") or {}).get("values")
        body = _json_attributes(pairs, {}, _BODY_FIELDS) if pairs else {}
        attributes = _json_attributes(each.get("attributes"), resource, wanted)
        return _record(each.get("eventName"), time_ns, attributes, body)

    kind, items = ("Spans", "spans") if signal == "traces" else ("Logs", "logRecords")
    groups = [
        (of.get("resource") or {}, [each.get(items) or () for each in of.get(f"scope{kind}") or ()])
        for of in document.get(f"resource{kind}") or ()
    ]
    read = span if signal == "traces" else record
    return _read_all(
        groups, lambda resource: _json_attributes(resource.get("attributes"), {}, wanted), read, call
    )


def _json_attributes(pairs: Iterable[Any] | None, inherited: Attributes, names: Container[str]) -> Attributes:
    found = dict(inherited)
    for pair in pairs or ():
        if (key := pair.get("key")) in names and (given := pair.get("value")):
            if type(text := given.get("stringValue")) is str:
                found[key] = text
                continue
            for kind, value in given.items():
                if kind in _JSON_SCALARS and isinstance(value, (str, int, float)):
                    found[key] = int(value) if kind == "intValue" else value
    return found


def _nanoseconds(given: Any) -> int:
    if not 0 <= (number := int(given or 0)) < 2**64:
        raise ValueError(given)
    return number


def _read_all(
    groups: Sequence[tuple[Any, Sequence[Sequence[Any]]]],
    read_resource: Callable[[Any], Attributes],
    read: Callable[[Any, Attributes], TraceSpan | LogEvent],
    call: Call,
) -> list[Any]:
    """Read each resource's lists of spans or records, unless there are too many."""
    check_count(sum(len(items) for _, lists in groups for items in lists), call.limits)
    found = []
    for resource, lists in groups:
        inherited = read_resource(resource)
        found += [read(each, inherited) for items in lists for each in items]
    return found
