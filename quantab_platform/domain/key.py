"""A key to the collector, as it is known once its secret has been handed over."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, get_args
from urllib.parse import urlsplit

from quantab_platform.domain.codec import Document
from quantab_platform.domain.text import check_choice, check_name, check_text
from quantab_platform.errors import InputError

Scope = Literal["write", "read", "admin"]

# Rows a second. One collector process stores fewer, so by default only real overload is refused.
DEFAULT_RATE = 100_000
MAX_RATE = 10**9

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, kw_only=True)
class Key(Document):
    """A key and its limits. Empty `origins` or `metrics` allow any, and `rate` is in rows a second."""

    name: str
    scope: Scope
    prefix: str
    origins: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    rate: int = DEFAULT_RATE
    created_at: datetime
    revoked_at: datetime | None = None

    def __post_init__(self) -> None:
        check_name("key name", self.name)
        check_choice("scope", self.scope, get_args(Scope))
        for metric in self.metrics:
            check_name("metric name", metric)
        if not 1 <= self.rate <= MAX_RATE:
            raise InputError(f"The rate must be from 1 to {MAX_RATE:,} rows a second, not {self.rate}.")
        if self.scope != "write" and (self.origins or self.metrics or self.rate != DEFAULT_RATE):
            raise InputError("Origins, metrics and a rate limit only write keys. Leave them out.")

    def allows(self, scope: Scope) -> bool:
        return self.scope == scope or (self.scope, scope) == ("admin", "read")


def digest(secret: str) -> str:
    """The hash that is stored for a secret. Secrets are long and random, so it need not be slow."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def parse_origin(text: str) -> str:
    """Spell a site's address as browsers do in their Origin header."""
    check_text("origin", text)
    advice = InputError(
        f"Cannot read the origin {text!r}. Write it like https://shop.example.com, with no path or wildcard."
    )
    try:
        parts = urlsplit(text.strip())
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise advice from None
    if not parts.scheme or not host or "*" in host or parts.path not in ("", "/"):
        raise advice
    origin = f"{parts.scheme}://[{host}]" if ":" in host else f"{parts.scheme}://{host}"
    return origin if port in (None, _DEFAULT_PORTS.get(parts.scheme)) else f"{origin}:{port}"
