"""The /v1 routes. They are plain ASGI, because a framework would cost more for each event than storing it."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.types import ASGIApp, Receive, Scope, Send

from quantab_platform.domain.key import digest
from quantab_platform.domain.times import to_us
from quantab_platform.server.access import Credential, Rates, authorize, find_credential
from quantab_platform.server.collector import segment
from quantab_platform.server.collector.body import Body, Capacity
from quantab_platform.server.collector.group_commit import GROUP_ROWS, Writer
from quantab_platform.server.collector.telemetry import Telemetry
from quantab_platform.server.collector.uploads import Receipt, Submission, read_native, validate
from quantab_platform.server.directory import Directory, DirectoryState
from quantab_platform.server.grouping import Grouper
from quantab_platform.server.limits import Limits
from quantab_platform.server.replies import Headers, RefusedError, send_json
from quantab_platform.store.database import Store
from quantab_platform.store.keys import StoredKey

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_METHODS = {"/v1/config": "GET", "/v1/events": "POST", **{f"/v1/{call}": "POST" for call in segment.CALLS}}
# With a client's own 10 seconds, a stop reaches every user within 30.
_CONFIG_HEADERS = [(b"cache-control", b"private, max-age=10"), (b"vary", b"Origin, Authorization")]


class Collector:
    """Answers the /v1 routes. `wrap` puts it in front of an app that answers the rest."""

    def __init__(self, store: Store, limits: Limits) -> None:
        self._store = store
        self._limits = limits
        self._capacity = Capacity(limits)
        self._rates = Rates()
        self.telemetry = Telemetry(self._capacity)
        self.directory = Directory(store, limits)
        self._writer: Grouper[Submission, Receipt | None] = Grouper(
            "quantab-writer", Writer(store, limits, self.telemetry).write, GROUP_ROWS
        )
        # One thread, since parsed JSON takes many times the memory of its text.
        self._parser = ThreadPoolExecutor(1, "quantab-parser")

    def wrap(self, rest: ASGIApp) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            route = scope.get("path", "")
            if route not in _METHODS:
                route = route.removeprefix(scope.get("root_path", "")).removesuffix("/")
            if scope["type"] == "http" and route in _METHODS:
                await self._answer(route, scope, receive, send)
            else:
                await rest(scope, receive, send)

        return app

    async def _answer(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        headers, method = dict(scope["headers"]), _METHODS[route]
        extra = _cors(headers, method)
        if scope["method"] == "OPTIONS":
            await send_json(send, 200, {}, [*extra, *_preflight(headers, method)])
            return
        try:
            if scope["method"] != method:
                raise RefusedError(405, "wrong-method", f"Use {method} for {route}.", {"Allow": method})
            credential = find_credential(headers, scope["query_string"])
            if method == "GET":
                status, document = 200, await self._config(credential, headers)
                extra += _CONFIG_HEADERS
            else:
                with Body(self._capacity, keyless=credential is None) as body:
                    status, document = 200, await self._collect(route, credential, headers, body, receive)
        except RefusedError as refusal:
            status, document = refusal.status, refusal.to_dict()
            extra += [(name.lower().encode(), value.encode()) for name, value in refusal.headers.items()]
        except Exception:
            logger.exception("A request to %s failed. This is a bug in quantab.", route)
            status, document = (
                500,
                {"code": "internal-error", "message": "The collector's log has the cause."},
            )
        self.telemetry.requests(route, status).inc()
        await send_json(send, status, document, extra)

    async def _config(self, credential: Credential | None, headers: Mapping[bytes, bytes]) -> dict[str, Any]:
        snapshot = await self.directory.refresh() if credential else DirectoryState()
        authorize(snapshot, credential, None, headers)
        return snapshot.config(self._store.now())

    async def _collect(
        self,
        route: str,
        credential: Credential | None,
        headers: Mapping[bytes, bytes],
        body: Body,
        receive: Receive,
    ) -> dict[str, Any]:
        call = route.removeprefix("/v1/")
        # The key is checked before the body is read, except where Segment allows it inside the body.
        if credential is None and call != "events":
            await body.read(receive, headers)
            secret = await self._compute(body, lambda: body.parse().get("writeKey"))
            credential = Credential(digest(secret)) if isinstance(secret, str) else None
            snapshot, sender = await self._admit(credential, headers)
        else:
            snapshot, sender = await self._admit(credential, headers)
            await body.read(receive, headers)
        self._rates.charge(sender, 1)
        received_us = to_us(self._store.now())

        def prepare() -> tuple[Submission, int, int]:
            document, limit = body.parse(), self._limits.rows
            if call == "events":
                upload = read_native(document, limit)
            else:
                upload = segment.read_segment(call, document, snapshot, limit)
            return validate(upload, sender, snapshot, received_us), upload.size, upload.skipped

        submission, size, skipped = await self._compute(body, prepare)
        self._rates.charge(sender, max(size - 1, 0))
        while (receipt := await self.directory.ask(self._writer, submission, size)) is None:
            snapshot = await self.directory.refresh()
            sender = authorize(snapshot, credential, "write", headers)
            submission, size, skipped = await self._compute(body, prepare)
        if call == "events":
            return receipt.to_dict()
        return {"success": True, **receipt.to_dict(), "skipped": skipped}

    async def _admit(
        self, credential: Credential | None, headers: Mapping[bytes, bytes]
    ) -> tuple[DirectoryState, StoredKey]:
        snapshot = self.directory.snapshot
        if credential is not None and credential.digest not in snapshot.keys:
            snapshot = await self.directory.refresh()
        sender = authorize(snapshot, credential, "write", headers)
        self._rates.check(sender)
        return snapshot, sender

    async def _compute(self, body: Body, work: Callable[[], Result]) -> Result:
        """Work on a large body leaves the event loop free for other requests."""
        return (
            work() if body.is_small else await asyncio.get_running_loop().run_in_executor(self._parser, work)
        )


def _cors(headers: Mapping[bytes, bytes], method: str) -> list[tuple[bytes, bytes]]:
    """Any page may call, since the key decides. Beacons always send credentials, so POST must allow them."""
    origin = headers.get(b"origin")
    if not origin:
        return []
    allowed = [(b"access-control-allow-origin", origin), (b"access-control-expose-headers", b"Retry-After")]
    return [*allowed, (b"access-control-allow-credentials", b"true")] if method == "POST" else allowed


def _preflight(headers: Mapping[bytes, bytes], method: str) -> Headers:
    return [
        (b"access-control-allow-methods", method.encode()),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"content-type")),
        (b"access-control-max-age", b"86400"),
        (b"vary", b"Origin"),
    ]
