"""The API's OpenAPI document, generated from the routes and their dataclasses, and a plain page of it."""

from dataclasses import dataclass, fields
from functools import cache
from importlib.resources import files
from inspect import getdoc
from typing import Any

from jinja2 import Environment
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from quantab_platform.domain.codec import about
from quantab_platform.domain.key import DEFAULT_RATE
from quantab_platform.domain.text import shell_word
from quantab_platform.server.access import BURST_SECONDS
from quantab_platform.server.api import ENDPOINTS, Endpoint
from quantab_platform.server.collector.protocols import ROUTES
from quantab_platform.server.collector.protocols.route import Route
from quantab_platform.server.refusals import MIB, Limits
from quantab_platform.version import __version__

Json = dict[str, Any]

_REFUSALS = {
    400: "The body is not valid gzip or JSON, has the wrong shape, or is nested too deep.",
    401: "The key is missing, unknown or revoked.",
    403: "The key has another scope, or is tied to other origins.",
    404: "There is no such experiment.",
    408: "The body came too slowly.",
    409: "The change is refused, and nothing was stored.",
    412: "The decision is not the one in `expect`. The body is the gate's document.",
    413: "The body has too many bytes or rows.",
    415: "The body is compressed by something other than gzip.",
    429: "The key is past its rate. Retry after the seconds in Retry-After.",
    503: "The collector is overloaded, or the store is down. Retry after the seconds in Retry-After.",
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "Authorization: Bearer KEY"},
    "basic": {"type": "http", "scheme": "basic", "description": "HTTP Basic: the key as name or password."},
    "query": {"type": "apiKey", "name": "key", "in": "query", "description": "?key=KEY, for write keys."},
}


@dataclass
class ErrorSchema:
    """Why a request was refused."""

    code: str = about("A stable name for the cause.")
    message: str = about("The cause, and what to do.")


class _Schemas(GenerateJsonSchema):
    """A generator that names a schema after its dataclass, less "Schema", and gives it the docstring."""

    def normalize_name(self, name: str) -> str:
        return super().normalize_name(name).removesuffix("Schema")

    def dataclass_schema(self, schema: Any) -> Json:
        cls = schema["cls"]
        return super().dataclass_schema(schema) | {"title": _name(cls), "description": getdoc(cls)}


def _name(cls: type) -> str:
    return cls.__name__.removesuffix("Schema")


def _content(cls: type, description: str) -> Json:
    schema = {"$ref": f"#/components/schemas/{_name(cls)}"}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _operation(summary: str, success: str, *statuses: int, keys: tuple[str, ...] = ()) -> Json:
    refusals = {str(status): _content(ErrorSchema, _REFUSALS[status]) for status in statuses}
    responses = {"200": {"description": success}, **refusals}
    return {"summary": summary, "security": [{key: []} for key in keys], "responses": responses}


def _of_route(route: Route) -> Json:
    summary = f"{route.summary} {'Needs a write key.' if route.scope else 'Takes any key.'}"
    statuses = (400, 401, 403, 408, 413, 415, 429, 503) if route.method == "POST" else (401, 403, 503)
    operation = _operation(summary, "Success.", *statuses, keys=tuple(_KEYS))
    if route.path.endswith("{name}"):
        operation["parameters"] = [
            {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        ]
    if route.gives:
        when = ", sent after the commit" if route.read else ""
        operation["responses"]["200"] = _content(route.gives, f"A {_name(route.gives)}{when}.")
    if route.takes:
        operation["requestBody"] = {"required": True, **_content(route.takes, _name(route.takes))}
    return {route.method.lower(): operation}


def _of_endpoint(endpoint: Endpoint) -> Json:
    admin, named = endpoint.scope == "admin", "{key}" in endpoint.path
    operation = _operation(
        f"{endpoint.summary} Needs {'an admin' if admin else 'a read'} key.",
        "Success.",
        *sorted((400, 401, 403, 503, *endpoint.refusals)),
        keys=("bearer",) if admin else ("bearer", "basic"),
    )
    text = {"schema": {"type": "string"}}
    operation["parameters"] = [
        *([{"name": "key", "in": "path", "required": True, **text}] if named else []),
        *({"name": each.name, "in": "query", **text} for each in fields(endpoint.query)),
    ]
    if endpoint.takes:
        operation["requestBody"] = _content(endpoint.takes, _name(endpoint.takes))
    return dict.fromkeys(map(str.lower, endpoint.methods), operation)


@cache
def specification() -> Json:
    routes = [route for route in ROUTES.values() if route.summary]
    classes = [cls for route in routes for cls in (route.takes, route.gives) if cls]
    classes += [endpoint.takes for endpoint in ENDPOINTS if endpoint.takes]
    _, schemas = TypeAdapter.json_schemas(
        [(cls, "validation", TypeAdapter(cls)) for cls in (*classes, ErrorSchema)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Schemas,
    )
    others = {
        "/quantab.js": _operation("The browser script.", "JavaScript."),
        "/healthz": _operation("Whether the process is alive.", "It is."),
        "/readyz": _operation("Whether the store takes writes.", "It does.", 503),
        "/metrics": _operation(
            "The collector's counters and each experiment's state. Needs a read key.",
            "Prometheus text.",
            401,
            403,
            503,
            keys=("bearer", "basic"),
        ),
    }
    paths = {route.path: _of_route(route) for route in routes}
    paths |= {endpoint.path: _of_endpoint(endpoint) for endpoint in ENDPOINTS}
    return {
        "openapi": "3.1.0",
        "info": {"title": "quantab collector", "version": __version__},
        "paths": paths | {path: {"get": operation} for path, operation in others.items()},
        "components": {"schemas": schemas["$defs"], "securitySchemes": _KEYS},
    }


def page(address: str, quantab: str | None, limits: Limits) -> str:
    """The reference as HTML that needs no outside resource, with an example for the server at `address`.

    `quantab` is how a command on its store starts, if the reader may know.
    """
    template = files("quantab_platform.server").joinpath("static/docs.html").read_text(encoding="utf-8")
    context = {"address": shell_word(address), "quantab": quantab, "limits": _limits(limits)}
    return Environment(autoescape=True).from_string(template).render(specification() | context)


def _limits(limits: Limits) -> list[tuple[str, str, str]]:
    """Each limit, its value, and what happens past it."""
    return [
        ("Body, before and after decompression", _size(limits.body_bytes), "413"),
        ("Body whose key is only in Segment's writeKey", _size(limits.keyless_body_bytes), "413"),
        ("Rows in a request", f"{limits.rows:,}", "413"),
        ("Nesting of JSON", f"{limits.nesting} levels", "400"),
        ("Time to send the body", f"{limits.upload_seconds:g} s", "408"),
        (
            "Rate of a key, unless it has its own --rate",
            f"{DEFAULT_RATE:,} rows a second, with {BURST_SECONDS} seconds' worth at once",
            "429",
        ),
        ("Uploads in progress", f"{limits.open_requests:,}, or {_size(limits.open_bytes)} of bodies", "503"),
        ("Wait for the store", f"{limits.store_seconds:g} s", "503"),
        (
            "Unregistered metrics, and experiments, from one key",
            f"{limits.new_names:,} of each",
            "The row is rejected.",
        ),
        (
            "Values of one dimension from one key",
            f"{limits.dimension_values:,}",
            "The row is kept, without its own value.",
        ),
    ]


def _size(count: int) -> str:
    return f"{count / MIB:,g} MiB" if count >= MIB else f"{count / 1024:,g} KiB"
