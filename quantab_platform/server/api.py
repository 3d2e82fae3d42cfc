"""The API for pipelines: experiments with their results, the gate, and the controls."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import orjson
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from sqlalchemy import Connection
from starlette.concurrency import run_in_threadpool

from quantab_platform.catalog import apply, spec
from quantab_platform.catalog.experiments import ExperimentSummary
from quantab_platform.domain.codec import about, encode, optional
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.key import Scope, digest
from quantab_platform.platform import Platform
from quantab_platform.server.access import Credential, authorize, find_credential
from quantab_platform.server.collector.body import Body, Capacity
from quantab_platform.server.refusals import Limits, RefusedError
from quantab_platform.server.store_cache import StoreCache
from quantab_platform.store import analyses

if TYPE_CHECKING:
    from quantab_platform.monitoring.check import Gates

_OVERRIDE = "Why, for the history. Needed while a guardrail is breached."


@dataclass
class RampSchema:
    """The arguments of `quantab experiment ramp`."""

    coverage: str = about('The new coverage, such as "50%".')
    reason: str | None = optional(_OVERRIDE)


@dataclass
class StopSchema:
    """The arguments of `quantab experiment stop`. The body may be left out."""

    reason: str | None = optional("Why. It is kept in the history.")
    at: str | None = optional("When it was rolled back, in ISO 8601. The default is now.")


@dataclass
class ShipSchema:
    """The arguments of `quantab experiment ship`."""

    variant: str = about("The variant that everyone gets.")
    reason: str | None = optional(_OVERRIDE)


@dataclass
class _Nothing:
    """A query or a body that takes no arguments."""


@dataclass
class _GateQuery:
    expect: Literal["pass", "fail"] | None = None


@dataclass
class _ApplyQuery:
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class _Asked:
    """A request that was let in: the experiment in its path, its query's arguments, and its body."""

    endpoint: "Endpoint"
    key: str
    query: Mapping[str, Any]
    body: bytes
    author: str


@dataclass(frozen=True)
class Endpoint:
    """One route. `query` and `takes` are the dataclasses that its query and its JSON body must fit."""

    methods: tuple[str, ...]
    path: str
    scope: Scope
    summary: str
    answer: Callable[["Api", _Asked], Awaitable[Response]]
    refusals: tuple[int, ...] = ()
    query: type = _Nothing
    takes: type | None = None


class Api:
    """The routes in `ENDPOINTS`, as a `router`. What analyses data is imported at its first use."""

    def __init__(self, platform: Platform, cache: StoreCache, limits: Limits) -> None:
        self._platform, self._cache, self._capacity = platform, cache, Capacity(limits)
        # Looks wait for a thread of their own, so no number of pollers can hold up a stop.
        self._looker = ThreadPoolExecutor(1, "quantab-gate")
        self.router = APIRouter()
        for endpoint in ENDPOINTS:
            path = endpoint.path.replace("{key}", "{key:path}")
            self.router.add_api_route(path, self._handler(endpoint), methods=list(endpoint.methods))

    def _handler(self, endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            return await endpoint.answer(self, await self._admit(endpoint, request))

        return handle

    async def _admit(self, endpoint: Endpoint, request: Request) -> _Asked:
        headers, content = dict(request.scope["headers"]), b""
        credential = find_credential(headers, request.scope["query_string"])
        # Flagger can send no header. Otherwise the key is checked before the body is read.
        if credential is None and (endpoint.scope, request.method) == ("read", "POST"):
            credential = _key_in(await self._read(request, keyless=True))
        state = await self._cache.refresh() if credential else self._cache.state
        sender = authorize(state, credential, endpoint.scope, headers)
        if endpoint.scope == "admin":
            content = await self._read(request, keyless=False)
        # A misspelt `expect` or `dry_run` must not be passed over.
        query = spec.read(endpoint.query, dict(request.query_params))
        key = request.path_params.get("key", "")
        return _Asked(endpoint=endpoint, key=key, query=query, body=content, author=f"key {sender.key.name}")

    async def _read(self, request: Request, *, keyless: bool) -> bytes:
        with Body(self._capacity, keyless=keyless) as body:
            await body.read(request.receive, dict(request.scope["headers"]))
            return bytes(body.content)

    async def experiments(self, _asked: _Asked) -> Response:
        def listed() -> object:
            return {"experiments": list(map(self._document, self._platform.experiments.list()))}

        return _json(await run_in_threadpool(listed))

    async def experiment(self, asked: _Asked) -> Response:
        return _json(
            await run_in_threadpool(lambda: self._document(self._platform.experiments.show(asked.key)))
        )

    async def gate(self, asked: _Asked) -> Response:
        gates, now = await run_in_threadpool(lambda: self._gates), self._platform.store.now()
        gate = await run_in_threadpool(gates.recent, asked.key, now)
        if gate is None:
            gate = await asyncio.wrap_future(self._looker.submit(gates.decide, asked.key, now))
        return _json(gate, 200 if asked.query.get("expect") in (None, gate.decision) else 412)

    async def steer(self, asked: _Asked) -> Response:
        """Call the method of `Platform.experiments` that the path ends in."""
        experiments, command = self._platform.experiments, asked.endpoint.path.rpartition("/")[2]
        arguments = spec.read(asked.endpoint.takes or _Nothing, _object(asked.body), in_file=True)

        def change() -> object:
            with self._platform.acting_as(asked.author):
                getattr(experiments, command)(asked.key, **arguments)
            return experiments.show(asked.key)

        return _json(await run_in_threadpool(change))

    async def define(self, asked: _Asked) -> Response:
        def change() -> object:
            config = apply.parse(asked.body)
            if config.destinations or config.sources:
                raise RefusedError(
                    403,
                    "not-over-http",
                    "Destinations and sources can read the server's environment, so they are not defined "
                    "over HTTP. Leave them out, and use `quantab apply` for them.",
                )
            with self._platform.acting_as(asked.author):
                return apply.put(self._platform.store, config, "The definitions", **asked.query)

        return _json(await run_in_threadpool(change))

    @cached_property
    def _gates(self) -> "Gates":
        from quantab_platform.monitoring.check import Gates

        return Gates(self._platform.store)

    def _document(self, summary: ExperimentSummary) -> dict[str, Any]:
        from quantab_platform.monitoring.status import of_experiment

        store = self._platform.store
        with store.read() as connection:
            now = store.now()
            status = of_experiment(connection, summary.experiment, now)
            findings = _findings(connection, summary.experiment, now)
        return {
            **summary.to_dict(),
            "rollout": status.rollout,
            "looked_at": status.looked_at,
            "guardrail_states": status.guardrails,
            **findings,
            "recommendation": status.recommendation,
        }


def _findings(connection: Connection, experiment: Experiment, now: datetime) -> dict[str, Any]:
    """The latest stored analysis, and what it and the latest look say. No event is read."""
    from quantab_platform.analysis.model import Analysis
    from quantab_platform.monitoring.status import standing_look
    from quantab_platform.words import sentences

    bodies = analyses.listing(connection, experiment.key, "analysis", limit=1)
    analysis, look = next(map(Analysis.from_dict, bodies), None), standing_look(connection, experiment, now)
    judged = analysis or look
    return {"analysis": analysis, "verdict": judged and sentences.verdict(judged, look)}


def _object(content: bytes) -> dict[str, Any]:
    try:
        document = orjson.loads(content.strip() or b"{}")
    except orjson.JSONDecodeError as error:
        raise RefusedError(400, "invalid-json", f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(document, dict):
        raise RefusedError(400, "invalid-body", 'The body must be an object, such as {"coverage": "50%"}.')
    return document


def _key_in(content: bytes) -> Credential | None:
    match _object(content):
        case {"metadata": {"key": str(secret)}}:
            return Credential(digest(secret.strip()))
    return None


def _json(document: object, status: int = 200) -> Response:
    return JSONResponse(encode(document), status, {"Cache-Control": "no-store"})


_ONE = "/v1/experiments/{key}"
_control = partial(Endpoint, ("POST",), scope="admin", answer=Api.steer, refusals=(404, 409))

# A key may hold a slash, so the bare path of an experiment comes after those that go on from it.
ENDPOINTS = (
    Endpoint(("GET",), "/v1/experiments", "read", "List the experiments and their results.", Api.experiments),
    Endpoint(
        ("GET", "POST"),
        f"{_ONE}/gate",
        "read",
        "What `quantab check --json` prints. With `expect` as pass or fail, any other decision is 412.",
        Api.gate,
        refusals=(404, 412),
        query=_GateQuery,
    ),
    _control(f"{_ONE}/ramp", summary="Let more users enter.", takes=RampSchema),
    _control(f"{_ONE}/stop", summary="Serve control to everyone.", takes=StopSchema),
    _control(f"{_ONE}/resume", summary="Resume a stopped experiment."),
    _control(f"{_ONE}/ship", summary="Serve one variant to everyone.", takes=ShipSchema),
    Endpoint(("GET",), _ONE, "read", "One experiment and its results.", Api.experiment, refusals=(404,)),
    Endpoint(
        ("PUT",),
        "/v1/definitions",
        "admin",
        "Apply the body, a TOML file without destinations or sources. `dry_run=true` stores nothing.",
        Api.define,
        refusals=(409,),
        query=_ApplyQuery,
    ),
)
