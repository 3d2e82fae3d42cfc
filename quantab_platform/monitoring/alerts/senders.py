"""Sending a message, as a webhook signed as Standard Webhooks or through Apprise, and the heartbeat."""

import base64
import hmac
import json
import logging
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from quantab_platform.domain.destination import Destination
from quantab_platform.domain.secrets import reveal
from quantab_platform.errors import InputError
from quantab_platform.monitoring.alerts.attempt import DeliveryError, hold_back_logs, is_refusal
from quantab_platform.monitoring.alerts.notifier import notify
from quantab_platform.store.monitor.alerts import Progress
from quantab_platform.version import __version__

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10

_SECRET_PREFIX = "whsec_"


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


def send(destination: Destination, message_id: str, payload: Mapping[str, Any], progress: Progress) -> None:
    """Make one attempt. Whether or not it fails, `progress` gains what later ones need to know."""
    try:
        url = reveal(destination.url, os.environ)
        secret = destination.secret and reveal(destination.secret, os.environ)
    except InputError as error:
        raise DeliveryError(str(error)) from None
    if _is_http(url):
        _post_webhook(url, secret, message_id, payload)
    else:
        notify(url, payload, progress)


def _is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _request(method: str, url: str, body: bytes | None = None, **headers: str) -> None:
    """Make one HTTP request. Only 2xx is a success: no redirect is followed, and no body is read."""
    import requests

    headers = {"user-agent": f"quantab/{__version__}", **headers}
    with hold_back_logs():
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
                status, retry_after = response.status_code, response.headers.get("retry-after", "0")
        except requests.Timeout:
            raise DeliveryError(f"No answer came within {TIMEOUT_SECONDS} seconds.") from None
        except requests.exceptions.SSLError:
            raise DeliveryError("The secure connection failed. Check the receiver's certificate.") from None
        except ValueError:
            # Ahead of OSError, as requests reports a malformed URL with an error that is both.
            raise DeliveryError("The URL is malformed.", refused=True) from None
        except OSError:
            raise DeliveryError("Could not connect.") from None
    if not 200 <= status < 300:
        raise DeliveryError(
            f"The receiver answered with HTTP {status}.",
            refused=is_refusal(status),
            gone=status == HTTPStatus.GONE,
            wait_seconds=_seconds(retry_after),
        )


def _seconds(retry_after: str) -> float:
    """The wait that a Retry-After header asks for, as seconds or as a date. One that is garbled asks none."""
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    try:
        return Retry().parse_retry_after(retry_after)
    except (InvalidHeader, ValueError, OverflowError):
        return 0


def _post_webhook(url: str, secret: str | None, message_id: str, payload: Mapping[str, Any]) -> None:
    body = json.dumps(payload, allow_nan=False).encode()
    # The receiver checks this against its own clock, so a simulated one will not do.
    timestamp = str(int(time.time()))
    headers = {"content-type": "application/json", "webhook-id": message_id, "webhook-timestamp": timestamp}
    if secret:
        signed = f"{message_id}.{timestamp}.".encode() + body
        digests = (hmac.digest(key, signed, "sha256") for key in _signing_keys(secret))
        headers["webhook-signature"] = " ".join(f"v1,{base64.b64encode(each).decode()}" for each in digests)
    _request("POST", url, body, **headers)


def _signing_keys(secret: str) -> list[bytes]:
    """The keys that a receiver may take the secret for. It accepts a message if one signature is right.

    The standard's libraries decode base64 with or without the prefix, and a plain HMAC uses the text itself.
    """
    keys = [] if secret.startswith(_SECRET_PREFIX) else [secret.encode()]
    encoded = secret.removeprefix(_SECRET_PREFIX).strip().rstrip("=")
    with suppress(ValueError):
        keys.append(base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True))
    if not any(keys):
        raise DeliveryError(f"What follows {_SECRET_PREFIX} in the secret must be base64.", refused=True)
    return list(filter(None, keys))
