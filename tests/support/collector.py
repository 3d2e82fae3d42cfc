"""A collector on loopback, in a thread or as `quantab serve`, and plain HTTP calls to it."""

import asyncio
import fcntl
import http.client
import json
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from urllib.parse import urlsplit

import sqlalchemy as sa

from quantab_platform import Client, Platform
from quantab_platform.server import Limits, create_app, serve
from tests.support.waiting import wait_until

QUANTAB = str(Path(sys.executable).with_name("quantab"))
# A server that a busy machine holds up would take its store for slow, and answer from an old config.
PATIENT = Limits(store_seconds=60, stale_seconds=60, status_seconds=60)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    def json(self):
        return json.loads(self.content)


def connect(url):
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)


def call(url, path, body=None, *, key=None, headers=None, method=None):
    """POST a body, which goes as JSON unless it is bytes or an iterator of them; GET without one."""
    if isinstance(body, dict | list):
        body = json.dumps(body).encode()
    headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
    connection = connect(url)
    try:
        # A refusal can come before the request has been sent whole.
        with suppress(BrokenPipeError, ConnectionResetError):
            connection.request(
                method or ("GET" if body is None else "POST"), urlsplit(url).path + path, body, headers
            )
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())
    finally:
        connection.close()


@contextmanager
def running(app, port=0):
    """Serve an ASGI app from a thread, and yield its URL.

    uvicorn looks for a stop every 100 ms and then sleeps as long again, which hundreds of tests would pay.
    """
    started, stopping, sleep = threading.Event(), threading.Event(), asyncio.sleep

    async def until_stopped():
        started.set()
        await asyncio.to_thread(stopping.wait)

    with serve.listen("127.0.0.1", port) as listener:
        server = serve.create_server(app)
        server.main_loop = until_stopped
        thread = threading.Thread(target=server.run, args=([listener],))
        url = serve.address(listener)
        thread.start()
        try:
            assert started.wait(60)
            yield url
        finally:
            with mock.patch("asyncio.sleep", lambda seconds: sleep(seconds / 50)):
                stopping.set()
                thread.join()


class Serve:
    """`quantab serve` as a process. Starting it again takes the same port."""

    def __init__(self, database_url, *options):
        self._command = [QUANTAB, "--db", database_url, "serve", *options]
        self.port = 0

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        wait_until(self.is_gone)
        self._folder.cleanup()

    @property
    def log(self):
        """What the latest process has written, to either stream."""
        return self._log.read_text()

    @property
    def monitors(self):
        """The process id of each monitor that the latest process has started."""
        return list(map(int, re.findall(r"The monitor runs as process (\d+)", self.log)))

    def is_gone(self):
        """Whether both the server and its monitor have ended. They share the lock on the log."""
        with self._log.open() as log, suppress(BlockingIOError):
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def start(self):
        # An earlier monitor may still be writing to the old one.
        self._log.unlink(missing_ok=True)
        with self._log.open("w") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            self.process = subprocess.Popen(
                [*self._command, "--port", str(self.port)], stdout=log, stderr=log
            )
        wait_until(lambda: "Listening" in self.log or self.process.poll() is not None)
        found = re.search(r"Listening on (http://127\.0\.0\.1:(\d+)) ", self.log)
        assert found, self.log
        self.url, self.port = found[1], int(found[2])
        assert call(self.url, "/healthz").status == 200

    def kill(self):
        self.process.kill()
        self.process.wait()


def stored(platform, kind="events"):
    """Every standing row as a dict, read by plain SQL, in order of arrival."""
    columns = "r.value, r.dimensions" if kind == "events" else "r.variant"
    query = sa.text(
        f"SELECT s.name, u.external_id AS user_id, a.external_id AS anonymous_id, r.time_us, {columns} "
        f"FROM quantab_{kind} r JOIN quantab_streams s ON s.id = r.stream_id "
        "LEFT JOIN quantab_users u ON u.user_key = r.user_key "
        "LEFT JOIN quantab_users a ON a.user_key = r.anonymous_key ORDER BY r.serial"
    )
    with platform.store.read() as connection:
        rows = [dict(row) for row in connection.execute(query).mappings()]
    return [{**json.loads(row.pop("dimensions", None) or "{}"), **row} for row in rows]


def event(value=1.0, **fields):
    return {"user_id": "ann", "metric": "page_load", "value": value, **fields}


class Site(NamedTuple):
    """A running collector with a write key."""

    platform: Platform
    url: str
    key: str

    def post(self, body, path="/v1/events", **options):
        return call(self.url, path, body, **{"key": self.key, **options})

    def send(self, *events, **options):
        """Post events that must be answered with 200, and return the receipt."""
        reply = self.post({"events": events}, **options)
        assert reply.status == 200, reply.content
        return reply.json()

    def client(self, **options):
        """Our Python client, with ample time to read its config and to deliver its last rows."""
        client = Client(self.url, self.key, startup_timeout=60, **options)
        client.close = partial(client.close, 60)
        return client

    def values(self):
        return [row["value"] for row in stored(self.platform)]


@contextmanager
def open_site(database_url, limits=PATIENT, **options):
    with Platform(database_url, **options) as platform:
        key = platform.keys.create("site").secret
        with running(create_app(platform, limits)) as url:
            yield Site(platform, url, key)
