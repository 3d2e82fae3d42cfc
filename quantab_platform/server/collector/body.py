"""A request's body: received and decompressed within the limits."""

import asyncio
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.types import Receive

from quantab_platform.server.refusals import Limits, RefusedError

_GZIP = 16 + zlib.MAX_WBITS
# About the most that a browser sends at once. Large uploads cannot crowd out requests of this size.
_SMALL_BYTES = 65_536


@dataclass
class Capacity:
    """The count of requests in progress and of the bytes that they hold, which bounds the memory."""

    limits: Limits
    requests: int = 0
    bytes: int = 0


class Body:
    """One request's body. It counts against the capacity until the `with` block ends."""

    def __init__(self, capacity: Capacity, *, keyless: bool) -> None:
        self._capacity = capacity
        self._limits = capacity.limits
        self._most_bytes = self._limits.body_bytes
        if keyless:
            self._most_bytes = min(self._most_bytes, self._limits.keyless_body_bytes)
        self.content = bytearray()
        self._received = 0
        self._gzip: zlib._Decompress | None = None

    def __enter__(self) -> "Body":
        if self._capacity.requests >= self._limits.open_requests:
            raise _overloaded()
        self._capacity.requests += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._capacity.requests -= 1
        self._capacity.bytes -= len(self.content)

    @property
    def is_small(self) -> bool:
        return len(self.content) <= _SMALL_BYTES

    async def read(self, receive: Receive, headers: Mapping[bytes, bytes]) -> None:
        encoding = headers.get(b"content-encoding", b"").strip().lower()
        if encoding in (b"gzip", b"x-gzip"):
            self._gzip = zlib.decompressobj(_GZIP)
        elif encoding not in (b"", b"identity"):
            raise RefusedError(415, "unsupported-encoding", "Send the body as it is, or compressed by gzip.")
        declared = headers.get(b"content-length", b"").strip()
        if declared.isdigit() and float(declared) > self._most_bytes:
            raise self._too_large()
        try:
            async with asyncio.timeout(self._limits.upload_seconds):
                while (message := await receive())["type"] == "http.request":
                    self._take(message.get("body", b""))
                    if not message.get("more_body"):
                        break
                else:
                    raise RefusedError(400, "incomplete-body", "The connection closed before the body ended.")
        except TimeoutError:
            late = f"The body did not arrive within {self._limits.upload_seconds:g} seconds."
            raise RefusedError(408, "slow-body", late, {"Connection": "close"}) from None
        if self._gzip is not None and not self._gzip.eof:
            raise _bad_gzip()

    def _take(self, chunk: bytes) -> None:
        self._received += len(chunk)
        if self._gzip is not None:
            try:
                chunk = self._gzip.decompress(chunk, self._most_bytes - len(self.content) + 1)
            except zlib.error:
                raise _bad_gzip() from None
            if self._gzip.unused_data:
                raise _bad_gzip()
        self.content += chunk
        self._capacity.bytes += len(chunk)
        if max(self._received, len(self.content)) > self._most_bytes:
            raise self._too_large()
        if self._capacity.bytes > self._limits.open_bytes and not self.is_small:
            raise _overloaded()

    def _too_large(self) -> RefusedError:
        message = (
            f"This body may hold {self._most_bytes:,} bytes, counted after decompression. "
            "Send the rows in several requests."
        )
        return RefusedError(413, "body-too-large", message)


def _bad_gzip() -> RefusedError:
    return RefusedError(
        400, "invalid-gzip", "The body is not one whole gzip stream, as its header says it is."
    )


def _overloaded() -> RefusedError:
    message = "The collector has too many requests in progress. Send this one again shortly."
    return RefusedError(503, "overloaded", message, {"Retry-After": "1"})
