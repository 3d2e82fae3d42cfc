"""One HTTP exchange with the collector."""

import http.client
import json
from typing import Any
from urllib.parse import urlsplit

from quantab_platform.errors import InputError, QuantabError
from quantab_platform.version import __version__

# Longer than the collector waits for its database, so that its own answer arrives first.
_TIMEOUT_SECONDS = 15.0
_LONGEST_RETRY_AFTER_SECONDS = 60


class TransportError(QuantabError):
    """A failed exchange. `final` says that sending the same again cannot help."""

    def __init__(self, message: str, *, final: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.final = final
        self.retry_after = retry_after


class Transport:
    """The way to one collector. It follows no redirect, which would hand the key to another host."""

    def __init__(self, url: str, key: str) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError(
                "The collector's URL must look like http://127.0.0.1:8000 or https://host/prefix."
            )
        key = key.strip() if isinstance(key, str) else ""
        if not (key and key.isascii() and key.isprintable()):
            raise InputError("The client needs a write key. Make one with: quantab key create NAME")
        secure = parts.scheme == "https"
        self._connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        self._prefix = parts.path.rstrip("/")
        self._headers = {
            "Authorization": f"Bearer {key}",
            "Content-Type": "application/json",
            "User-Agent": f"quantab-python/{__version__}",
        }

    def exchange(self, path: str, body: bytes | None = None) -> dict[str, Any]:
        """POST the body, or GET without one, and return the JSON object that comes back."""
        try:
            response, content = self._request(path, body)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise TransportError(f"the collector cannot be reached ({error})") from error
        try:
            answer = json.loads(content)
        except ValueError:
            answer = None
        if response.status == 200 and isinstance(answer, dict):
            return answer
        detail = answer.get("message", response.reason) if isinstance(answer, dict) else response.reason
        wait = response.getheader("Retry-After", "")
        raise TransportError(
            f"the collector answered {response.status} ({detail})",
            final=response.status < 500 and response.status not in (408, 429),
            retry_after=min(int(wait), _LONGEST_RETRY_AFTER_SECONDS) if wait.isdecimal() else 0,
        )

    def _request(self, path: str, body: bytes | None) -> tuple[http.client.HTTPResponse, bytes]:
        connection = self._connect(self._host, self._port, timeout=_TIMEOUT_SECONDS)
        try:
            connection.request("GET" if body is None else "POST", self._prefix + path, body, self._headers)
            response = connection.getresponse()
            return response, response.read()
        finally:
            connection.close()
