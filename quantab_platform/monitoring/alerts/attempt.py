"""What every way of sending shares: the failure of an attempt, and keeping its URL out of the logs.

A destination's URL is itself a secret, and the libraries repeat it in their logs and exceptions. So their
logs are held back during a send, and a failure is described in our own words.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPStatus

from quantab_platform.errors import QuantabError

_TALKATIVE = ("apprise", "urllib3", "requests", "oauthlib")
_held_back: ContextVar[list[str] | None] = ContextVar("quantab_held_back_logs", default=None)


class DeliveryError(QuantabError):
    """A message that did not arrive. The text holds no part of the URL.

    It was `refused` if waiting alone will not help, and the receiver is `gone` if it said that nothing will.
    """

    def __init__(
        self, message: str, *, refused: bool = False, gone: bool = False, wait_seconds: float = 0
    ) -> None:
        super().__init__(message)
        self.refused = refused or gone
        self.gone = gone
        self.wait_seconds = wait_seconds


def is_refusal(status: int) -> bool:
    """Whether a failure with this HTTP status is about the request, and not about the moment."""
    busy = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)
    return status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in busy


@contextmanager
def hold_back_logs() -> Iterator[list[str]]:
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
