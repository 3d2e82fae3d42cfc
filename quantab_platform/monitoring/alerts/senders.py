"""The ways to send a message: a webhook signed as Standard Webhooks, Apprise, and the heartbeat.

A destination's URL is itself a secret, and the libraries repeat it in their logs and exceptions. So their
logs are held back during a send, and a failure is described in our own words.
"""

import base64
import hmac
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from quantab_platform.domain.destination import Destination
from quantab_platform.domain.secrets import reveal
from quantab_platform.errors import InputError, QuantabError
from quantab_platform.version import __version__

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10

_SECRET_PREFIX = "whsec_"
_TALKATIVE = ("apprise", "urllib3", "requests", "oauthlib")
_held_back: ContextVar[list[str] | None] = ContextVar("quantab_held_back_logs", default=None)


class DeliveryError(QuantabError):
    """A message that did not arrive. The text holds no part of the URL."""


class Heartbeat:
    """A URL that is fetched while the monitor works, so that someone else can notice when it stops."""

    def __init__(self, url: str | None) -> None:
        self._url = reveal(url or os.environ.get("QUANTAB_HEARTBEAT_URL", ""), os.environ)
        if self._url and not _is_http(self._url):
            raise InputError("The heartbeat URL must start with http:// or https://.")

    def send(self) -> None:
        try:
            if self._url:
                _request("GET", self._url)
        except DeliveryError as error:
            log.warning("Could not send the heartbeat. %s", error)


def send(destination: Destination, message_id: str, payload: Mapping[str, Any]) -> None:
    try:
        url = reveal(destination.url, os.environ)
        secret = destination.secret and reveal(destination.secret, os.environ)
    except InputError as error:
        raise DeliveryError(str(error)) from None
    if _is_http(url):
        _post_webhook(url, secret, message_id, payload)
    else:
        _notify(url, payload)


def _is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _request(method: str, url: str, body: bytes | None = None, **headers: str) -> None:
    """Make one HTTP request. Only 2xx is a success: no redirect is followed, and no body is read."""
    import requests

    headers = {"user-agent": f"quantab/{__version__}", **headers}
    with _hold_back_logs():
        try:
            with requests.request(
                method,
                url,
                data=body,
                headers=headers,
                timeout=TIMEOUT_SECONDS,
                allow_redirects=False,
                stream=True,
            ) as response:
                status = response.status_code
        except requests.Timeout:
            raise DeliveryError(f"No answer came within {TIMEOUT_SECONDS} seconds.") from None
        except requests.exceptions.SSLError:
            raise DeliveryError("The secure connection failed. Check the receiver's certificate.") from None
        except ValueError:
            # Ahead of OSError, as requests reports a malformed URL with an error that is both.
            raise DeliveryError("The URL is malformed.") from None
        except OSError:
            raise DeliveryError("Could not connect.") from None
    if not 200 <= status < 300:
        raise DeliveryError(f"The receiver answered with HTTP {status}.")


def _post_webhook(url: str, secret: str | None, message_id: str, payload: Mapping[str, Any]) -> None:
    body = json.dumps(payload, allow_nan=False).encode()
    # The receiver checks this against its own clock, so a simulated one will not do.
    timestamp = str(int(time.time()))
    headers = {"content-type": "application/json", "webhook-id": message_id, "webhook-timestamp": timestamp}
    if secret:
        digest = hmac.digest(_signing_key(secret), f"{message_id}.{timestamp}.".encode() + body, "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
    _request("POST", url, body, **headers)


def _signing_key(secret: str) -> bytes:
    if not secret.startswith(_SECRET_PREFIX):
        return secret.encode()
    encoded = secret.removeprefix(_SECRET_PREFIX).strip().rstrip("=")
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise DeliveryError(f"What follows {_SECRET_PREFIX} in the secret must be base64.") from None


def _notify(url: str, payload: Mapping[str, Any]) -> None:
    import apprise

    alert = payload["data"]
    kind = {"alert.opened": apprise.NotifyType.FAILURE, "alert.resolved": apprise.NotifyType.SUCCESS}.get(
        payload["type"], apprise.NotifyType.INFO
    )
    with _hold_back_logs() as logs:
        # Without async_mode, Apprise sends in this thread, where its logs are held back.
        notifier = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False, app_id="quantab"))
        try:
            added = notifier.add(url)
            sent = added and notifier.notify(
                title=alert["title"],
                body=alert["message"],
                notify_type=kind,
                body_format=apprise.NotifyFormat.TEXT,
            )
        except Exception as error:  # noqa: BLE001 - a plugin may raise anything, with the URL in its text
            raise DeliveryError(f"Apprise failed with {type(error).__name__}.") from None
    if not added:
        raise DeliveryError("Apprise cannot use the URL. Check its scheme and tokens.")
    if not sent:
        status = re.search(r"error=(\d{3})\b", " ".join(logs))
        raise DeliveryError(
            f"The service answered with HTTP {status[1]}."
            if status
            else "Apprise could not reach the service."
        )


@contextmanager
def _hold_back_logs() -> Iterator[list[str]]:
    """Collect what the libraries log in this thread. The host's own use of them is logged as before."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.startswith(_TALKATIVE) and isinstance(logger, logging.Logger):
            logger.addFilter(_unless_sending)
    logs: list[str] = []
    token = _held_back.set(logs)
    try:
        yield logs
    finally:
        _held_back.reset(token)


def _unless_sending(record: logging.LogRecord) -> bool:
    logs = _held_back.get()
    if logs is not None and record.levelno >= logging.WARNING:
        logs.append(record.getMessage())
    return logs is None
