"""Who is asking, and whether their key lets them."""

import base64
import logging
import math
import re
import time
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import parse_qs

from quantab_platform.domain.key import Scope, digest
from quantab_platform.server.refusals import RefusedError
from quantab_platform.server.store_cache import CachedState
from quantab_platform.store.keys import StoredKey

# A key may send this many seconds of its rate at once.
BURST_SECONDS = 10

_ORIGIN = re.compile(rb"[^/]*//[^/?#]*")
_KEY_IN_URL = re.compile(r"([?&]key=|/api/features/)[^&?\s]*")


class Credential(NamedTuple):
    """The digest of the key that a request offered."""

    digest: str
    in_url: bool = False


def find_credential(headers: Mapping[bytes, bytes], query: bytes) -> Credential | None:
    """A Bearer token, `?key=`, or either half of Basic: Segment uses the name, and people the password."""
    scheme, _, token = headers.get(b"authorization", b"").decode("latin-1").strip().partition(" ")
    if scheme.lower() == "bearer":
        return Credential(digest(token.strip()))
    # Ahead of Basic, which a browser may add on its own for the pages or for a proxy.
    if query and (secrets := parse_qs(query.decode("latin-1")).get("key")):
        return Credential(digest(secrets[0]), in_url=True)
    if scheme.lower() != "basic":
        return None
    try:
        name, _, password = base64.b64decode(token).decode().partition(":")
    except ValueError:
        return None
    return Credential(digest(password.strip() or name.strip()))


def authorize(
    state: CachedState,
    credential: Credential | None,
    scope: Scope | None,
    headers: Mapping[bytes, bytes],
) -> StoredKey:
    """The key behind a credential, if it has the scope (None for any) and may be used from here."""
    stored = state.keys.get(credential.digest) if credential else None
    if credential is None or stored is None:
        command = "quantab key create NAME" + ("" if scope in (None, "write") else f" --scope {scope}")
        raise _unauthorized(f"The key is missing, unknown or revoked. Make one with `{command}`.", scope)
    key = stored.key
    if credential.in_url and key.scope != "write":
        raise _unauthorized("Only a write key may be in a URL. Send `Authorization: Bearer KEY`.", scope)
    is_basic = headers.get(b"authorization", b"").strip().lower().startswith(b"basic")
    if scope is not None and not key.allows(scope):
        article = "an" if scope == "admin" else "a"
        message = (
            f"This needs {article} {scope} key. Make one with `quantab key create NAME --scope {scope}`."
        )
        # A browser asks for another password only after a 401.
        if scope == "read" and is_basic:
            raise _unauthorized(message, scope)
        raise RefusedError(403, "wrong-scope", message)
    # A browser that has shown the pages would add their password to another site's form.
    if scope == "admin" and is_basic:
        raise _unauthorized("A change needs its key as `Authorization: Bearer KEY`.", scope)
    if key.origins and _origin(headers) not in key.origins:
        message = "This key is tied to other origins. `quantab key list` shows which."
        raise RefusedError(403, "wrong-origin", message)
    return stored


def _unauthorized(message: str, scope: Scope | None) -> RefusedError:
    # Basic makes a browser show its password box, which only the pages should do.
    challenge = 'Basic realm="quantab: enter a read key as the password"' if scope == "read" else "Bearer"
    return RefusedError(401, "unauthorized", message, {"WWW-Authenticate": challenge})


def _origin(headers: Mapping[bytes, bytes]) -> str | None:
    # A GET to the page's own origin has no Origin header.
    match = _ORIGIN.match(headers.get(b"origin") or headers.get(b"referer", b""))
    return match[0].decode("latin-1") if match else None


class Rates:
    """A token bucket for each key. A request may overdraw it, so none is too large ever to pass."""

    def __init__(self) -> None:
        self._full_at: dict[int, float] = {}

    def check(self, stored: StoredKey) -> None:
        wait = self._full_at.get(stored.id, -math.inf) - BURST_SECONDS - time.monotonic()
        if wait > 0:
            message = f"This key may send {stored.key.rate:,} rows a second."
            advice = "Slow down, or use a key with a higher --rate."
            raise RefusedError(
                429, "rate-limited", f"{message} {advice}", {"Retry-After": str(math.ceil(wait))}
            )

    def charge(self, stored: StoredKey, rows: int) -> None:
        start = max(self._full_at.get(stored.id, -math.inf), time.monotonic())
        self._full_at[stored.id] = start + rows / stored.key.rate


def hide_keys(record: logging.LogRecord) -> bool:
    """A filter for an access log, whose arguments include each request's URL."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            _KEY_IN_URL.sub(r"\1hidden", each) if isinstance(each, str) else each for each in record.args
        )
    return True
