"""Background threads, in separate lanes so that one kind of work cannot hold up another."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any


class Lane:
    """Runs up to `width` tasks at once, in order of arrival, and each key once at a time.

    A task that outlasts `patience` seconds stops counting against the width, so a hung one blocks nothing.
    The threads are daemons, unlike those of a ThreadPoolExecutor: a long analysis must not delay an exit.
    """

    def __init__(self, name: str, width: int, patience: float) -> None:
        self._name = name
        self._width = width
        self._patience = patience
        self._changed = threading.Condition()
        self._waiting: dict[Hashable, Callable[[], object]] = {}
        self._started: dict[Hashable, float] = {}

    def offer(self, tasks: Mapping[Any, Callable[[], object]]) -> None:
        """Add tasks, which must not raise. One that is waiting already keeps its place."""
        with self._changed:
            self._waiting |= {key: task for key, task in tasks.items() if key not in self._started}
            self._fill()

    def close(self) -> None:
        """Start nothing more."""
        with self._changed:
            self._width = 0

    def join(self, deadline: float) -> None:
        """Wait for the tasks that run, until `deadline` on the monotonic clock."""
        with self._changed:
            self._changed.wait_for(lambda: not self._started, max(0.0, deadline - time.monotonic()))

    def _fill(self) -> None:
        now = time.monotonic()
        busy = sum(now - started < self._patience for started in self._started.values())
        for key in list(self._waiting)[: max(0, self._width - busy)]:
            self._started[key] = now
            arguments = (key, self._waiting.pop(key))
            threading.Thread(
                target=self._run, args=arguments, name=f"quantab-{self._name}", daemon=True
            ).start()

    def _run(self, key: Hashable, task: Callable[[], object]) -> None:
        try:
            task()
        finally:
            with self._changed:
                del self._started[key]
                self._fill()
                self._changed.notify_all()
