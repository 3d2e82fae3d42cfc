"""A light load generator: connections that each post one event at a time, and retry it until it is stored."""

import asyncio
import itertools
import json
import re
import threading
import time
from collections import Counter
from datetime import UTC, datetime
from urllib.parse import urlsplit

import uvloop

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_RETRY_SECONDS = 0.05


def request(url, key, path, body=None, content_type="application/json"):
    """The bytes of a POST, or of a GET if there is no body."""
    head = (
        f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: {urlsplit(url).netloc}\r\n"
        f"Authorization: Bearer {key}\r\nContent-Type: {content_type}\r\nContent-Length: {len(body or b'')}"
    )
    return b"%b\r\n\r\n%b" % (head.encode(), body or b"")


class Load:
    """Posts from a thread inside a `with` block, up to `events` events. Event n has the value n.

    `acknowledged` maps each number to the seconds from its first attempt to its 200. Leaving the block
    starts no new event, and waits up to `drain_seconds` for those under way. `requests` are sent in
    place of the events, if given.
    """

    def __init__(
        self,
        url,
        key,
        *,
        connections=8,
        events=1_000_000,
        pause=0.0,
        metric="load",
        users=50_000,
        drain_seconds=60,
        requests=(),
    ):
        self._address = urlsplit(url)
        self._url, self._key, self._requests = url, key, requests
        self._connections, self._events, self._pause = connections, len(requests) or events, pause
        self._metric, self._users, self._drain_seconds = json.dumps(metric), users, drain_seconds
        self._timestamp = datetime.now(UTC).isoformat()
        self._numbers = itertools.count()
        self._deadline = None
        self._thread = threading.Thread(target=lambda: uvloop.run(self._run()))
        self.acknowledged = {}
        self.statuses = Counter()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._deadline = time.monotonic() + self._drain_seconds
        self._thread.join()

    def wait(self, seconds):
        """Wait until every event has been acknowledged, and say whether they were."""
        self._thread.join(seconds)
        return len(self.acknowledged) == self._events

    def _request(self, number):
        if self._requests:
            return self._requests[number]
        # Multiplying by a prime scatters the users, as real traffic does. Half the events need no id.
        user = f"user-{number * 7919 % self._users}"
        event_id = f'"event_id":"e{number}",' if number % 2 else ""
        body = (
            f'{{"events":[{{"user_id":"{user}","metric":{self._metric},"value":{number}.0,{event_id}'
            f'"timestamp":"{self._timestamp}","page":"/p{number % 20}","device":"mobile"}}]}}'
        ).encode()
        return request(self._url, self._key, "/v1/events", body)

    async def _run(self):
        tasks = {asyncio.create_task(self._send_events()) for _ in range(self._connections)}
        while tasks and (self._deadline is None or time.monotonic() < self._deadline):
            done, tasks = await asyncio.wait(tasks, timeout=0.1)
            for task in done:
                task.result()

    async def _send_events(self):
        connection = _Connection(self._address)
        try:
            while self._deadline is None and (number := next(self._numbers)) < self._events:
                message, started = self._request(number), time.perf_counter()
                while (status := await connection.exchange(message)) != 200:
                    self.statuses[status] += 1
                    await asyncio.sleep(_RETRY_SECONDS)
                self.statuses[200] += 1
                self.acknowledged[number] = time.perf_counter() - started
                if self._pause:
                    await asyncio.sleep(self._pause)
        finally:
            connection.close()


class _Connection:
    def __init__(self, address):
        self._address = address
        self._reader = self._writer = None

    async def exchange(self, request):
        """The answer's status, or "broken"."""
        try:
            if self._writer is None:
                self._reader, self._writer = await asyncio.open_connection(
                    self._address.hostname, self._address.port
                )
            self._writer.write(request)
            head = await self._reader.readuntil(b"\r\n\r\n")
            await self._reader.readexactly(int(_LENGTH.search(head)[1]))
            return int(head[9:12])
        # uvloop raises RuntimeError for a write to a connection that the server has closed.
        except (OSError, EOFError, RuntimeError, TypeError):
            self.close()
            return "broken"

    def close(self):
        if self._writer is not None:
            self._writer.close()
        self._writer = None
