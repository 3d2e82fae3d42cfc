"""How a worker groups its callers, and lets them give up."""

import asyncio
import threading

import pytest

from quantab_platform.server.group_worker import GroupWorker
from tests.support.waiting import wait_until


def test_callers_of_one_turn_share_groups_of_the_size_allowed(monkeypatch):
    monkeypatch.setattr("quantab_platform.server.group_worker._IDLE_SECONDS", 0)
    worker = GroupWorker("test", lambda group: [group] * len(group), group_size=4)

    async def ask_all():
        return await asyncio.gather(*(worker.ask(number, 60, size=2) for number in range(3)))

    # Each call has a loop of its own, as under a host's test client.
    for _ in range(2):
        assert asyncio.run(ask_all()) == [[0, 1], [0, 1], [2]]
        # A thread that is still awake may take the next turn's first caller alone.
        wait_until(lambda: not worker._running)


def test_an_item_whose_time_ran_out_while_it_waited_is_never_handled():
    handled, released = [], threading.Event()

    def handle(group):
        handled.extend(group)
        released.wait(60)
        return group

    async def ask_behind_a_hung_one():
        worker = GroupWorker("test", handle, group_size=1)
        first = asyncio.create_task(worker.ask("first", 60))
        await asyncio.sleep(0)
        with pytest.raises(TimeoutError):
            await worker.ask("late", 0.01)
        released.set()
        return await first, await worker.ask("last", 60)

    assert asyncio.run(ask_behind_a_hung_one()) == ("first", "last")
    assert handled == ["first", "last"]
