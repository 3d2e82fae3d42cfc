"""The client with which a Python service assigns users and sends their events."""

import atexit
import multiprocessing.util
import os
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from types import EllipsisType
from typing import Self, SupportsFloat

from quantab_platform.client.assignment import DEFAULT_CONTROL, Config, Split
from quantab_platform.client.outbox import OnDrop, Outbox, OutboxState
from quantab_platform.client.transport import Transport, TransportError
from quantab_platform.domain.ids import NOBODY, NULL_WORDS, without_float
from quantab_platform.errors import InputError

# An exposure is logged once in this long, so one that was lost or badly dated is soon made good.
_EXPOSURE_MEMORY_SECONDS = 600.0
_EXPOSURE_MEMORY_ROWS = 100_000


class Client:
    """A connection to a collector. Make one for the whole process: it is safe across threads and forks.

    Only the constructor raises, for a malformed argument. It waits up to `startup_timeout` seconds for the
    list of experiments, which is then read again every `refresh_interval` seconds. At most `max_queue`
    rows wait to be sent. `on_drop(reason, count)` hears of every row that will not be stored.
    """

    def __init__(
        self,
        url: str,
        key: str,
        *,
        max_queue: int = 100_000,
        flush_interval: float = 1.0,
        refresh_interval: float = 10.0,
        startup_timeout: float = 2.0,
        on_drop: OnDrop | None = None,
    ) -> None:
        if max_queue < 1 or flush_interval <= 0 or refresh_interval <= 0:
            raise InputError("max_queue, flush_interval and refresh_interval must be above 0.")
        self._transport = Transport(url, key)
        self._outbox_options = (max_queue, flush_interval, on_drop)
        self._refresh_interval = refresh_interval
        # The running experiments and the controls of the others, which are replaced together.
        self._config: tuple[Mapping[str, Split], Mapping[str, str]] = {}, {}
        self._start()
        _open_clients.add(self)
        self._asked.wait(startup_timeout)

    def assign(
        self,
        experiment: str,
        user: object = None,
        *,
        anonymous_id: object = None,
        default: str = DEFAULT_CONTROL,
    ) -> str:
        """Return the user's variant, and log the exposure. Nothing here waits for the network.

        A user outside the coverage, or of an experiment that is not running, gets its control and no
        exposure. An unknown experiment gives `default`.
        """
        (splits, controls), key = self._config, str(experiment)
        split = splits.get(key)
        if split is None:
            return controls.get(key, default)
        unit = self._id(user if split.id == "user_id" else anonymous_id)
        if unit is None:
            self._outbox.warn(key, f"{key} randomizes {split.id}, and assign() got none. It gave control.")
            return split.variants[0]
        variant = split.choose(unit)
        if variant is None:
            return split.variants[0]
        self.expose(key, user, variant, anonymous_id=anonymous_id)
        return variant

    def expose(self, experiment: str, user: object, variant: str, *, anonymous_id: object = None) -> None:
        """Log that a user saw a variant which another system chose."""
        try:
            row = {
                "experiment": experiment,
                "variant": variant,
                "user_id": self._id(user),
                "anonymous_id": self._id(anonymous_id),
            }
            mark = tuple(row.values())
            if mark in self._exposed:
                return
            if len(self._exposed) >= _EXPOSURE_MEMORY_ROWS:
                self._exposed.clear()
            if self._outbox.put("exposures", {**row, "timestamp": datetime.now(UTC).isoformat()}):
                self._exposed.add(mark)
        except Exception as error:  # noqa: BLE001 - measuring must never break the host
            self._outbox.drop("invalid", 1, f"expose() cannot use its arguments ({error})")

    def track(
        self,
        metric: str,
        user: object,
        value: SupportsFloat | EllipsisType = ...,
        *,
        anonymous_id: object = None,
        event_id: object = None,
        timestamp: datetime | None = None,
        **dimensions: object,
    ) -> None:
        """Queue one value of a metric. Pass an earlier call's `event_id` to revise its value.

        Leave the value out of an event that has none, such as a sign-up. None is a lost one, and is dropped.
        """
        try:
            row = {
                **{name: _text(label) for name, label in dimensions.items()},
                "metric": metric,
                "user_id": self._id(user),
                "anonymous_id": self._id(anonymous_id),
                **({} if isinstance(value, EllipsisType) else {"value": _number(value)}),
                "event_id": self._id(event_id, NULL_WORDS) or uuid.uuid4().hex,
                "timestamp": (timestamp or datetime.now(UTC)).isoformat(),
            }
            self._outbox.put("events", row)
        except Exception as error:  # noqa: BLE001 - measuring must never break the host
            self._outbox.drop("invalid", 1, f"track() cannot use its arguments ({error})")

    @property
    def delivery(self) -> OutboxState:
        return self._outbox.delivery

    def flush(self, timeout: float = 10.0) -> bool:
        """Wait until the collector has answered for every row queued so far. False if time ran out."""
        return self._outbox.flush(timeout)

    def close(self, timeout: float = 5.0) -> None:
        """Flush, then stop the background threads. This happens by itself when the process exits."""
        _open_clients.discard(self)
        self._closing.set()
        self._outbox.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _id(self, value: object, blanks: frozenset[str] = NOBODY) -> str | None:
        """An id as the collector will store it, so that the same text is hashed everywhere."""
        text = _text(value)
        if text is None or text in blanks:
            return None
        exact = without_float(text)
        if exact is None:
            self._outbox.warn(
                "rounded", f"The id {text} has lost digits, so it was left out. Pass ids as text."
            )
        return exact

    def _start(self) -> None:
        self._outbox = Outbox(self._transport, *self._outbox_options)
        self._exposed: set[tuple[str | None, ...]] = set()
        self._asked = threading.Event()
        self._closing = threading.Event()
        threading.Thread(target=self._follow_config, name="quantab-config", daemon=True).start()

    def _follow_config(self) -> None:
        forgotten_at = time.monotonic()
        while not self._closing.is_set():
            previous, pause = self._config, self._refresh_interval
            try:
                config = Config.from_dict(self._transport.exchange("/v1/config"))
                self._config = {split.key: split for split in config.experiments}, config.controls
            except (TransportError, AttributeError, TypeError) as error:
                self._outbox.warn("config", f"Cannot read the experiments, so the last list stands: {error}.")
                pause = min(pause, 2.0)
            # A new phase counts only the exposures that are logged in it.
            if self._config != previous or time.monotonic() - forgotten_at > _EXPOSURE_MEMORY_SECONDS:
                self._exposed.clear()
                forgotten_at = time.monotonic()
            self._asked.set()
            self._closing.wait(pause)


def _text(value: object) -> str | None:
    return None if value is None else str(value).strip() or None


def _number(value: SupportsFloat) -> float:
    """Python's and NumPy's booleans stay so, since the collector refuses one as a time."""
    return bool(value) if type(value).__name__ in ("bool", "bool_") else float(value)


_open_clients: set[Client] = set()


@atexit.register
def _close_all() -> None:
    for client in list(_open_clients):
        client.close()


def _close_in_worker(close: Callable[[], None]) -> None:
    """Close as a `multiprocessing` worker ends: it runs no `atexit` and inherits no finalizer."""
    multiprocessing.util.Finalize(None, close, exitpriority=0)


def _restart_all() -> None:
    """Restart in a forked worker, which inherits no threads. What was queued is the parent's to send."""
    for client in _open_clients:
        client._start()


_close_in_worker(_close_all)
multiprocessing.util.register_after_fork(_close_all, _close_in_worker)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
