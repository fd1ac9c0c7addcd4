"""The control socket between a parent and its worker, for all that is not a call.

It carries the worker's spec and log levels one way, and its log records and troubles the other. It
exists before the connection for calls, and outlasts it. Any thread may send, even while the loop is
held, since that is when a worker has most to say. Messages are pickles, and arrive in order.
"""

import asyncio
import contextvars
import os
import pickle
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiotensor._futures.entry import on_loop

_LENGTH = struct.Struct("<Q")
_AT_A_TIME = 256
"""Reads in one turn of the loop, so that a worker that logs without pause can't hold it."""


class Channel:
    """One end. `received` is called on the loop with each message's items, and `ended` once."""

    def __init__(
        self, sock: socket.socket, received: Callable[..., None], ended: Callable[[], object]
    ) -> None:
        sock.setblocking(False)
        self._sock, self._received, self._ended = sock, received, ended
        self._fd = sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._unsent: deque[memoryview] = deque()
        self.backlog = 0
        """The bytes that the socket has yet to take."""
        self._writing = self._flushing = self._deaf = self._mute = False
        self._expect(_LENGTH.size, is_length=True)
        contextvars.Context().run(self._loop.add_reader, self._fd, self._read)

    def send(self, *message: Any) -> bool:
        """Never waits. Returns False if the other end is gone, or this is a forked child."""
        if self._mute or self._pid != os.getpid():
            return False
        data = pickle.dumps(message, protocol=5)
        length = _LENGTH.pack(len(data))
        pieces = [length + data] if len(data) < select.PIPE_BUF else [length, data]
        with self._lock:
            self._unsent.extend([memoryview(piece) for piece in pieces])
            self.backlog += len(length) + len(data)
            self._flush()
            if self._unsent and not self._writing:
                self._writing = True
                on_loop(self._loop, self._write_when_possible)
        return not self._mute

    def wait_for_room(self, most: int, timeout: float | None = None) -> None:
        """Block until the backlog is at most `most` bytes, or has not moved for `timeout`."""
        while self.backlog > most and not self._mute and self._pid == os.getpid():
            (poll := select.poll()).register(self._fd, select.POLLOUT)
            if self._flushing or not poll.poll(timeout and timeout * 1000):
                return
            self._flush()

    def _flush(self) -> None:
        with self._lock:
            if self._flushing:  # A signal handler or a finalizer logs, in the midst of this.
                return
            self._flushing = True
            try:
                while self._unsent:
                    sent = self._sock.send(self._unsent[0])
                    self.backlog -= sent
                    if rest := self._unsent.popleft()[sent:]:
                        self._unsent.appendleft(rest)
            except BlockingIOError:
                pass
            except OSError:
                self._mute = True
                self._unsent.clear()
            finally:
                self._flushing = False

    def _write_when_possible(self) -> None:
        with self._lock:
            self._flush()
            self._writing = bool(self._unsent)
        if self._writing:
            self._loop.add_writer(self._fd, self._write_when_possible)
        elif self._sock.fileno() >= 0:
            self._loop.remove_writer(self._fd)

    def _expect(self, nbytes: int, is_length: bool) -> None:
        self._buffer, self._filled, self._is_length = bytearray(nbytes), 0, is_length

    def _read(self) -> bool:
        """Returns whether there may be more to read."""
        for _ in range(_AT_A_TIME):
            if self._deaf:
                return False
            try:
                got = self._sock.recv_into(memoryview(self._buffer)[self._filled :])
            except BlockingIOError:
                return False
            except OSError:
                got = 0
            self._filled += got
            if not got:
                self._stop_reading()
            elif self._filled == len(buffer := self._buffer):
                if self._is_length:
                    self._expect(_LENGTH.unpack(buffer)[0], is_length=False)
                else:
                    self._expect(_LENGTH.size, is_length=True)
                    self._received(*pickle.loads(buffer))
        return True

    def _stop_reading(self) -> None:
        if not self._deaf:
            self._deaf = True
            if not self._loop.is_closed():
                self._loop.remove_reader(self._fd)
                self._ended()

    def hang_up(self) -> None:
        """Send no more. The other end's last words still arrive."""
        with self._lock, suppress(OSError):
            self._mute = True
            self._unsent.clear()
            self._sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Once the other process is gone: take what it left, and let go of the loop."""
        self.hang_up()
        try:
            while not self._loop.is_closed() and self._read():
                pass
        finally:
            self._stop_reading()
            if not self._loop.is_closed():
                self._loop.remove_writer(self._fd)
