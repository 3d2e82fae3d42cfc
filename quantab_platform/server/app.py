"""The whole ASGI app: the collector in front, and behind it the API, the pages, health and metrics."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from quantab_platform.errors import QuantabError
from quantab_platform.platform import Platform
from quantab_platform.server import api, failures, first_steps, openapi, pages
from quantab_platform.server.access import authorize, find_credential, hide_keys
from quantab_platform.server.collector.routes import Collector
from quantab_platform.server.refusals import Limits
from quantab_platform.server.series import Series


@dataclass(frozen=True)
class App:
    """An ASGI app. `refresh` renews what it answers from while the store is down, as any request does.

    `/metrics` shows whatever is in `registry`.
    """

    answer: ASGIApp
    registry: CollectorRegistry
    refresh: Callable[[], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.answer(scope, receive, send)


def create_app(platform: Platform, limits: Limits | None = None, *, country_header: str | None = None) -> App:
    """An app to run, or to mount under any prefix. It needs no lifespan events, and runs no scheduler.

    `country_header` names the header in which a proxy gives the country of browsers' events.
    """
    logging.getLogger("uvicorn.access").addFilter(hide_keys)
    limits = limits or Limits()
    collector, series = Collector(platform.store, limits, country_header), Series(platform.store, limits)

    async def require_read_key(request: Request) -> None:
        headers = dict(request.scope["headers"])
        credential = find_credential(headers, request.scope["query_string"])
        # `/metrics` matters most while the store is down.
        state = await collector.cache.latest(credential.digest) if credential else collector.cache.state
        authorize(state, credential, "read", headers)

    app = FastAPI(openapi_url=None, exception_handlers=failures.HANDLERS)
    app.include_router(_public_routes(collector))
    app.include_router(api.Api(platform, collector.cache, limits).router)
    app.include_router(pages.create_router(platform), dependencies=[Depends(require_read_key)])

    @app.get("/metrics", dependencies=[Depends(require_read_key)])
    async def metrics() -> Response:
        experiments = collector.cache.state.experiments.values()
        content = generate_latest(collector.registry) + await series.text(experiments)
        return Response(content, media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs")
    async def docs(request: Request) -> HTMLResponse:
        quantab = None
        # Its commands name the store only to a reader who has signed in.
        with suppress(QuantabError):
            await require_read_key(request)
            quantab = first_steps.command(platform.store)
        address = str(request.url.replace(query="")).removesuffix("/docs")
        page = await run_in_threadpool(openapi.page, address, quantab, limits)
        return HTMLResponse(page, headers={"Cache-Control": "no-store"})

    return App(collector.wrap(app), collector.registry, collector.cache.try_refresh)


def _public_routes(collector: Collector) -> APIRouter:
    router = APIRouter()
    script = files("quantab_platform.server").joinpath("static/quantab.js").read_bytes()

    @router.api_route("/healthz", methods=["GET", "HEAD"])
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @router.api_route("/readyz", methods=["GET", "HEAD"])
    async def readyz() -> dict[str, str]:
        await collector.cache.require_writable()
        await collector.cache.try_refresh()
        return {"status": "ok"}

    @router.get("/quantab.js")
    async def browser_script() -> Response:
        headers = {
            "Cache-Control": "public, max-age=3600",
            "Access-Control-Allow-Origin": "*",
            "Cross-Origin-Resource-Policy": "cross-origin",
        }
        return Response(script, media_type="text/javascript", headers=headers)

    @router.get("/openapi.json")
    async def specification(request: Request) -> JSONResponse:
        return JSONResponse(
            openapi.specification() | {"servers": [{"url": request.scope.get("root_path") or "/"}]}
        )

    return router
