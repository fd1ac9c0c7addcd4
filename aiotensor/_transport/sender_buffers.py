"""The sender's half of `shared_memory`: the peer's buffers that this end may write.

A buffer is *free*, being filled, *lent* to the peer, or *held*: the peer has passed it back as part
of a reply, and tensors here live in it. The invariant: only a free one is written.
"""

import asyncio
import os
import socket
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from aiotensor import _device
from aiotensor._buffers import memory, packing
from aiotensor._transport import segments, shared_memory
from aiotensor._transport.frames import RETURN, WANT, damaged, frame
from aiotensor._transport.shared_memory import MAX_WANTS, BufferSpec, SharedBuffer
from aiotensor._transport.sockets import Socket
from aiotensor._transport.writer import FrameWriter

RETRY = 1.0
"""Seconds after a refusal in which nothing more is asked for."""


class SenderBuffers:
    """One link's. All methods belong to the loop's thread, but for `_lease_ended`."""

    def __init__(self, writer: FrameWriter, local: bool, read_release: Callable[[], bool]) -> None:
        self.awaited = 0
        """Descriptors that may be on their way here."""
        self.shares = local and segments.available()
        """Whether the peer may have segments to give."""
        self._writer = writer
        self._read_release = read_release
        self._loop = asyncio.get_running_loop()
        self._free: defaultdict[tuple[bool, int], list[SharedBuffer]] = defaultdict(list)
        self._lent: dict[int, SharedBuffer] = {}
        self._held: set[SharedBuffer] = set()
        self._let_go: deque[tuple[SharedBuffer, Any]] = deque()
        """Held ones whose tensors have gone, each with its memory unless that is private now."""
        self._filling: set[SharedBuffer] = set()
        """Those from `acquire`. Their copies wait for no kernel, so they are worth waiting for."""
        self._asked: Counter[BufferSpec] = Counter()
        self._owned: Counter[BufferSpec] = Counter()
        self._descriptors: dict[bytes, int] = {}
        self._ask_from = {
            False: 0.0 if self.shares else float("inf"),
            True: 0.0 if local else float("inf"),
        }
        self._waiters: list[asyncio.Future[None]] = []
        self._sweep: asyncio.TimerHandle | None = None
        self._closed = False

    # Filling

    def take(self, nbytes: int, on_device: bool) -> SharedBuffer | None:
        """A free buffer for `nbytes`. If there is none, ask for one, to have it next time."""
        sizes = _device_sizes(nbytes) if on_device else (memory.size_class(nbytes),)
        if self._let_go:
            self._take_in_let_go()
        while True:
            for size in sizes:
                if free := self._free.get((on_device, size)):
                    return free.pop()
            # A second large buffer costs its memory, and a page fault for each page of it.
            large = nbytes >= packing.THREADED and not on_device
            if not (large and self._lent and self._read_release()):
                break
        if sizes and monotonic() >= self._ask_from[on_device]:
            spec = BufferSpec(on_device, sizes[0])
            have = self._owned[spec] + self._asked[spec]
            if on_device:
                enough = have >= shared_memory.DEVICE_BUFFERS
            else:  # The peer's own bound misses those that it passed back, and that are kept here.
                enough = len(segments.mappings) >= shared_memory.MAPPINGS
            if not enough and self._asked.total() < MAX_WANTS:
                self._asked[spec] += 1
                self.awaited += not on_device
                self._writer.signal(frame(WANT, spec.size, kind=on_device))
        return None

    def acquire(self, nbytes: int) -> Generator[asyncio.Future[None], None, SharedBuffer | None]:
        """Wait for a device buffer, for as long as the peer is sure to answer with one."""
        specs = [BufferSpec(True, size) for size in _device_sizes(nbytes)]
        while not any(self._free.get(spec) for spec in specs):
            if not self._asked[specs[0]]:
                self.take(nbytes, True)
            busy = *self._filling, *self._lent.values()
            due = any(buffer.spec in specs and not buffer.returned for buffer in busy)
            if not due and not self._asked[specs[0]]:
                return None
            self._waiters.append(changed := self._loop.create_future())
            yield changed
        buffer = self.take(nbytes, True)
        assert buffer is not None
        self._filling.add(buffer)
        return buffer

    def lend(self, buffer: SharedBuffer) -> None:
        """Its copy is done, and the frame that says so is about to be sent."""
        buffer.recent = True
        self._filling.discard(buffer)
        self._lent[buffer.number] = buffer

    def put(self, buffer: SharedBuffer) -> None:
        """Make a buffer that nothing is writing to free again."""
        self._filling.discard(buffer)
        if self._closed:
            return
        buffer.recent = True
        self._free[buffer.spec].append(buffer)
        if self._sweep is None:
            self._sweep = self._loop.call_later(memory.IDLE, self._return_idle)
        if self._waiters:
            self._wake()

    def _wake(self) -> None:
        while self._waiters:
            self._waiters.pop(0).set_result(None)

    # The peer's frames

    def receive(self, sock: Socket, nbytes: int) -> bytes:
        """Read from the socket, keeping the descriptors that come along."""
        assert isinstance(sock, socket.socket)
        flags = socket.MSG_CMSG_CLOEXEC
        data, extras, _, _ = sock.recvmsg(nbytes, socket.CMSG_LEN(4), flags)
        for _, _, raw in extras:
            for descriptor in memoryview(raw).cast("i"):
                segments.track(descriptor)
                name = segments.name_of(descriptor)
                if name in self._descriptors or len(self._descriptors) >= MAX_WANTS:
                    os.close(descriptor)
                else:
                    self._descriptors[name] = descriptor
        return data

    def take_descriptor(self, name: bytes) -> int | None:
        """The descriptor that came with a frame, for the caller to close."""
        return self._descriptors.pop(name, None)

    def granted(self, number: int, spec: BufferSpec, handle: bytes) -> None:
        self._check(spec)
        if spec.on_device:
            attaching = packing.off_loop(_device.backend.attach, handle)
            attaching.add_done_callback(partial(self._attached, number, spec))
            return
        mapped = None
        if (descriptor := self.take_descriptor(handle)) is not None:
            with suppress(OSError):
                mapped = segments.attach(descriptor, spec.size)
            os.close(descriptor)
        self._answered(number, spec, mapped, RETRY)

    def _attached(self, number: int, spec: BufferSpec, attaching: "asyncio.Future[Any]") -> None:
        failed = attaching.cancelled() or attaching.exception()
        self._answered(number, spec, None if failed else attaching.result(), float("inf"))

    def denied(self, spec: BufferSpec, for_good: bool) -> None:
        self._check(spec)
        self._answered(0, spec, None, float("inf") if for_good else RETRY)

    def _check(self, spec: BufferSpec) -> None:
        if self._asked[spec] <= 0:
            raise damaged("an answer about a buffer that was not asked for")

    def _answered(self, number: int, spec: BufferSpec, mapped: Any, pause: float) -> None:
        """A WANT has its answer: a mapped buffer, or None, and then no asking for `pause`."""
        self._asked[spec] -= 1
        self.awaited -= not spec.on_device
        if mapped is not None:
            self._owned[spec] += 1
            self.put(SharedBuffer(number, spec, mapped))
            return
        self._ask_from[spec.on_device] = max(self._ask_from[spec.on_device], monotonic() + pause)
        if number and not self._closed:
            self._writer.signal(frame(RETURN, number))
        self._wake()

    def released(self, number: int, retired: bool) -> None:
        buffer = self._lent.pop(number, None)
        if buffer and (retired or buffer.returned):
            self._owned[buffer.spec] -= not buffer.returned
            _dispose([buffer])
            self._wake()
        elif buffer:
            self.put(buffer)

    def passed_back(self, number: int, nbytes: int) -> memoryview:
        """A lent buffer that the peer has put in a message, as its tensors' own memory."""
        buffer = self._lent.get(number)
        if buffer is None or buffer.spec != (False, memory.size_class(nbytes)):
            raise damaged(f"{nbytes} bytes in buffer {number}, which the peer was not lent")
        del self._lent[number]
        # Only the lease has the mapping now, so in a forked child it goes with the tensors.
        segment, buffer.memory, buffer.recent = buffer.memory, None, True
        if not buffer.returned:
            self._held.add(buffer)
        return segments.lease(segment, nbytes, partial(self._lease_ended, buffer, segment))

    def _lease_ended(self, buffer: SharedBuffer, segment: memory.Bytes, reusable: bool) -> None:
        if buffer in self._held:
            self._let_go.append((buffer, segment if reusable else None))

    def _take_in_let_go(self) -> None:
        while self._let_go:
            buffer, segment = self._let_go.popleft()
            if buffer in self._held:
                self._held.remove(buffer)
                if segment is None:
                    self._return([buffer])
                else:
                    buffer.memory = segment
                    self._free[buffer.spec].append(buffer)

    # Giving memory back

    def _return_idle(self) -> None:
        """Give up buffers unused for a whole period. Tensors that live in one keep its memory."""
        self._take_in_let_go()
        idle, unmapped = [], []
        for buffer in *self._held, *self._free_and_lent():
            if not (buffer.recent or buffer.returned):
                idle.append(buffer)
                if buffer in self._held:
                    self._held.remove(buffer)
                elif buffer.number not in self._lent:
                    self._free[buffer.spec].remove(buffer)
                    unmapped.append(buffer)
            buffer.recent = False
        if idle:
            self._return(idle)
            _dispose(unmapped)
            self._wake()
        self._sweep = None
        if self._owned.total():
            self._sweep = self._loop.call_later(memory.IDLE, self._return_idle)

    def _return(self, buffers: list[SharedBuffer]) -> None:
        for buffer in buffers:
            buffer.returned = True
            self._owned[buffer.spec] -= 1
        self._writer.signal(b"".join(frame(RETURN, buffer.number) for buffer in buffers))

    def _free_and_lent(self) -> list[SharedBuffer]:
        return [*self._lent.values(), *(buffer for free in self._free.values() for buffer in free)]

    def close(self) -> None:
        """Nothing of a lost peer's is written again."""
        self._closed = True
        if self._sweep is not None:
            self._sweep.cancel()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        _dispose(self._free_and_lent())
        self._lent.clear()
        self._held.clear()
        self._let_go.clear()
        self._free.clear()


def _device_sizes(nbytes: int) -> list[int]:
    """Those that suit a block, best first. A host buffer may be kept, so no larger one suits."""
    sizes = shared_memory.DEVICE_SIZES
    return sizes[bisect_left(sizes, nbytes) :]


def _dispose(buffers: list[SharedBuffer]) -> None:
    garbage = [buffer.memory for buffer in buffers]
    for buffer in buffers:
        buffer.memory = None
    packing.dispose(garbage)
