"""A URL that is fetched while the monitor works, so that someone else can notice when it stops."""

import logging
import os

from quantab_platform.domain.secrets import reveal
from quantab_platform.errors import InputError
from quantab_platform.monitoring.alerts import senders

log = logging.getLogger(__name__)


class Heartbeat:
    def __init__(self, url: str | None) -> None:
        self._url = reveal(url or os.environ.get("QUANTAB_HEARTBEAT_URL", ""), os.environ)
        if self._url and not senders.is_http(self._url):
            raise InputError("The heartbeat URL must start with http:// or https://.")

    def send(self) -> None:
        try:
            if self._url:
                senders.request("GET", self._url)
        except senders.DeliveryError as error:
            log.warning("Could not send the heartbeat. %s", error)
