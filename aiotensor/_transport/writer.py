"""The writing half of a socket: whole frames, in order, in few system calls.

A lone message should leave at once, but a system call for each of many small messages would cost
more than the messages. So the first is written immediately, and those that follow it closely are
*gathered* into one write by the loop's next turn. What the socket doesn't take waits in the
*backlog*.

The invariant: frames never interleave, although the heartbeat thread writes too. The gathered
frames are the loop's alone; the backlog and the socket are touched only under the lock.
"""

import asyncio
import errno
import os
import socket
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, takewhile
from time import monotonic

from aiotensor._futures.spin import WINDOW
from aiotensor._transport.frames import BEAT, frame
from aiotensor._transport.mailbox import CAPACITY, Mailbox
from aiotensor._transport.sockets import Socket

BURST = 200e-6
"""Frames that follow a write within this many seconds, with no read between, share the next.
A choice: far longer than it takes to start one small call."""

_MAX_IOVECS = 256
"""Buffers in one `sendmsg`. Linux and macOS allow 1,024."""

counters: Counter[str] = Counter()
"""For `stats`, over the whole process: bytes sent by each path, and the shared pools' sizes."""
os.register_at_fork(after_in_child=counters.clear)


class _WithDescriptor(bytes):
    """A frame whose first byte carries a descriptor, which the writer closes."""

    descriptor: int


def _without_traceback(error: OSError) -> OSError:
    """A copy to keep: the traceback and context of `error` hold the sender's frames."""
    return type(error)(*error.args)


class FrameWriter:
    """Writes one socket's frames. Only `beat` may be called off the loop.

    A failed write raises nothing: it sets `error` and calls `progress`.
    """

    def __init__(self, sock: Socket, progress: Callable[[], None]) -> None:
        self.error: OSError | None = None
        self.queued = 0
        """Bytes ever handed over."""
        self.written = 0
        """Bytes ever taken by the socket."""
        self.descriptors = 0
        """Descriptors that wait in the backlog."""
        self.burst_ends = 0.0
        """Until this time, `write` gathers."""
        self.mailbox: Mailbox | None = None
        """The peer's."""
        self.heard_at = 0.0
        """When the peer's last message was read."""
        self._beaten = 0
        """Bytes of heartbeats, which are in neither `queued` nor `written`."""
        self._sock = sock
        self._fd = sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._progress = progress
        self._gathered: list[bytes] = []
        self._backlog: deque[bytes | memoryview] = deque()
        self._borrowing = False
        """Whether the backlog may hold a payload that is still its sender's."""
        self._lock = threading.Lock()
        self._open = True
        self._due = False
        self.blocked = False
        """Whether the socket is full."""

    def write(self, data: bytes) -> None:
        """Send a message's last frame: now if it is alone, else by the loop's next turn."""
        self.queued += len(data)
        if self.burst_ends and monotonic() < self.burst_ends:
            self._gathered.append(data)
            if not self._due:
                self.soon()
            return
        if self._gathered:
            self._gathered.append(data)
            data = b"".join(self._gathered)
            self._gathered.clear()
        sent = 0
        with self._lock:
            if data and self._open and not self._backlog:
                try:
                    sent = self._sock.send(data)
                except BlockingIOError:
                    pass
                except OSError as error:
                    self.error = _without_traceback(error)
                self.written += sent
            if sent < len(data):
                self._backlog.append(data[sent:])
        if self._backlog:
            self.flush()
        self.burst_ends = monotonic() + BURST

    def post(self, data: bytes) -> None:
        """`write` a whole message, by the peer's mailbox if the peer is looking at it.

        One that died while it did seems to look for ever. So it must just have been heard from: the
        socket would tell of its death, and that the message was not sent.
        """
        box, size, now = self.mailbox, len(data), monotonic()
        assert box is not None
        with self._lock:
            ready = box.ready[0] == self.queued + self._beaten
            if ready := ready and size <= CAPACITY and now - self.heard_at < WINDOW:
                box.slot[:size] = data
                box.posted[0] = size
                self.written += size
                self.queued += size
        if not ready:
            self.write(data)
            return
        if not box.ready[0]:  # The lock was the fence.
            self.signal(frame(BEAT))
        self.burst_ends = now + BURST

    def write_message(self, data: bytes) -> None:
        """`post` if there is a mailbox and no burst, with the frames that are gathered."""
        if self.burst_ends or self.mailbox is None:
            self.write(data)
            return
        if self._gathered:
            self.queued -= len(before := b"".join(self._gathered))
            self._gathered.clear()
            data = before + data
        self.post(data)

    def soon(self) -> None:
        """Have what is gathered leave by the loop's next turn."""
        if self._gathered and not self._due:
            self._due = True
            self._loop.call_soon(self._end_burst)

    def signal(self, data: bytes) -> None:
        """Send a control frame now. Unlike `write`, it starts no burst."""
        self.burst_ends = 0.0
        self.write(data)
        self.burst_ends = 0.0

    def gather(self, data: bytes) -> None:
        """Queue a frame that a later `write` or `flush` will send."""
        self.queued += len(data)
        self._gathered.append(data)

    def write_views(self, *pieces: bytes | memoryview) -> None:
        """Send frames whose payloads stay borrowed until they are written, or until `detach`."""
        self.queued += sum(map(len, pieces))
        self._borrowing = True
        self.flush(*filter(None, pieces))

    def write_descriptor(self, data: bytes, descriptor: int) -> None:
        """Send a frame with a descriptor. The frame arrives even if the descriptor can't."""
        carrier = _WithDescriptor(data)
        carrier.descriptor = descriptor
        self.queued += len(data)
        self.descriptors += 1
        self.flush(carrier)

    def detach(self) -> None:
        """Copy what is left of borrowed payloads."""
        borrowing, self._borrowing = self._borrowing, False
        if borrowing and self._backlog:
            with self._lock:
                self._backlog = deque(
                    bytes(item) if isinstance(item, memoryview) else item for item in self._backlog
                )

    def flush(self, *last: bytes | memoryview) -> None:
        """Offer the socket all that is queued, and then `last`. Watch it while it is full."""
        with self._lock:
            if gathered := b"".join(self._gathered):
                self._backlog.append(gathered)
            self._gathered.clear()
            self._backlog += last
            self._drain()
        self.burst_ends = 0.0
        if self._open and self.blocked != bool(self._backlog):
            self.blocked = not self.blocked
            if self.blocked:
                self._loop.add_writer(self._fd, self._resume)
            else:
                self._loop.remove_writer(self._fd)
                self._loop.call_soon(self._progress)
        if self.error and self._open:
            self.close()
            self._loop.call_soon(self._progress)

    def _end_burst(self) -> None:
        self._due = False
        if self._gathered:
            self._resume()

    def _resume(self) -> None:
        self.flush()
        self._progress()

    def beat(self) -> None:
        """From the heartbeat thread: send some bytes, whatever the loop is doing."""
        with self._lock:
            if not self._open:
                return
            if not self._backlog:
                # Only the loop may change `queued`, so a beat is left out of both counts.
                self._backlog.append(beat := frame(BEAT))
                self.written -= len(beat)
                self._beaten += len(beat)
            self._drain()
            if not (self._backlog or self.error):
                return
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._resume)

    def _drain(self) -> None:
        """Write the backlog until the socket is full. The caller holds the lock."""
        backlog = self._backlog
        try:
            while backlog and self._open and not self.error:
                head = backlog[0]
                if isinstance(head, _WithDescriptor):
                    offered, sent = len(head), self._send_descriptor(head)
                else:
                    run = [*islice(backlog, _MAX_IOVECS)]
                    if self.descriptors:
                        run = [*takewhile(_is_plain, run)]
                    offered, sent = sum(map(len, run)), self._sock.sendmsg(run)
                self.written += sent
                full = sent < offered
                while sent:
                    head = backlog.popleft()
                    if sent < len(head):
                        backlog.appendleft(memoryview(head)[sent:])
                        break
                    sent -= len(head)
                if full:
                    return
        except BlockingIOError:
            return
        except OSError as error:
            self.error = _without_traceback(error)
        if self.error or not self._open:
            self._discard()

    def _send_descriptor(self, head: _WithDescriptor) -> int:
        assert isinstance(self._sock, socket.socket)
        try:
            sent = socket.send_fds(self._sock, [head], [head.descriptor])
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            sent = self._sock.send(head)
        os.close(head.descriptor)
        self.descriptors -= 1
        return sent

    def _discard(self) -> None:
        while self._backlog:
            if isinstance(item := self._backlog.pop(), _WithDescriptor):
                os.close(item.descriptor)

    def close(self) -> None:
        """Drop what is unsent. Once this returns, no thread writes to the socket."""
        with self._lock:
            self._open = False
            self._gathered.clear()
            self._discard()
        if self.blocked and not self._loop.is_closed():
            self.blocked = False
            self._loop.remove_writer(self._fd)


def _is_plain(item: bytes | memoryview) -> bool:
    return type(item) is not _WithDescriptor
