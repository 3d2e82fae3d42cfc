"""The way of a request through any protocol. It is plain ASGI: a framework would cost more than storing."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from starlette.types import ASGIApp, Receive, Scope, Send

from quantab_platform.domain.key import digest
from quantab_platform.domain.times import to_us
from quantab_platform.server.access import Credential, Rates, authorize
from quantab_platform.server.collector.body import Body, Capacity
from quantab_platform.server.collector.exposures import ExposureLog
from quantab_platform.server.collector.group_commit import GROUP_ROWS, Writer
from quantab_platform.server.collector.protocols import ROUTES
from quantab_platform.server.collector.protocols.route import Call, Headers, Reply, Route, json_reply
from quantab_platform.server.collector.uploads import Committed, CountryHeader, Submission, Upload, validate
from quantab_platform.server.group_worker import GroupWorker
from quantab_platform.server.refusals import Limits, RefusedError
from quantab_platform.server.store_cache import StoreCache
from quantab_platform.store.database import Store
from quantab_platform.store.keys import StoredKey

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Collector:
    """The app that answers the protocols' routes. `wrap` puts it in front of one that answers the rest."""

    def __init__(self, store: Store, limits: Limits, country_header: str | None) -> None:
        self._store = store
        self._limits = limits
        self._country = CountryHeader(country_header)
        self._capacity = Capacity(limits)
        self._rates = Rates()
        # What `/metrics` shows. It is not the global registry, so a host's and a second app's are left alone.
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        count = Counter(
            "quantab_requests", "The collector's answers.", ["route", "status"], registry=registry
        )
        self._answers = cache(count.labels)
        self.cache = StoreCache(store, limits)
        self._writer = GroupWorker("quantab-writer", Writer(store, limits, registry).write, GROUP_ROWS)
        self._exposures = ExposureLog(limits)
        uploads = Gauge("quantab_open_requests", "Uploads in progress.", registry=registry)
        uploads.set_function(lambda: self._capacity.requests)
        # One thread, since parsed JSON takes many times the memory of its text.
        self._parser = ThreadPoolExecutor(1, "quantab-parser")

    def wrap(self, rest: ASGIApp) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http" and (found := _find_route(scope["path"], scope.get("root_path", ""))):
                await self._answer(*found, scope, receive, send)
            else:
                await rest(scope, receive, send)

        return app

    async def _answer(self, route: Route, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        headers, method = dict(scope["headers"]), route.method
        call = Call(headers, scope["query_string"], name, self._limits, self.cache.state, self._store.now)
        extra = _cors(headers, method)
        if scope["method"] == "OPTIONS":
            await _send(send, json_reply({}, headers=_preflight(headers, method)), extra)
            return
        try:
            if scope["method"] != method:
                raise RefusedError(405, "wrong-method", f"Use {method} for {route.path}.", {"Allow": method})
            serve = self._collect if route.read else self._look_up
            reply = route.reply(await serve(route, call, receive), call)
        except RefusedError as refusal:
            reply = route.refuse(refusal, call)
            extra += [(key.lower().encode(), value.encode()) for key, value in refusal.headers.items()]
        except Exception:
            logger.exception("A request to %s failed. This is a bug in quantab.", route.path)
            fault = RefusedError(500, "internal-error", "The collector's log has the cause.")
            reply = route.refuse(fault, call)
        self._answers(route.path, reply.status).inc()
        await _send(send, reply, extra)

    async def _look_up(self, route: Route, call: Call, receive: Receive) -> object:
        """Check the key against the latest known state, and give the decoded body if there is one."""
        if credential := route.find_key(call):
            call.state = await self.cache.latest(credential.digest)
        sender = authorize(call.state, credential, route.scope, call.headers)
        if route.method == "GET":
            return None
        self._rates.check(sender)
        self._rates.charge(sender, 1)
        with Body(self._capacity, keyless=False) as body:
            await body.read(receive, call.headers)
            document = await self._compute(body, lambda: route.decode(body.content, call))
        if exposure := route.expose(document):

            async def prepare(sender: StoredKey) -> Submission:
                upload = Upload({"exposures": {0: exposure.row()}}, None)
                return validate(upload, sender, call.state, exposure.time_us)

            async def store() -> None:
                await self._commit(await prepare(sender), prepare, credential, call)

            await self._exposures.log(exposure, call.state.edition, store)
        return document

    async def _collect(self, route: Route, call: Call, receive: Receive) -> Committed:
        """Check the key, read the rows, and wait for their commit."""
        credential, read = route.find_key(call), route.read
        assert read is not None

        def prepare(sender: StoredKey) -> Awaitable[Submission]:
            def check() -> Submission:
                upload = self._country.fill(read(route.decode(body.content, call), call), call.headers)
                return validate(upload, sender, call.state, received_us)

            return self._compute(body, check)

        with Body(self._capacity, keyless=credential is None) as body:
            # The key is checked before the body is read, except where the protocol allows it inside.
            if credential is None and (field := route.key_field):
                await body.read(receive, call.headers)
                secret = await self._compute(body, lambda: route.decode(body.content, call).get(field))
                credential = Credential(digest(secret)) if isinstance(secret, str) else None
                sender = await self._admit(call, credential)
            else:
                sender = await self._admit(call, credential)
                await body.read(receive, call.headers)
            self._rates.charge(sender, 1)
            received_us = to_us(call.now())
            submission = await prepare(sender)
            self._rates.charge(sender, max(submission.size - 1, 0))
            return await self._commit(submission, prepare, credential, call)

    async def _commit(
        self,
        submission: Submission,
        prepare: Callable[[StoredKey], Awaitable[Submission]],
        credential: Credential | None,
        call: Call,
    ) -> Committed:
        """Store a submission. If keys or definitions have changed since it was prepared, do that again."""
        while (committed := await self.cache.ask(self._writer, submission, submission.size)) is None:
            call.state = await self.cache.refresh()
            submission = await prepare(authorize(call.state, credential, "write", call.headers))
        return committed

    async def _admit(self, call: Call, credential: Credential | None) -> StoredKey:
        call.state = self.cache.state
        if credential is not None and credential.digest not in call.state.keys:
            call.state = await self.cache.refresh()
        sender = authorize(call.state, credential, "write", call.headers)
        self._rates.check(sender)
        return sender

    async def _compute(self, body: Body, work: Callable[[], Result]) -> Result:
        """Do the work: for a large body in a thread, which leaves the event loop free for other requests."""
        return work() if body.is_small else await asyncio.wrap_future(self._parser.submit(work))


def _find_route(path: str, root: str) -> tuple[Route, str] | None:
    """The route of a path, and what stands for its `{name}`, which may hold slashes."""
    if path not in ROUTES:
        path = path.removeprefix(root).removesuffix("/")
    if path in ROUTES:
        return ROUTES[path], ""
    for pattern, route in ROUTES.items():
        if pattern.endswith("{name}") and path.startswith(folder := pattern.removesuffix("{name}")):
            return route, path.removeprefix(folder)
    return None


async def _send(send: Send, reply: Reply, extra: Headers) -> None:
    # A cache would take a 304's length for that of the body which it holds.
    length = [] if reply.status == 304 else [(b"content-length", b"%d" % len(reply.body))]
    headers = [*reply.headers, *length, *extra]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body})


def _cors(headers: Mapping[bytes, bytes], method: str) -> list[tuple[bytes, bytes]]:
    """Headers that let any page call, since the key decides. Beacons POST with credentials, always."""
    origin = headers.get(b"origin")
    if not origin:
        return []
    allowed = [
        (b"access-control-allow-origin", origin),
        (b"access-control-expose-headers", b"Retry-After, ETag"),
    ]
    return [*allowed, (b"access-control-allow-credentials", b"true")] if method == "POST" else allowed


def _preflight(headers: Mapping[bytes, bytes], method: str) -> Headers:
    return [
        (b"access-control-allow-methods", method.encode()),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"content-type")),
        (b"access-control-max-age", b"86400"),
        (b"vary", b"Origin"),
    ]
