"""What a failed request is answered with: JSON for a program, and for a browser a page with a way on."""

import logging
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException

from quantab_platform.errors import ConflictError, NotFoundError, QuantabError, StoreError
from quantab_platform.server.pages import page_headers
from quantab_platform.server.refusals import RefusedError, unavailable

logger = logging.getLogger(__name__)

_HOW_TO_SIGN_IN = (
    "When the browser asks, give any name, and a read key as the password.",
    "Whoever runs this server can make you one with `quantab key create NAME --scope read`, given the "
    "server's --db or QUANTAB_DATABASE_URL. A write key only sends events, and opens no page.",
)


async def _explain(request: Request, error: Exception) -> Response:
    refusal = _refusal(error)
    # Some HTTP libraries accept HTML by default, so the API never gives it.
    if "text/html" not in request.headers.get("accept", "") or _own_path(request).startswith("/v1/"):
        return JSONResponse(refusal.to_dict(), refusal.status, refusal.headers)
    from quantab_platform.reporting.html import site

    page = site.error_page(*_words(request, refusal))
    return HTMLResponse(page, refusal.status, page_headers(site.POLICY) | refusal.headers)


# After answering any other exception, Starlette raises it again for the server to log.
HANDLERS: dict[Any, Any] = dict.fromkeys((QuantabError, HTTPException, Exception), _explain)


def _refusal(error: Exception) -> RefusedError:
    if isinstance(error, RefusedError):
        return error
    if isinstance(error, StoreError):
        logger.error("%s", error)
        return unavailable()
    if isinstance(error, NotFoundError):
        return RefusedError(404, "not-found", str(error))
    if isinstance(error, ConflictError):
        return RefusedError(409, "conflict", str(error))
    if isinstance(error, QuantabError):
        return RefusedError(400, "invalid-request", str(error))
    if isinstance(error, HTTPException):
        code = HTTPStatus(error.status_code).phrase.lower().replace(" ", "-")
        message = "Nothing at this address takes that request. Check it against the API reference."
        return RefusedError(error.status_code, code, message, error.headers)
    # Its own text may quote a password or a user's data.
    message = "This is a bug in quantab. The server's log has the details: please report them."
    return RefusedError(500, "internal-error", message)


def _own_path(request: Request) -> str:
    """The path below any mount, still escaped, since a key's own slash is no step in it."""
    path: str = (request.scope.get("raw_path") or request.url.path.encode()).decode("latin-1")
    return path.removeprefix(request.scope.get("root_path", ""))


def _words(request: Request, refusal: RefusedError) -> tuple[str, tuple[str, ...], list[tuple[str, str]]]:
    """A page's title, paragraphs and links. The links are relative, so they hold under any prefix."""
    path = _own_path(request)
    root, here = "../" * (path.count("/") - 1) or "./", f"./{path.rpartition('/')[2]}"
    # A key in the address would outrank the password, and be refused again.
    query = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "key"])
    again, home = f"{here}?{query}" if query else here, ("All experiments", root)
    if refusal.status in (401, 403):
        was_offered = "authorization" in request.headers or "key" in request.query_params
        title = "That key does not open this page" if was_offered else "Sign in"
        return title, _HOW_TO_SIGN_IN, [("Sign in", again), ("API reference", f"{root}docs")]
    said = (str(refusal),)
    if refusal.status >= 500:
        return "This page cannot be shown just now", said, [("Try again", again), home]
    if refusal.status == 400:
        return (
            "That address cannot be read",
            said,
            [("Open it without options", here), home] if query else [home],
        )
    return "There is no such page", said, [home, ("API reference", f"{root}docs")]
