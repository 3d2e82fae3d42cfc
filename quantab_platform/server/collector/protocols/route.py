"""What a protocol says about each of its paths: how to decode a body, read its rows, and reply.

Keys, limits, the commit and deduplication are the collector's, so they are the same for every protocol.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import Any, NamedTuple

import orjson

from quantab_platform.domain.key import Scope
from quantab_platform.server.access import Credential, find_credential
from quantab_platform.server.collector.exposures import Exposure
from quantab_platform.server.collector.uploads import Upload
from quantab_platform.server.refusals import Limits, RefusedError
from quantab_platform.server.store_cache import CachedState

Headers = Sequence[tuple[bytes, bytes]]

# With a client's own 10 seconds, a stop reaches every user within 30.
CONFIG_HEADERS = [(b"cache-control", b"private, max-age=10"), (b"vary", b"Origin, Authorization")]

_AS_ZEROS = bytes.maketrans(b"-123456789", b"0" * 10)
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_MARKS = bytes(set(range(256)).difference(b'{}[]"'))


@dataclass(slots=True)
class Call:
    """One request, as a protocol sees it. `name` is what stood for `{name}` in the route's path."""

    headers: Mapping[bytes, bytes]
    query: bytes
    name: str
    limits: Limits
    state: CachedState
    now: Callable[[], datetime]


class Reply(NamedTuple):
    """An answer, to which the collector adds the length and the headers of CORS."""

    status: int
    body: bytes
    headers: Headers


def json_reply(document: object, status: int = 200, headers: Headers = ()) -> Reply:
    try:
        body = orjson.dumps(document)
    except orjson.JSONEncodeError:  # It repeats a lone surrogate of the request's.
        body = json.dumps(document).encode()
    return Reply(status, body, [(b"content-type", b"application/json"), *headers])


def unless_held(reply: Reply, call: Call, context: str = "") -> Reply:
    """The reply with an ETag of its body and `context`, or an empty 304 if the caller holds it already."""
    tag = b'"%b"' % hashlib.blake2b(reply.body + context.encode(), digest_size=12).hexdigest().encode()
    tagged = reply._replace(headers=[*reply.headers, (b"etag", tag)])
    # The header may list several, and a proxy that compresses marks ours as weak.
    return Reply(304, b"", tagged.headers) if tag in call.headers.get(b"if-none-match", b"") else tagged


def decode_json(content: bytearray, call: Call) -> dict[str, Any]:
    """The body's JSON object. The content type is ignored, since a beacon calls its JSON `text/plain`."""
    limit = call.limits.nesting
    try:
        document = _parse(content)
        # Only UTF-16 and UTF-32, which the parser also reads, have a NUL.
        too_deep = _is_deeper(json.dumps(document).encode() if 0 in content else content, limit)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise RefusedError(400, "invalid-json", f"The body is not JSON in UTF-8: {error}.") from None
    if too_deep:
        raise RefusedError(400, "too-deep", f"The JSON is nested more than {limit} levels deep. Flatten it.")
    if not isinstance(document, dict):
        raise RefusedError(400, "invalid-body", 'The body must be an object, such as {"events": [...]}.')
    return document


def _parse(content: bytearray) -> object:
    # orjson would round an id of 20 digits that is sent as a number.
    if b"0" * 20 not in content.translate(_AS_ZEROS):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(content)
    # The slower parser also reads NaN and lone surrogates, which then cost one row and not the request.
    return json.loads(content)


def _is_deeper(text: bytes | bytearray, limit: int) -> bool:
    """Whether valid JSON is nested past the limit. Walking what it parsed to would cost more than parsing."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
    marks = unescaped.translate(_AS_BRACKETS, _NOT_MARKS)
    brackets = marks.translate(None, b'"')
    if 2 * marks.count(b'""') != len(marks) - len(brackets):  # Some string holds a bracket.
        brackets = b"".join(marks.split(b'"')[::2])
    # Each pass takes away the innermost level.
    while brackets and limit:
        brackets, limit = brackets.replace(b"[]", b""), limit - 1
    return bool(brackets)


@dataclass(frozen=True)
class Route:
    """One path of a protocol. It may end in `/{name}`.

    With `read`, it stores rows, and `reply` is given what was Committed. Without, it answers from the latest
    definitions, even while the store is down, and `reply` is given the decoded body, or None for a GET.
    """

    path: str
    summary: str
    reply: Callable[[Any, Call], Reply]
    _: KW_ONLY
    method: str = "POST"
    # None admits any key.
    scope: Scope | None = "write"
    decode: Callable[[bytearray, Call], Any] = decode_json
    read: Callable[[Any, Call], Upload] | None = None
    # For a route without `read`: the exposure that answering the decoded body amounts to.
    expose: Callable[[Any], Exposure | None] = lambda _: None
    refuse: Callable[[RefusedError, Call], Reply] = lambda error, _: json_reply(error.to_dict(), error.status)
    find_key: Callable[[Call], Credential | None] = lambda call: find_credential(call.headers, call.query)
    # The field of the body that may hold the key, when `find_key` finds none.
    key_field: str | None = None
    # The dataclasses of the body and the answer, for the API's reference. It lists routes with a summary.
    takes: type | None = None
    gives: type | None = None
