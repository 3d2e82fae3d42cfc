"""Refusals, and JSON answers straight onto ASGI."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.types import Send

from quantab_platform.errors import QuantabError

Headers = Sequence[tuple[bytes, bytes]]

_encode = json.JSONEncoder(separators=(",", ":")).encode


class RefusedError(QuantabError):
    """A request that is answered with an error status. `code` is for programs, and the message for people."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = dict(headers or {})

    def to_dict(self) -> dict[str, Any]:
        return {"code": self.code, "message": str(self)}


def unavailable() -> RefusedError:
    # The cause names the database, so it goes to the log and not to the holder of a public key.
    message = "The store is not available. Send the request again shortly."
    return RefusedError(503, "store-unavailable", message, {"Retry-After": "2"})


async def send_json(send: Send, status: int, document: Mapping[str, Any], headers: Headers) -> None:
    body = _encode(document).encode()
    described = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": described})
    await send({"type": "http.response.body", "body": body})
