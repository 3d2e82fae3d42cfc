"""Running an app under uvicorn, as `quantab serve` does."""

import asyncio
import gc
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from quantab_platform.errors import InputError
from quantab_platform.server.app import App

HEAD_BYTES = 65_536
_BACKLOG = 4_096
# Room for every upload that `Limits` admits, and for idle connections. Many systems start with 1,024.
_OPEN_FILES = 65_536
_REFRESH_SECONDS = 5
_GC_THRESHOLD = 20_000
# Longer than a request waits for the store, and shorter than a service manager waits before it kills.
_SHUTDOWN_SECONDS = 20
# Longer than the 60 seconds for which load balancers keep a connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75


class _JoinedWrites:
    """A transport that sends what one turn of the loop wrote in one piece.

    uvicorn writes an answer's head and body apart, which costs both sides a system call and a packet.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._pending: list[bytes] = []
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._pending:
            self._call_soon(self._flush)
        self._pending.append(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._pending and not self.is_closing():
            self._transport.write(b"".join(self._pending))
        self._pending.clear()


class _Connection(HttpToolsProtocol):
    """uvicorn's HTTP connection, with joined writes and a limit on the head.

    These methods are not uvicorn's public API, so pyproject.toml bounds its version.
    """

    # The bytes of an unfinished URL and headers, which the parser would buffer without end.
    _head_bytes: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _JoinedWrites(transport)))

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            if self._head_bytes > HEAD_BYTES:
                self.send_400_response(f"The URL and headers may take {HEAD_BYTES:,} bytes.")
                return
            self._head_bytes += len(data)
        super().data_received(data)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Port 0 takes any free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise InputError(
            f"Cannot listen on {host} port {port}: {cause}. Try another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_Connection,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def run(app: App, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, finish the requests in flight, and return."""
    _allow_open_files()
    server = create_server(app)
    # Even a server that nobody has asked then has a recent config, should the store go down.
    server.config.callback_notify, server.config.timeout_notify = app.refresh, _REFRESH_SECONDS
    if threading.current_thread() is threading.main_thread():
        # uvicorn raises the signal again when it has stopped, which would skip the caller's cleanup.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    # Spares the garbage collector the imported modules, and the objects of requests that are about to end.
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    server.run([listener])


def _allow_open_files() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):  # macOS has a lower limit that it does not report.
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
