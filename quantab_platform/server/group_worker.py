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
# About what it takes to answer a caller and read its next request, and the most to wait for all of them.
_RETURN_SECONDS = 0.0002
_LONGEST_GATHERING_SECONDS = 0.005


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
        self._waking: asyncio.AbstractEventLoop | None = None

    async def ask(self, item: Item, seconds: float, size: int = 1) -> Answer:
        """The item's answer, or TimeoutError after `seconds`. Giving up withdraws it if it still waits."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Answer] = loop.create_future()
        self._waiting.append(_Waiter(item, size, future))
        # Woken at once, the thread would take this turn's first request alone, and the rest after it.
        if self._waking is not loop:
            self._waking = loop
            loop.call_soon(self._wake)
        timer = loop.call_later(seconds, _resolve, [(future, TimeoutError())])
        try:
            return await future
        finally:
            timer.cancel()

    def _wake(self) -> None:
        self._waking = None
        with self._arrived:
            # While the store hangs, those who gave up must not pile up.
            while self._waiting and self._waiting[0].future.done():
                self._waiting.popleft()
            if not self._running:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._running = True
            self._arrived.notify()

    def _run(self) -> None:
        while group := self._next_group():
            try:
                answers = self._handle([waiter.item for waiter in group])
            except Exception as error:  # noqa: BLE001 - raised again in each waiting request
                answers = [error] * len(group)
            expected, by_loop = len(self._waiting) + len(group), defaultdict(list)
            for waiter, answer in zip(group, answers, strict=True):
                by_loop[waiter.future.get_loop()].append((waiter.future, answer))
            for loop, results in by_loop.items():
                with suppress(RuntimeError):  # That loop has closed, so nobody is waiting.
                    loop.call_soon_threadsafe(_resolve, results)
            if sum(waiter.size for waiter in group) < self._group_size:
                self._gather(expected, min(len(group) * _RETURN_SECONDS, _LONGEST_GATHERING_SECONDS))

    def _gather(self, expected: int, seconds: float) -> None:
        """Give the callers who were just answered a moment to come back, and share the next group.

        Otherwise they and the others take turns for good, and a group's fixed cost is paid twice as often.
        """
        with self._arrived:
            self._arrived.wait_for(lambda: len(self._waiting) >= expected, seconds)

    def _next_group(self) -> list[_Waiter]:
        group: list[_Waiter] = []
        size = 0
        with self._arrived:
            while not group and self._arrived.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                while self._waiting and size < self._group_size:
                    waiter = self._waiting.popleft()
                    if not waiter.future.done():
                        group.append(waiter)
                        size += waiter.size
            self._running = bool(group)
        return group


def _resolve(results: Sequence[tuple[asyncio.Future[Any], object]]) -> None:
    for future, answer in results:
        if future.done():
            continue
        if isinstance(answer, Exception):
            future.set_exception(answer)
        else:
            future.set_result(answer)
