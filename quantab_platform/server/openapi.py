"""The API's OpenAPI document, and a page made from it that needs no script and no outside resource."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment

from quantab_platform.domain.settings import DEFAULT_DIMENSIONS
from quantab_platform.domain.text import MAX_NAME_LENGTH
from quantab_platform.ingest.fields import MAX_ID_LENGTH, MAX_LABEL_LENGTH
from quantab_platform.version import __version__

Json = dict[str, Any]


def _field(kind: str, description: str, **more: object) -> Json:
    return {"type": kind, "description": description, **more}


def _object(description: str, required: list[str], **properties: Json) -> Json:
    return _field("object", description, required=required, properties=properties)


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(items: Json, description: str) -> Json:
    return _field("array", description, items=items)


_TEXT = {"type": "string"}
_WHO_AND_WHEN = {
    "user_id": _field(
        "string", "The user. A row needs this, anonymous_id, or both.", maxLength=MAX_ID_LENGTH
    ),
    "anonymous_id": _field("string", "The visitor or device.", maxLength=MAX_ID_LENGTH),
    "timestamp": _field("string", "ISO 8601, or epoch seconds or milliseconds. The default is now."),
}
_SENT_AT = _field(
    "string", "The sender's clock as it sent this. A large error in it is taken off every time."
)

_SCHEMAS = {
    "Upload": _object(
        "Events, exposures, or both.",
        [],
        events=_list(_ref("Event"), "A list of Event."),
        exposures=_list(_ref("Exposure"), "A list of Exposure."),
        sent_at=_SENT_AT,
    ),
    "Event": _object(
        "One value of one metric for one user. Dimensions named in the store's config are kept too.",
        ["metric", "value"],
        metric=_field("string", "It need not be registered yet.", maxLength=MAX_NAME_LENGTH),
        value=_field("number", "A finite number."),
        **_WHO_AND_WHEN,
        event_id=_field("string", "Of the rows with one id, the latest stands.", maxLength=MAX_ID_LENGTH),
        experiment=_field("string", "With variant, also records that exposure.", maxLength=MAX_NAME_LENGTH),
        variant=_field("string", "See experiment.", maxLength=MAX_NAME_LENGTH),
        **{name: _field("string", "A dimension.", maxLength=MAX_LABEL_LENGTH) for name in DEFAULT_DIMENSIONS},
    ),
    "Exposure": _object(
        "A user saw a variant.",
        ["experiment", "variant"],
        experiment=_field("string", "The experiment's key.", maxLength=MAX_NAME_LENGTH),
        variant=_field("string", "The variant's name.", maxLength=MAX_NAME_LENGTH),
        **_WHO_AND_WHEN,
    ),
    "Message": _object(
        "A message of Segment's tracking API.",
        [],
        type=_field("string", "Any type but track is skipped."),
        event=_field("string", 'The metric, or "Experiment Viewed" for an exposure.'),
        properties=_field("object", "value and dimensions; or experiment_id and variation_id."),
        userId=_WHO_AND_WHEN["user_id"],
        anonymousId=_WHO_AND_WHEN["anonymous_id"],
        messageId=_field("string", "The event_id, unless the properties have one."),
        timestamp=_WHO_AND_WHEN["timestamp"],
    ),
    "Batch": _object(
        "Several of Segment's messages.",
        ["batch"],
        batch=_list(_ref("Message"), "A list of Message."),
        writeKey=_field("string", "The write key, if it is not in a header."),
        sentAt=_SENT_AT,
    ),
    "Receipt": _object(
        "What was committed.",
        ["accepted", "duplicates", "rejected"],
        accepted=_field("integer", "New rows, and revisions that now stand."),
        duplicates=_field("integer", "Rows that were already stored, or already revised."),
        rejected=_field("integer", "Rows that cannot be used. Sending them again will not help."),
        erased=_field("integer", "Rows of erased users, which are not kept."),
        exposures=_field("integer", "New exposures that event rows carried."),
        errors=_list({"type": "object"}, "The kind, index and reason of the first rejected rows."),
        ignored_columns=_list(_TEXT, "Fields that are not kept."),
        notes=_list(_TEXT, "Limits that the key has reached."),
        skipped=_field("integer", "Segment's routes only: messages that are neither event nor exposure."),
    ),
    "Config": _object(
        "What clients need to assign users.",
        ["hash_version", "experiments", "controls"],
        hash_version=_field("integer", "The version of GrowthBook's hash."),
        experiments=_list(_ref("Split"), "A Split for each running experiment."),
        controls=_field(
            "object", 'For experiments that are not running, the control if it is not "control".'
        ),
    ),
    "Split": _object(
        "A running experiment.",
        ["key", "variants", "weights", "coverage", "id", "phase"],
        key=_field("string", "Its key, and the seed of the hash."),
        variants=_list(_TEXT, "Names, with the control first."),
        weights=_list({"type": "number"}, "Shares that sum to 1."),
        coverage=_field("number", "The share of users who enter."),
        id=_field("string", "The field to hash.", enum=["user_id", "anonymous_id"]),
        phase=_field("integer", "Exposures must be logged again when it changes."),
    ),
    "Error": _object(
        "Why a request was refused.",
        ["code", "message"],
        code=_field("string", "A stable name for the cause."),
        message=_field("string", "The cause, and what to do."),
    ),
}

_REFUSALS = {
    "400": "The body is not valid gzip or JSON, has the wrong shape, or is nested too deep.",
    "401": "The key is missing, unknown or revoked.",
    "403": "The key has another scope, or is tied to other origins.",
    "408": "The body came too slowly.",
    "413": "The body has too many bytes or rows.",
    "415": "The body is compressed by something other than gzip.",
    "429": "The key is past its rate. Retry after the seconds in Retry-After.",
    "503": "The collector is overloaded, or the store is down. Retry after the seconds in Retry-After.",
}
_HEADER_KEY: list[Json] = [{"bearer": []}, {"basic": []}]
_ANY_KEY = [*_HEADER_KEY, {"query": []}]


def _content(schema: str) -> Json:
    return {"application/json": {"schema": _ref(schema)}}


def _operation(summary: str, security: list[Json], success: Json, *statuses: str) -> Json:
    refusals = {
        status: {"description": _REFUSALS[status], "content": _content("Error")} for status in statuses
    }
    return {"summary": summary, "security": security, "responses": {"200": success, **refusals}}


def _post(summary: str, schema: str) -> Json:
    receipt = {"description": "A Receipt, sent after the commit.", "content": _content("Receipt")}
    body = {"required": True, "description": schema, "content": _content(schema)}
    return {"post": {**_operation(summary, _ANY_KEY, receipt, *_REFUSALS), "requestBody": body}}


def _get(summary: str, security: list[Json], success: str, *statuses: str, **more: object) -> Json:
    return {"get": _operation(summary, security, {"description": success, **more}, *statuses)}


def specification(prefix: str = "") -> Json:
    return {
        "openapi": "3.1.0",
        "info": {"title": "quantab collector", "version": __version__},
        "servers": [{"url": prefix or "/"}],
        "paths": {
            "/v1/events": _post("Store events and exposures. Needs a write key.", "Upload"),
            "/v1/track": _post("Store one of Segment's messages. Needs a write key.", "Message"),
            "/v1/batch": _post("Store a batch of Segment's messages. Needs a write key.", "Batch"),
            "/v1/config": _get(
                "List the running experiments. Takes any key.",
                _ANY_KEY,
                "A Config.",
                *("401", "403", "503"),
                content=_content("Config"),
            ),
            "/quantab.js": _get("The browser script.", [], "JavaScript."),
            "/healthz": _get("Whether the process is alive.", [], "It is."),
            "/readyz": _get("Whether the store answers.", [], "It does.", "503"),
            "/metrics": _get(
                "Counters. Needs a read key.", _HEADER_KEY, "Prometheus text.", "401", "403", "503"
            ),
        },
        "components": {
            "schemas": _SCHEMAS,
            "securitySchemes": {
                "bearer": _field("http", "Authorization: Bearer KEY", scheme="bearer"),
                "basic": _field("http", "HTTP Basic, with the key as the name or password.", scheme="basic"),
                "query": _field("apiKey", "?key=KEY, for write keys only.", name="key", **{"in": "query"}),
            },
        },
    }


def page() -> str:
    template = files("quantab_platform.server").joinpath("static/docs.html").read_text(encoding="utf-8")
    return Environment(autoescape=True).from_string(template).render(specification())
