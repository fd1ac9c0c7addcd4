"""Non-blocking sockets on any asyncio loop, plain or TLS.

asyncio's transports can't pass descriptors, nor be written to by the heartbeat thread while their
loop is blocked. So a link uses its socket directly. The invariant: no call here blocks, and no
forked child keeps one of these sockets open.
"""

import asyncio
import socket
import ssl
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeAlias, TypeVar

from aiotensor._futures.fork import close_in_children
from aiotensor._transport.handshake import Steps

T = TypeVar("T")
S = TypeVar("S", bound=socket.socket)


def track(sock: S) -> S:
    """Make `sock` non-blocking, and close it in forked children, which would hide our death."""
    sock.setblocking(False)
    close_in_children(sock)
    return sock


async def attempt(sock: socket.socket, step: Callable[[], T], *, writes: bool = False) -> T:
    """Repeat `step` each time the socket is ready, until it no longer would block."""
    loop = asyncio.get_running_loop()
    while True:
        try:
            return step()
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
            write = writes if isinstance(error, BlockingIOError) else _wants_write(error)
        ready = asyncio.Event()
        (loop.add_writer if write else loop.add_reader)(sock.fileno(), ready.set)
        try:
            await ready.wait()
        finally:
            if sock.fileno() >= 0 and not loop.is_closed():
                (loop.remove_writer if write else loop.remove_reader)(sock.fileno())


def _wants_write(error: OSError) -> bool:
    return isinstance(error, ssl.SSLWantWriteError)


async def shake_hands(sock: socket.socket, steps: Steps) -> float:
    """Run one side of the handshake. Reads no byte past its end."""
    step = next(steps)
    buffer = bytearray()
    while True:
        if isinstance(step, bytes):
            buffer += step
            while buffer:
                del buffer[: await attempt(sock, partial(sock.send, buffer), writes=True)]
        else:
            while len(buffer) < step:
                data = await attempt(sock, partial(sock.recv, step - len(buffer)))
                if not data:
                    raise ConnectionResetError("the connection closed during the handshake")
                buffer += data
        try:
            step = steps.send(bytes(buffer))
        except StopIteration as end:
            return float(end.value)
        buffer.clear()


class TlsSocket:
    """A TLS socket that acts as a plain one does, for the calls that a link makes.

    After a short write, the next write must start with the bytes that were left.
    """

    def __init__(self, sock: ssl.SSLSocket) -> None:
        self._sock = sock
        self._lock = threading.Lock()  # OpenSSL can't read and write on two threads at once.
        self.fileno = sock.fileno
        self.close = sock.close
        self.pending = sock.pending

    def shutdown(self, how: int) -> None:
        socket.socket.shutdown(self._sock, how)  # SSLSocket's own would stop decrypting.

    def send(self, data: bytes) -> int:
        return self.sendmsg([data])

    def sendmsg(self, buffers: Iterable[bytes | memoryview]) -> int:
        total = 0
        with self._lock, suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            for buffer in buffers:
                view = memoryview(buffer)
                while view:
                    sent = self._sock.send(view)
                    total += sent
                    view = view[sent:]
        return total

    def recv(self, nbytes: int) -> bytes:
        with self._lock:
            try:
                return self._sock.recv(nbytes)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                raise BlockingIOError from None

    def recv_into(self, buffer: memoryview) -> int:
        with self._lock:
            try:
                return self._sock.recv_into(buffer)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                raise BlockingIOError from None


Socket: TypeAlias = socket.socket | TlsSocket
