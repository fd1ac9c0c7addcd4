"""Buffers that two processes on one host both map, so that large parts skip the socket.

Making and mapping such a buffer costs more than a copy, so each link pools them. A host buffer is a
`segments` file, and becomes the received tensor's memory. A device buffer is CUDA IPC memory, which
the receiver copies out of.

    sender                 receiver
    WANT a size      ->
                     <-    GRANT a new buffer, or DENY
    FILLED           ->                                    "I have written this buffer"
                     <-    RELEASE                         "you may write it again"
    RETURN           ->                                    "I won't write it again"

The invariant: between FILLED and RELEASE a buffer is the receiver's alone. The receiver makes and
owns every buffer, so what it has received outlives the sender. A sender with no free buffer uses
the socket, so a refusal costs only speed.

The bounds below are choices, except where they say otherwise. docs/wire.md lists them.
"""

import asyncio
import os
import socket
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import torch

from aiotensor import _device
from aiotensor._buffers import memory, packing
from aiotensor._buffers.memory import MiB
from aiotensor._internals.container import container_memory
from aiotensor._transport import segments
from aiotensor._transport.device_copies import ReceiveDevice
from aiotensor._transport.frames import (
    DENY,
    FILLED,
    GRANT,
    INLINE,
    PIECE,
    RELEASE,
    RETURN,
    WANT,
    damaged,
    frame,
)
from aiotensor._transport.limits import GiB
from aiotensor._transport.sockets import Socket
from aiotensor._transport.writer import FrameWriter, counters

DEVICE_SIZES = [MiB << n for n in range(1, 7)]
"""Device buffers come in these sizes, from CUDA's 2 MiB page up. A larger block goes in pieces."""
DEVICE_BUFFERS = 4
"""Device buffers of each size, on one link."""
MAX_WANTS = 64
"""Unanswered WANTs on one link, which bounds the descriptors in flight."""
RETRY = 1.0
"""Seconds after a refusal in which nothing more is asked for."""

LINK_BYTES = {False: 4 * GiB, True: GiB // 2}
"""What one link's pool may hold: on the host, and on a device."""
PROCESS_BYTES = {False: 8 * GiB, True: 2 * GiB}
"""The same, for all the links of a process."""
_CONTAINER_SHARE = 8
"""A process's host pools take at most one part in this many of its container, or one buffer."""
LINK_BUFFERS = 2048
"""Buffers in one link's pool."""
MAPPINGS = 16384
"""Segments mapped in this process, kept tensors' included. Each takes up to two of the 65,530
mappings that Linux allows."""

_COUNTER = {False: "shared_memory_pool_bytes", True: "device_ipc_pool_bytes"}
_UNMAP_TIME = 1.0
"""Seconds that the peer gets to unmap a returned device buffer before it is freed."""


class BufferSpec(NamedTuple):
    """Buffers with equal specs are interchangeable."""

    on_device: bool
    size: int


@dataclass(slots=True, eq=False)
class SharedBuffer:
    number: int
    spec: BufferSpec
    memory: Any
    """An array on the host, a tensor on a device."""
    recent: bool = True
    """At the sender: whether it was used since the last look for idle buffers."""


class SenderBuffers:
    """The peer's buffers that this end may write. Each is free, being filled, or lent back."""

    def __init__(self, writer: FrameWriter, local: bool, read_release: Callable[[], bool]) -> None:
        self.awaited = 0
        """Descriptors that may be on their way here."""
        self._writer = writer
        self._read_release = read_release
        self._loop = asyncio.get_running_loop()
        self._free: defaultdict[BufferSpec, list[SharedBuffer]] = defaultdict(list)
        self._lent: dict[int, SharedBuffer] = {}
        self._filling: set[SharedBuffer] = set()
        """Those from `acquire`. Their copies wait for no kernel, so they are worth waiting for."""
        self._asked: Counter[BufferSpec] = Counter()
        self._owned: Counter[BufferSpec] = Counter()
        self._descriptors: dict[bytes, int] = {}
        self._ask_from = {
            False: 0.0 if local and segments.available() else float("inf"),
            True: 0.0 if local else float("inf"),
        }
        self._waiters: list[asyncio.Future[None]] = []
        self._sweep: asyncio.TimerHandle | None = None
        self._closed = False

    # Filling

    def take(self, nbytes: int, on_device: bool) -> SharedBuffer | None:
        """A free buffer for `nbytes`. If there is none, ask for one, to have it next time."""
        sizes = _sizes(nbytes, on_device)
        while True:
            for size in sizes:
                if free := self._free.get(BufferSpec(on_device, size)):
                    return free.pop()
            # A second large buffer costs its memory, and a page fault for each page of it.
            large = nbytes >= packing.THREADED and not on_device
            if not (large and self._lent and self._read_release()):
                break
        if sizes and monotonic() >= self._ask_from[on_device]:
            spec = BufferSpec(on_device, sizes[0])
            enough = on_device and self._owned[spec] + self._asked[spec] >= DEVICE_BUFFERS
            if not enough and self._asked.total() < MAX_WANTS:
                self._asked[spec] += 1
                self.awaited += not on_device
                self._writer.signal(frame(WANT, spec.size, kind=on_device))
        return None

    def acquire(self, nbytes: int) -> Generator[asyncio.Future[None], None, SharedBuffer | None]:
        """Wait for a device buffer, for as long as the peer is sure to answer with one."""
        specs = [BufferSpec(True, size) for size in _sizes(nbytes, True)]
        while not any(self._free.get(spec) for spec in specs):
            if not self._asked[specs[0]]:
                self.take(nbytes, True)
            due = any(buffer.spec in specs for buffer in (*self._filling, *self._lent.values()))
            if not due and not self._asked[specs[0]]:
                return None
            self._waiters.append(changed := self._loop.create_future())
            yield changed
        buffer = self.take(nbytes, True)
        assert buffer is not None
        self._filling.add(buffer)
        return buffer

    def lend(self, buffer: SharedBuffer, channel: int, nbytes: int) -> bytes:
        """The frame that announces a buffer whose copy is done. It must be sent."""
        buffer.recent = True
        self._filling.discard(buffer)
        self._lent[buffer.number] = buffer
        counters["device_ipc_bytes" if buffer.spec.on_device else "shared_memory_bytes"] += nbytes
        return frame(FILLED, channel, PIECE.pack(buffer.number, nbytes))

    def put(self, buffer: SharedBuffer) -> None:
        """Make a buffer that nothing is writing to free again."""
        self._filling.discard(buffer)
        if self._closed:
            return
        buffer.recent = True
        self._free[buffer.spec].append(buffer)
        if self._sweep is None:
            self._sweep = self._loop.call_later(memory.IDLE, self._return_idle)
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

    def granted(self, number: int, spec: BufferSpec, handle: bytes) -> None:
        self._check(spec)
        if spec.on_device:
            attaching = packing.off_loop(_device.backend.attach, handle)
            attaching.add_done_callback(partial(self._attached, number, spec))
            return
        mapped = None
        if (descriptor := self._descriptors.pop(handle, None)) is not None:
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
        if buffer and retired:
            self._owned[buffer.spec] -= 1
            _dispose([buffer])
        elif buffer:
            self.put(buffer)

    # Giving memory back

    def _return_idle(self) -> None:
        """Forget buffers unused for a whole period. One that the peer still holds is the peer's."""
        idle = []
        for buffer in self._free_and_lent():
            if not buffer.recent:
                idle.append(buffer)
                self._owned[buffer.spec] -= 1
                if not self._lent.pop(buffer.number, None):
                    self._free[buffer.spec].remove(buffer)
            buffer.recent = False
        self._sweep = None
        if self._owned.total():
            self._sweep = self._loop.call_later(memory.IDLE, self._return_idle)
        if idle:
            self._writer.signal(b"".join(frame(RETURN, buffer.number) for buffer in idle))
            _dispose(idle)
            self._wake()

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
        self._free.clear()


def _sizes(nbytes: int, on_device: bool) -> list[int]:
    """The buffers that suit a block, best first. A receiver may keep a host one, so no larger."""
    if on_device:
        return DEVICE_SIZES[bisect_left(DEVICE_SIZES, nbytes) :]
    return [memory.size_class(nbytes)]


def _dispose(buffers: list[SharedBuffer]) -> None:
    garbage = [buffer.memory for buffer in buffers]
    for buffer in buffers:
        buffer.memory = None
    packing.dispose(garbage)


class ReceiverBuffers:
    """The buffers that this end has made for its peer to write."""

    def __init__(self, writer: FrameWriter, local: bool, receive_device: ReceiveDevice) -> None:
        self._writer = writer
        self._local = local
        self._receive_device = receive_device
        self._loop = asyncio.get_running_loop()
        self._buffers: dict[int, SharedBuffer] = {}
        self._in_use: set[int] = set()
        self._released: deque[int] = deque()
        self._retired: set[int] = set()
        """Those of `_released` that a fork has made private, and that can't be used again."""
        self._bytes = {False: 0, True: 0}
        self._last_number = 0
        self._closed = False

    def wanted(self, spec: BufferSpec) -> None:
        """Answer a WANT."""
        on_device, size = spec
        if size <= INLINE or (on_device and size not in DEVICE_SIZES):
            raise damaged(f"a buffer of {size} bytes")
        device = self._receive_device.device() if on_device else None
        if not self._local or (device is None if on_device else not segments.available()):
            self._deny(spec, for_good=True)
        elif not self._has_room(spec):
            self._deny(spec)
        elif device is not None:
            self._count(spec, +1)
            sharing = packing.off_loop(_device.backend.share, size, device)
            sharing.add_done_callback(partial(self._exported, spec))
        else:
            try:
                mapped, descriptor = segments.create(size)
            except OSError:
                self._deny(spec)
                return
            self._count(spec, +1)
            grant = self._grant(spec, mapped, segments.name_of(descriptor))
            self._writer.write_descriptor(grant, descriptor)

    def _has_room(self, spec: BufferSpec) -> bool:
        on_device, size = spec
        pooled = counters[_COUNTER[on_device]]
        return (
            self._bytes[on_device] + size <= LINK_BYTES[on_device]
            and pooled + size <= PROCESS_BYTES[on_device]
            and (on_device or not pooled or pooled + size <= container_memory() // _CONTAINER_SHARE)
            and len(self._buffers) < LINK_BUFFERS
            and len(segments.mappings) < MAPPINGS
            and self._writer.descriptors < MAX_WANTS
        )

    def _exported(
        self, spec: BufferSpec, sharing: asyncio.Future[tuple[torch.Tensor, bytes]]
    ) -> None:
        if sharing.cancelled() or sharing.exception() or self._closed:
            self._count(spec, -1)
            self._deny(spec)
        else:
            self._writer.signal(self._grant(spec, *sharing.result()))

    def _grant(self, spec: BufferSpec, mapped: object, handle: bytes) -> bytes:
        self._last_number = number = self._last_number + 1
        self._buffers[number] = SharedBuffer(number, spec, mapped)
        return frame(GRANT, spec.size, number.to_bytes(8, "little") + handle, kind=spec.on_device)

    def _deny(self, spec: BufferSpec, for_good: bool = False) -> None:
        self._writer.signal(frame(DENY, spec.size, bytes([for_good]), kind=spec.on_device))

    def _count(self, spec: BufferSpec, sign: int) -> None:
        self._bytes[spec.on_device] += sign * spec.size
        counters[_COUNTER[spec.on_device]] += sign * spec.size

    def claim(self, number: int, nbytes: int) -> SharedBuffer:
        """The buffer that the peer says it has filled."""
        buffer = self._buffers.get(number)
        if buffer is None or number in self._in_use or not 0 < nbytes <= buffer.spec.size:
            raise damaged(f"{nbytes} bytes in buffer {number}, which is not the peer's to fill so")
        self._in_use.add(number)
        return buffer

    def lease(self, buffer: SharedBuffer, nbytes: int) -> memoryview:
        """A host buffer as the tensors' own memory, released after their last view."""
        return segments.lease(buffer.memory, nbytes, partial(self._lease_ended, buffer.number))

    def _lease_ended(self, number: int, reusable: bool) -> None:
        if not self._closed:
            if not reusable:
                self._retired.add(number)
            self._released.append(number)
            # Two threads may append before either looks, so the test is on the head.
            with suppress(IndexError, RuntimeError):
                if self._released[0] != number:
                    return
                if asyncio._get_running_loop() is self._loop:
                    self._loop.call_soon(self._announce)
                else:
                    self._loop.call_soon_threadsafe(self._announce)

    def release(self, buffer: SharedBuffer, first: Callable[[], None] | None = None) -> None:
        """The buffer's content is no longer needed. On the loop.

        `first` runs before RELEASE is sent, so that a reply it causes can share the write.
        """
        self._released.append(buffer.number)
        try:
            if first is not None:
                first()
        finally:
            if self._released:
                self._loop.call_soon(self._announce)

    def gather_releases(self) -> None:
        """Let the RELEASE frames that are due leave with the next write."""
        while self._released:
            self._in_use.discard(number := self._released.popleft())
            if retired := number in self._retired:
                self._retired.remove(number)
                self.returned(number)
            self._writer.gather(frame(RELEASE, number, kind=retired))

    def _announce(self) -> None:
        if self._released:
            self.gather_releases()
            self._writer.signal(b"")

    def returned(self, number: int) -> None:
        """The buffer leaves the pool. Tensors that live in it keep it mapped."""
        if buffer := self._buffers.pop(number, None):
            self._in_use.discard(number)
            self._count(buffer.spec, -1)
            if buffer.spec.on_device:
                # The peer unmaps in the background, and CUDA wants that done before the free.
                self._loop.call_later(_UNMAP_TIME, [buffer].clear)
            else:
                garbage, buffer.memory = [buffer.memory], None
                packing.dispose(garbage)

    def disown(self) -> None:
        """In a forked child: a segment lasts only as long as the tensors in it."""
        self._closed = True
        self._buffers = {
            number: buffer for number, buffer in self._buffers.items() if buffer.spec.on_device
        }

    def close(self) -> None:
        self._closed = True
        for buffer in self._buffers.values():
            self._count(buffer.spec, -1)
        garbage, self._buffers = [self._buffers], {}
        if garbage[0]:
            packing.dispose(garbage)
