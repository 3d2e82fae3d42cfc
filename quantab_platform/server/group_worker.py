"""One worker thread that serves all the requests which gathered while it was busy."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

# The thread starts on demand and ends when idle, because a mounted app hears of neither start nor shutdown.
_IDLE_SECONDS = 2.0


class _Waiter(NamedTuple):
    item: Any
    size: int
    future: asyncio.Future[Any]


class GroupWorker(Generic[Item, Answer]):
    """A queue whose items are handled in groups, by a thread that async callers wait for.

    `handle` gives an answer or an exception for each item. What it raises goes to the whole group.
    """

    def __init__(
        self, name: str, handle: Callable[[list[Item]], Sequence[Answer | Exception]], group_size: int
    ) -> None:
        self._name = name
        self._handle = handle
        self._group_size = group_size
        self._waiting: deque[_Waiter] = deque()
        self._arrived = threading.Condition()
        self._running = False

    def submit(self, item: Item, size: int = 1) -> asyncio.Future[Answer]:
        """Queue an item, to be handled after this call. Cancelling withdraws it if it still waits."""
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        with self._arrived:
            # While the store hangs, those who gave up must not pile up.
            while self._waiting and self._waiting[0].future.cancelled():
                self._waiting.popleft()
            self._waiting.append(_Waiter(item, size, future))
            if not self._running:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._running = True
            self._arrived.notify()
        return future

    def _run(self) -> None:
        while group := self._next_group():
            try:
                answers = self._handle([waiter.item for waiter in group])
            except Exception as error:  # noqa: BLE001 - raised again in each waiting request
                answers = [error] * len(group)
            by_loop = defaultdict(list)
            for waiter, answer in zip(group, answers, strict=True):
                by_loop[waiter.future.get_loop()].append((waiter.future, answer))
            for loop, results in by_loop.items():
                with suppress(RuntimeError):  # That loop has closed, so nobody is waiting.
                    loop.call_soon_threadsafe(_resolve, results)

    def _next_group(self) -> list[_Waiter]:
        group: list[_Waiter] = []
        size = 0
        with self._arrived:
            while not group and self._arrived.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                while self._waiting and size < self._group_size:
                    waiter = self._waiting.popleft()
                    if not waiter.future.cancelled():
                        group.append(waiter)
                        size += waiter.size
            self._running = bool(group)
        return group


def _resolve(results: Sequence[tuple[asyncio.Future[Any], object]]) -> None:
    for future, answer in results:
        if future.cancelled():
            continue
        if isinstance(answer, Exception):
            future.set_exception(answer)
        else:
            future.set_result(answer)
