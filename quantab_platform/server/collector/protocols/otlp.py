"""OpenTelemetry over HTTP: server spans and web vitals become events, and flag evaluations exposures."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import count

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.ids import NOBODY
from quantab_platform.domain.metric import REQUEST_FAILED, REQUEST_TIME
from quantab_platform.domain.units import convert
from quantab_platform.ingest.fields import UnreadableError
from quantab_platform.ingest.metric_names import is_unawaited_ttfb
from quantab_platform.server.collector.protocols import otlp_encodings
from quantab_platform.server.collector.protocols.otlp_encodings import Attributes, LogEvent, Signal, TraceSpan
from quantab_platform.server.collector.protocols.route import Call, Reply, Route
from quantab_platform.server.collector.uploads import Committed, Upload, check_count
from quantab_platform.server.refusals import RefusedError

_FLAG_EVENTS = ("feature_flag.evaluation", "feature_flag")
_VITAL_EVENT = "browser.web_vital"
# The attributes that may give each of our fields, the preferred one first. A session is not a user.
_IDS = {"user_id": ("user.id", "enduser.id"), "anonymous_id": ("enduser.pseudo.id",)}
_DIMENSIONS = {
    "page": ("http.route",),
    "browser": ("user_agent.name",),
    "os": ("user_agent.os.name", "browser.platform"),
    "country": ("geo.country.iso_code",),
    "connection": ("network.connection.type",),
    "release": ("service.version",),
    "service": ("service.name",),
}
_HTTP_STATUS = ("http.response.status_code", "http.status_code")
_FLAG_KEY, _TARGETING_KEY = "feature_flag.key", "feature_flag.context.id"
_REASON = ("feature_flag.result.reason", "feature_flag.evaluation.reason")
_VARIANT = ("feature_flag.result.variant", "feature_flag.variant", "feature_flag.result.value")
_VITAL = tuple(f"{_VITAL_EVENT}.{field}" for field in ("name", "value", "id", "navigation_type"))
_WANTED = frozenset().union(
    *_IDS.values(),
    *_DIMENSIONS.values(),
    (*_FLAG_EVENTS, _FLAG_KEY, _TARGETING_KEY, *_REASON, *_VARIANT),
    (_VITAL_EVENT, *_VITAL, *_HTTP_STATUS, "event.name"),
)
_OK, _ERROR = 1, 2
_LISTED_REASONS = 3


class _Rows:
    """The rows that the spans or records of one request give."""

    def __init__(self, call: Call) -> None:
        self._state = state = call.state
        self._dimensions = _attribute_table(state.dimensions)
        timed = state.metrics.get(REQUEST_TIME)
        self._unit_ns = (timed and convert(1, timed.unit, "ns")) or 1e6
        self.rows: dict[Kind, dict[int, object]] = {"exposures": {}, "events": {}}
        self.userless = 0
        self.notes: set[str] = set()

    def add_request(self, span: TraceSpan, index: int, extra_index: int) -> None:
        shared = self._measurement(span.attributes)
        if shared is None:
            self.userless += 1
        elif not 0 < span.start_ns <= span.end_ns:
            self.rows["events"][index] = UnreadableError("the span has no start, or ends before it")
        else:
            # At its end, so that the request in which a user is assigned comes after the exposure.
            shared |= {"timestamp": span.end_ns // 1_000, "event_id": span.id}
            duration = (span.end_ns - span.start_ns) / self._unit_ns
            self.rows["events"][index] = {**shared, "metric": REQUEST_TIME, "value": duration}
            self.rows["events"][extra_index] = {**shared, "metric": REQUEST_FAILED, "value": _failed(span)}

    def add_event(self, event: LogEvent, index: int) -> bool:
        """Add the event's row if it has one. False says that it lacks only a user."""
        if event.name == _VITAL_EVENT:
            return self._add_vital(event, index)
        if event.name not in _FLAG_EVENTS:
            return True
        reason = _first(event.attributes, _REASON)
        if reason is None:
            self.notes.add(
                f"A flag evaluation is an exposure only if its {_REASON[0]} is split, and some had none."
            )
        return str(reason).lower() != "split" or self._add_exposure(event, index)

    def _add_vital(self, event: LogEvent, index: int) -> bool:
        name, value, event_id, navigation = map(event.attributes.get, _VITAL)
        metric = name.lower() if isinstance(name, str) else name
        if is_unawaited_ttfb(metric, navigation):
            return True
        if (row := self._measurement(event.attributes)) is None:
            return False
        row |= {"metric": metric, "value": value, "event_id": event_id, "timestamp": _time_us(event)}
        self.rows["events"][index] = row
        return True

    def _add_exposure(self, event: LogEvent, index: int) -> bool:
        attributes, row = event.attributes, _ids(event.attributes)
        key = attributes.get(_FLAG_KEY)
        if (unit := _first(attributes, [_TARGETING_KEY])) is not None:
            experiment = self._state.experiments.get(str(key))
            row[experiment.id_column if experiment else "user_id"] = unit
        if not row:
            return False
        row |= {"experiment": key, "variant": _first(attributes, _VARIANT), "timestamp": _time_us(event)}
        self.rows["exposures"][index] = row
        return True

    def _measurement(self, attributes: Attributes) -> dict[str, object] | None:
        """The ids and dimensions of an event's row, or None if it names nobody."""
        if not (row := _ids(attributes)):
            return None
        for name, dimension in self._dimensions:
            if name in attributes and attributes[name] != "":
                row[dimension] = attributes[name]
        return row


@lru_cache(maxsize=8)
def _attribute_table(dimensions: frozenset[str]) -> list[tuple[str, str]]:
    """Each attribute with the dimension that it gives, the preferred one last."""
    return [(name, each) for each in dimensions for name in reversed((each, *_DIMENSIONS.get(each, ())))]


def _first(attributes: Attributes, names: Iterable[str]) -> object:
    for name in names:
        if name in attributes and attributes[name] != "":
            return attributes[name]
    return None


def _ids(attributes: Attributes) -> dict[str, object]:
    """The ids that name someone. "anonymous" is what many frameworks set on every other request."""
    ids = {}
    for field, names in _IDS.items():
        if (given := _first(attributes, names)) is not None and given not in NOBODY:
            ids[field] = given
    return ids


def _time_us(event: LogEvent) -> int | None:
    return event.time_ns // 1_000 or None


def _failed(span: TraceSpan) -> float:
    code = _first(span.attributes, _HTTP_STATUS)
    return float(span.status == _ERROR or (span.status != _OK and str(code).startswith("5")))


def _decode(signal: Signal, content: bytearray, call: Call) -> Sequence[TraceSpan | LogEvent]:
    return otlp_encodings.decode(signal, content, call, _WANTED | call.state.dimensions)


def _read(messages: Sequence[TraceSpan | LogEvent], call: Call) -> Upload:
    events = [event for each in messages if isinstance(each, TraceSpan) for event in each.events]
    check_count(len(events), call.limits)
    found, extra_indexes = _Rows(call), count(len(messages))
    for index, message in enumerate(messages):
        if isinstance(message, LogEvent):
            found.userless += not found.add_event(message, index)
        elif message.is_server:
            found.add_request(message, index, next(extra_indexes))
    for event in events:
        if not found.add_event(event, next(extra_indexes)):
            found.notes.add("Some events of spans name no user, and are not stored.")
    used = sum(len(rows.keys() & range(len(messages))) for rows in found.rows.values())
    skipped = len(messages) - used - found.userless
    return Upload(found.rows, None, skipped, found.userless, len(messages), sorted(found.notes))


def _reply(signal: Signal, committed: Committed, call: Call) -> Reply:
    submission = committed.submission
    upload, notes = submission.upload, []
    rejects = [reject for part in submission.parts for reject in part.checked.rejects]
    if upload.userless:
        notes.append(f"Not stored for want of a user: {upload.userless:,}. Set user.id or enduser.pseudo.id.")
    if reasons := list(dict.fromkeys(reject.reason for reject in rejects)):
        notes.append(f"Rejected: {'; '.join(reasons[:_LISTED_REASONS])}. See `quantab rejects`.")
    rejected = upload.userless + sum(reject.line < upload.extras_from for reject in rejects)
    return otlp_encodings.success(
        signal, rejected, " ".join([*notes, *upload.notes, *submission.notes]), call
    )


def _refuse(error: RefusedError, call: Call) -> Reply:
    # Exporters retry a 503, and drop their data on these two.
    return otlp_encodings.failure(503 if error.status in (408, 500) else error.status, str(error), call)


def _route(signal: Signal, summary: str) -> Route:
    reply, decode = partial(_reply, signal), partial(_decode, signal)
    return Route(f"/v1/{signal}", summary, reply, decode=decode, read=_read, refuse=_refuse)


ROUTES = [
    _route("traces", "OpenTelemetry, in protobuf or JSON: store server spans' times and failures."),
    _route("logs", "OpenTelemetry, in protobuf or JSON: store web vitals and flag evaluations."),
]
