"""A real HTTP server on loopback that records what it is sent, and can be down, slow or broken."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    status: int

    @property
    def json(self):
        return json.loads(self.body)


class Receiver:
    """Holds its port from the start, but refuses connections until `start`."""

    def __init__(self):
        self.requests = []
        self.status = 200
        self.headers = {"location": "/elsewhere"}
        # Gives the status and body for a request's path and body.
        self.answer = lambda _path, _body: (self.status, b"")
        self.answering = threading.Event()
        self.answering.set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler(self), bind_and_activate=False)
        self._server.server_bind()
        self._started = False
        self.address = f"127.0.0.1:{self._server.server_address[1]}"
        self.url = f"http://{self.address}"

    def start(self):
        self._server.server_activate()
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self._started = True
        return self

    def close(self):
        self.answering.set()
        if self._started:
            self._server.shutdown()
        self._server.server_close()

    def accepted(self, path=None):
        return [each for each in self.requests if each.status == 200 and path in (None, each.path)]


def _handler(receiver):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            status, content = receiver.answer(self.path, body)
            receiver.requests.append(Request(self.command, self.path, headers, body, status))
            receiver.answering.wait()
            self.send_response(status)
            for name, value in {**receiver.headers, "content-length": len(content)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    return Handler
