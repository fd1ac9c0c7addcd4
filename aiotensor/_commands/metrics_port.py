"""The HTTP port of `aiotensor serve --metrics`: /metrics and /healthz.

It is needed most when the event loop is flooded or blocked, so it has threads of its own. Anyone
who reaches it may connect, so what they can take up is bounded: in connections, in bytes and in
time. When the connections run out the oldest goes, so silent clients can't keep a probe out.
"""

import io
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Self

from prometheus_client import CollectorRegistry, MetricsHandler

from aiotensor._transport import Address
from aiotensor._transport.sockets import track

_CONNECTIONS = 64
"""At once. Each has a thread, and a few scrapers and probes need far fewer."""
_HEAD = 16 << 10
"""Bytes in a request's line and headers: Node's limit. A scraper sends a few hundred."""
_TIMEOUT = 10.0
"""Seconds for which a client may be silent: Prometheus's default timeout for a scrape."""
_SHORTAGE_PAUSE = 0.1
"""Seconds before accepting again, when the process is out of descriptors or threads."""


class MetricsPort:
    """Listens from its creation until its `with` block ends.

    `problem` says why calls should not be sent here now, or gives None.
    """

    def __init__(
        self, address: Address, registry: CollectorRegistry, problem: Callable[[], str | None]
    ) -> None:
        self.registry, self.problem = registry, problem
        try:
            family, *_, name = socket.getaddrinfo(
                address.host, address.port, type=socket.SOCK_STREAM
            )[0]
            self._sock = track(socket.create_server(name, family=family))
        except OSError as error:
            where = str(address).removeprefix("tcp://")
            reason = (error.strerror or str(error)).partition(" (while")[0]
            raise OSError(f"--metrics can't listen on {where}: {reason}") from error
        self._sock.setblocking(True)
        bound = Address("tcp", host=address.host, port=self._sock.getsockname()[1])
        self.url = str(bound).replace("tcp", "http", 1)
        self._clients: dict[socket.socket, None] = {}
        """Oldest first."""
        self._lock = threading.Lock()
        """Keeps a client's socket from being closed, and its number reused, as it is shut down."""
        self._closed = False
        _start(self._accept_all)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        with self._sock, suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)  # Closing alone would not end an `accept`.

    def _accept_all(self) -> None:
        while not self._closed:
            try:
                self._accept()
            except (OSError, RuntimeError):
                time.sleep(_SHORTAGE_PAUSE)

    def _accept(self) -> None:
        client, source = self._sock.accept()
        with self._lock:
            if len(self._clients) >= _CONNECTIONS:
                del self._clients[oldest := next(iter(self._clients))]
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            self._clients[track(client)] = None
        _start(self._answer, client, source)

    def _answer(self, client: socket.socket, source: Any) -> None:
        try:
            with suppress(OSError):
                _Request(client, source, self)  # type: ignore[arg-type]
        finally:
            with self._lock, client:
                self._clients.pop(client, None)


def _start(fn: Callable[..., None], *args: object) -> None:
    threading.Thread(target=fn, args=args, name="aiotensor-metrics", daemon=True).start()


class _Request(MetricsHandler):
    """Making one reads a request, and answers it."""

    server: MetricsPort  # type: ignore[assignment]
    timeout = _TIMEOUT
    wbufsize = -1  # One write for a short answer: each takes the GIL back from a busy loop.

    def handle(self) -> None:
        head = b""
        with self.rfile:
            while not head.endswith((b"\n\r\n", b"\n\n")):
                if not (line := self.rfile.readline(_HEAD - len(head))):
                    return
                head += line
        self.rfile = io.BytesIO(head)
        self.handle_one_request()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics" and self.command == "GET":
            self.registry = self.server.registry
            super().do_GET()
        elif path == "/metrics":
            self._say(HTTPStatus.OK, "")
        elif path != "/healthz":
            self._say(HTTPStatus.NOT_FOUND, "there is /metrics, and /healthz")
        elif problem := self.server.problem():
            self._say(HTTPStatus.SERVICE_UNAVAILABLE, problem)
        else:
            self._say(HTTPStatus.OK, "ok")

    do_HEAD = do_GET

    def _say(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(f"{text}\n".encode())

    def version_string(self) -> str:
        return "aiotensor"
