"""The exposures of users whom the collector itself assigns, logged as a client of ours logs them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from quantab_platform.server.refusals import Limits, RefusedError

# A service may ask on every request. Logging again now and then makes good an exposure that has expired.
_MEMORY_US = 600_000_000
_MEMORY_ROWS = 500_000
_RETRY_SECONDS = 1.0


class Exposure(NamedTuple):
    """The assignment of a user at one moment. A new `phase` counts only the exposures logged in it."""

    experiment: str
    phase: int
    variant: str
    user_id: str | None
    anonymous_id: str | None
    time_us: int

    def row(self) -> dict[str, object]:
        return {
            "experiment": self.experiment,
            "variant": self.variant,
            "user_id": self.user_id,
            "anonymous_id": self.anonymous_id,
            "timestamp": self.time_us,
        }


class ExposureLog:
    """A memory of the exposures that were stored lately, and of those that wait for the store."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # Both are by a hash, so that no id outlives its erasure here.
        self._stored: set[int] = set()
        self._writes: dict[int, asyncio.Task[None]] = {}
        self._since_us = 0
        self._is_stalled = False

    async def log(self, exposure: Exposure, edition: int, store: Callable[[], Awaitable[None]]) -> None:
        """Wait for `store`, unless this is a repeat or the store is stalled: a variant must not flip then.

        A write that is late goes on, and is retried, after this returns.
        """
        if abs(exposure.time_us - self._since_us) > _MEMORY_US or len(self._stored) >= _MEMORY_ROWS:
            self._stored, self._since_us = set(), exposure.time_us
        mark = hash((edition, exposure[:-1]))  # All but its time.
        if mark in self._stored:
            return
        if mark not in self._writes:
            if len(self._writes) >= self._limits.open_requests:
                return  # The user's next evaluation logs it.
            self._writes[mark] = asyncio.create_task(self._write(mark, store))
        write = self._writes[mark]
        if not self._is_stalled:
            await asyncio.wait([write], timeout=self._limits.stale_seconds)
            self._is_stalled = not write.done()
        if write.done():
            write.result()

    async def _write(self, mark: int, store: Callable[[], Awaitable[None]]) -> None:
        try:
            while mark not in self._stored:
                try:
                    await store()
                    self._stored.add(mark)
                except RefusedError as refusal:
                    if refusal.status != 503:
                        return  # The key has been revoked since.
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._writes[mark]
            self._is_stalled = False
