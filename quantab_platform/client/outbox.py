"""A bounded queue of rows, and the thread that delivers them."""

import json
import logging
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from quantab_platform.client.transport import Transport, TransportError
from quantab_platform.domain.batch import Kind

logger = logging.getLogger("quantab_platform.client")

# A full batch of the longest rows still fits in the collector's limit on a body.
_BATCH_ROWS = 500
_ROW_CHARACTERS = 8_000
_FIRST_BACKOFF_SECONDS = 0.1
_LONGEST_BACKOFF_SECONDS = 10.0
_WARNING_GAP_SECONDS = 60.0

OnDrop = Callable[[str, int], object]


@dataclass(frozen=True, kw_only=True)
class OutboxState:
    """Where the rows given to a client are now. `dropped` counts by reason."""

    queued: int
    delivered: int
    dropped: Mapping[str, int]


class Outbox:
    """The queue, where rows stay as the very same text until the collector has answered for them."""

    def __init__(self, transport: Transport, capacity: int, interval: float, on_drop: OnDrop | None) -> None:
        self._transport = transport
        self._capacity = capacity
        self._interval = interval
        self._on_drop = on_drop
        self._rows: deque[tuple[Kind, str]] = deque()
        self._changed = threading.Condition()
        self._added = self._settled = self._delivered = self._flushing = 0
        self._dropped: Counter[str] = Counter()
        self._warned_at: dict[str, float] = {}
        self._closed = False
        threading.Thread(target=self._run, name="quantab-sender", daemon=True).start()

    def put(self, kind: Kind, row: Mapping[str, object]) -> bool:
        """Queue a row, or report it as dropped."""
        text = json.dumps(row, separators=(",", ":"), allow_nan=False)
        if len(text) > _ROW_CHARACTERS:
            raise ValueError(f"a row may take {_ROW_CHARACTERS} characters as JSON")
        with self._changed:
            if not self._closed and len(self._rows) < self._capacity:
                self._rows.append((kind, text))
                self._added += 1
                if self._is_due():
                    self._changed.notify_all()
                return True
        if self._closed:
            self.drop("closed", 1, "the client is closed")
        else:
            self.drop("queue-full", 1, f"{self._capacity} rows are waiting; raise max_queue to hold more")
        return False

    def drop(self, reason: str, count: int, detail: str) -> None:
        with self._changed:
            self._dropped[reason] += count
        self.warn(reason, f"Dropped {count} row(s): {detail}. Client.delivery has the totals.")
        if self._on_drop is not None:
            try:
                self._on_drop(reason, count)
            except Exception:  # noqa: BLE001 - the host's callback must not stop delivery
                self.warn("on_drop", "The on_drop callback raised an exception.")

    def warn(self, topic: str, message: str) -> None:
        """Log once a minute for each topic, so that an outage does not flood the host's log."""
        now = time.monotonic()
        if topic not in self._warned_at or now - self._warned_at[topic] >= _WARNING_GAP_SECONDS:
            self._warned_at[topic] = now
            logger.warning("%s", message)

    @property
    def delivery(self) -> OutboxState:
        with self._changed:
            return OutboxState(queued=len(self._rows), delivered=self._delivered, dropped=dict(self._dropped))

    def flush(self, timeout: float) -> bool:
        with self._changed:
            target = self._added
            self._flushing += 1
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self._settled >= target or self._closed, timeout)
            finally:
                self._flushing -= 1
            return self._settled >= target

    def close(self, timeout: float) -> None:
        self.flush(timeout)
        with self._changed:
            self._closed = True
            left = len(self._rows)
            self._rows.clear()
            self._changed.notify_all()
        if left:
            self.drop("undelivered", left, "the collector had not confirmed them when the client closed")

    def _is_due(self) -> bool:
        enough = len(self._rows) >= min(_BATCH_ROWS, (self._capacity + 1) // 2)
        return enough or bool(self._flushing and self._rows) or self._closed

    def _run(self) -> None:
        backoff = _FIRST_BACKOFF_SECONDS
        # A generator of its own leaves the host's seeded sequence alone.
        jitter = random.Random()
        while not self._closed:
            with self._changed:
                self._changed.wait_for(self._is_due, self._interval)
                batch = list(islice(self._rows, _BATCH_ROWS))
            try:
                if batch:
                    self._deliver(batch)
                backoff = _FIRST_BACKOFF_SECONDS
            except TransportError as error:
                self.warn("retry", f"Will retry {len(batch)} row(s): {error}.")
                self._pause(max(error.retry_after, _FIRST_BACKOFF_SECONDS), backoff * jitter.random())
                backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)

    def _pause(self, required: float, backoff: float) -> None:
        """Wait before a retry. A flush ends the backoff, which could otherwise outlast the flush at exit."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed, required)
            self._changed.wait_for(lambda: self._closed or self._flushing, backoff)

    def _deliver(self, batch: list[tuple[Kind, str]]) -> None:
        try:
            answer = self._transport.exchange("/v1/events", _encode(batch))
        except TransportError as error:
            if not error.final:
                raise
            lost, reason, detail = len(batch), "refused", str(error)
        else:
            lost, reason = answer.get("rejected", 0), "rejected"
            detail = f"the collector rejected them, and `quantab rejects` lists why: {answer.get('errors')}"
            self._pass_on(answer)
        if lost and not self._closed:
            self.drop(reason, lost, detail)
        with self._changed:
            if self._closed:
                return
            for _ in batch:
                self._rows.popleft()
            self._settled += len(batch)
            self._delivered += len(batch) - lost
            self._changed.notify_all()

    def _pass_on(self, answer: Mapping[str, Any]) -> None:
        """Log what the collector left out of rows that it stored."""
        if ignored := answer.get("ignored_columns"):
            self.warn(
                "ignored",
                f"The collector does not keep these dimensions: {ignored}. "
                "List them under `dimensions` in the [store] table of your config, and run `quantab apply`.",
            )
        if notes := answer.get("notes"):
            self.warn("notes", f"The collector says: {notes}")


def _encode(batch: list[tuple[Kind, str]]) -> bytes:
    events = ",".join(text for kind, text in batch if kind == "events")
    exposures = ",".join(text for kind, text in batch if kind == "exposures")
    sent_at = datetime.now(UTC).isoformat()
    return f'{{"sent_at":"{sent_at}","exposures":[{exposures}],"events":[{events}]}}'.encode()
