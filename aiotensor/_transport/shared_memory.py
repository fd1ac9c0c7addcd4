"""The sender's side of the pools: slots of the peer's memory that this process may write.

The receiver owns every slot, so what it has received outlives the sender.

    WANT ->   <- GRANT or DENY      SLOT ->   <- RELEASE      RETURN ->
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
from typing import Any, TypeAlias

import torch

from aiotensor import _device
from aiotensor._buffers import memory, packing
from aiotensor._buffers.memory import MiB
from aiotensor._transport import segments
from aiotensor._transport.device_copies import ReceiveDevice
from aiotensor._transport.frames import (
    DENY,
    GRANT,
    INLINE,
    PIECE,
    RELEASE,
    RETURN,
    SLOT,
    WANT,
    damaged,
    frame,
)
from aiotensor._transport.limits import GiB
from aiotensor._transport.sockets import Socket
from aiotensor._transport.writer import Wire, counters

DEVICE_SIZES = [MiB << n for n in range(1, 7)]
"""Device slots come in these sizes. A larger block goes in pieces."""
DEVICE_SLOTS = 4
"""Of each size, on one link."""
MAX_WANTS = 64
"""Unanswered WANTs on one link, which bounds the descriptors in flight."""
RETRY = 1.0
"""Seconds after a refusal in which nothing more is asked for."""

LINK_BYTES = {False: 4 * GiB, True: GiB // 2}
"""What one link's pool may hold: on the host, and on a device."""
PROCESS_BYTES = {False: 8 * GiB, True: 2 * GiB}
LINK_SLOTS = 2048
MAPPINGS = 16384
"""Segments mapped in this process, kept tensors' included. Each takes up to two of the 65,530
mappings that Linux allows."""

_COUNTER = {False: "shared_memory_pool_bytes", True: "device_ipc_pool_bytes"}
_UNMAP_TIME = 1.0

Shape: TypeAlias = tuple[bool, int]
"""Whether a slot is on a device, and its size."""


@dataclass(slots=True, eq=False)
class Slot:
    number: int
    shape: Shape
    memory: Any
    """An array on the host, a tensor on a device."""
    recent: bool = True


class SenderBuffers:
    """A slot is free, being filled (only its filler knows it), or lent to the peer."""

    def __init__(self, wire: Wire, local: bool, read_release: Callable[[], bool]) -> None:
        self.awaited = 0
        """Descriptors that may be on their way here."""
        self._wire = wire
        self._read_release = read_release
        self._loop = asyncio.get_running_loop()
        self._free: defaultdict[Shape, list[Slot]] = defaultdict(list)
        self._lent: dict[int, Slot] = {}
        self._filling: set[Slot] = set()
        """Those from `acquire`, whose copies wait for nothing."""
        self._asked: Counter[Shape] = Counter()
        self._owned: Counter[Shape] = Counter()
        self._descriptors: dict[bytes, int] = {}
        self._ask_from = {
            False: 0.0 if local and segments.available() else float("inf"),
            True: 0.0 if local else float("inf"),
        }
        self._waiters: list[asyncio.Future[None]] = []
        self._sweep: asyncio.TimerHandle | None = None
        self._closed = False

    # Filling

    def take(self, nbytes: int, on_device: bool) -> Slot | None:
        """A free slot for `nbytes`. If there is none, ask for one, to have it next time."""
        sizes = _sizes(nbytes, on_device)
        while True:
            for size in sizes:
                if free := self._free.get((on_device, size)):
                    return free.pop()
            # A second large slot costs its memory, and a page fault for each page of it.
            large = nbytes >= packing.THREADED and not on_device
            if not (large and self._lent and self._read_release()):
                break
        if sizes and monotonic() >= self._ask_from[on_device]:
            shape = on_device, sizes[0]
            enough = on_device and self._owned[shape] + self._asked[shape] >= DEVICE_SLOTS
            if not enough and self._asked.total() < MAX_WANTS:
                self._asked[shape] += 1
                self.awaited += not on_device
                self._wire.signal(frame(WANT, shape[1], kind=on_device))
        return None

    def acquire(self, nbytes: int) -> Generator[asyncio.Future[None], None, Slot | None]:
        """Wait for a device slot, for as long as the peer is sure to answer with one."""
        shapes = [(True, size) for size in _sizes(nbytes, True)]
        while not any(self._free.get(shape) for shape in shapes):
            if not self._asked[shapes[0]]:
                self.take(nbytes, True)
            due = any(slot.shape in shapes for slot in (*self._filling, *self._lent.values()))
            if not due and not self._asked[shapes[0]]:
                return None
            self._waiters.append(changed := self._loop.create_future())
            yield changed
        slot = self.take(nbytes, True)
        assert slot is not None
        self._filling.add(slot)
        return slot

    def lend(self, slot: Slot, channel: int, nbytes: int) -> bytes:
        """The frame that announces a slot whose copy is done. It must be sent."""
        slot.recent = True
        self._filling.discard(slot)
        self._lent[slot.number] = slot
        counters["device_ipc_bytes" if slot.shape[0] else "shared_memory_bytes"] += nbytes
        return frame(SLOT, channel, PIECE.pack(slot.number, nbytes))

    def put(self, slot: Slot) -> None:
        """Make a slot that nothing is writing to free again."""
        self._filling.discard(slot)
        if self._closed:
            return
        slot.recent = True
        self._free[slot.shape].append(slot)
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

    def granted(self, number: int, shape: Shape, handle: bytes) -> None:
        self._check(shape)
        if shape[0]:
            attaching = packing.off_loop(_device.backend.attach, handle)
            attaching.add_done_callback(partial(self._attached, number, shape))
            return
        mapped = None
        if (descriptor := self._descriptors.pop(handle, None)) is not None:
            with suppress(OSError):
                mapped = segments.attach(descriptor, shape[1])
            os.close(descriptor)
        self._settle(number, shape, mapped, RETRY)

    def _attached(self, number: int, shape: Shape, attaching: "asyncio.Future[Any]") -> None:
        failed = attaching.cancelled() or attaching.exception()
        self._settle(number, shape, None if failed else attaching.result(), float("inf"))

    def denied(self, shape: Shape, for_good: bool) -> None:
        self._check(shape)
        self._settle(0, shape, None, float("inf") if for_good else RETRY)

    def _check(self, shape: Shape) -> None:
        if self._asked[shape] <= 0:
            raise damaged("an answer about a slot that was not asked for")

    def _settle(self, number: int, shape: Shape, mapped: Any, pause: float) -> None:
        self._asked[shape] -= 1
        self.awaited -= not shape[0]
        if mapped is not None:
            self._owned[shape] += 1
            self.put(Slot(number, shape, mapped))
            return
        self._ask_from[shape[0]] = max(self._ask_from[shape[0]], monotonic() + pause)
        if number and not self._closed:
            self._wire.signal(frame(RETURN, number))
        self._wake()

    def released(self, number: int, retired: bool) -> None:
        slot = self._lent.pop(number, None)
        if slot and retired:
            self._owned[slot.shape] -= 1
            _dispose([slot])
        elif slot:
            self.put(slot)

    # Giving memory back

    def _return_idle(self) -> None:
        """Forget slots unused for a whole period. One that the peer still holds is the peer's."""
        idle = []
        for slot in self._at_rest():
            if not slot.recent:
                idle.append(slot)
                self._owned[slot.shape] -= 1
                if not self._lent.pop(slot.number, None):
                    self._free[slot.shape].remove(slot)
            slot.recent = False
        self._sweep = None
        if self._owned.total():
            self._sweep = self._loop.call_later(memory.IDLE, self._return_idle)
        if idle:
            self._wire.signal(b"".join(frame(RETURN, slot.number) for slot in idle))
            _dispose(idle)
            self._wake()

    def _at_rest(self) -> list[Slot]:
        return [*self._lent.values(), *(slot for free in self._free.values() for slot in free)]

    def close(self) -> None:
        """Nothing of a lost peer's is written again."""
        self._closed = True
        if self._sweep is not None:
            self._sweep.cancel()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        _dispose(self._at_rest())
        self._lent.clear()
        self._free.clear()


def _sizes(nbytes: int, on_device: bool) -> list[int]:
    """The slots that suit a block, best first. A host slot stays with the receiver, so it fits."""
    if on_device:
        return DEVICE_SIZES[bisect_left(DEVICE_SIZES, nbytes) :]
    return [memory.size_class(nbytes)]


def _dispose(slots: list[Slot]) -> None:
    garbage = [slot.memory for slot in slots]
    for slot in slots:
        slot.memory = None
    packing.dispose(garbage)


class ReceiverBuffers:
    """The slots that one peer may write."""

    def __init__(self, wire: Wire, local: bool, landing: ReceiveDevice) -> None:
        self._wire = wire
        self._local = local
        self._landing = landing
        self._loop = asyncio.get_running_loop()
        self._slots: dict[int, Slot] = {}
        self._in_use: set[int] = set()
        self._released: deque[int] = deque()
        self._retired: set[int] = set()
        """Those of `_released` that a fork has made private, and that can't be used again."""
        self._bytes = {False: 0, True: 0}
        self._last_number = 0
        self._closed = False

    def wanted(self, shape: Shape) -> None:
        on_device, size = shape
        if size <= INLINE or (on_device and size not in DEVICE_SIZES):
            raise damaged(f"a slot of {size} bytes")
        device = self._landing.device() if on_device else None
        if not self._local or (device is None if on_device else not segments.available()):
            self._deny(shape, for_good=True)
        elif not self._has_room(shape):
            self._deny(shape)
        elif device is not None:
            self._count(shape, +1)
            sharing = packing.off_loop(_device.backend.share, size, device)
            sharing.add_done_callback(partial(self._shared, shape))
        else:
            try:
                mapped, descriptor = segments.create(size)
            except OSError:
                self._deny(shape)
                return
            self._count(shape, +1)
            grant = self._grant(shape, mapped, segments.name_of(descriptor))
            self._wire.write_descriptor(grant, descriptor)

    def _has_room(self, shape: Shape) -> bool:
        on_device, size = shape
        return (
            self._bytes[on_device] + size <= LINK_BYTES[on_device]
            and counters[_COUNTER[on_device]] + size <= PROCESS_BYTES[on_device]
            and len(self._slots) < LINK_SLOTS
            and len(segments.mappings) < MAPPINGS
            and self._wire.descriptors < MAX_WANTS
        )

    def _shared(self, shape: Shape, sharing: asyncio.Future[tuple[torch.Tensor, bytes]]) -> None:
        if sharing.cancelled() or sharing.exception() or self._closed:
            self._count(shape, -1)
            self._deny(shape)
        else:
            self._wire.signal(self._grant(shape, *sharing.result()))

    def _grant(self, shape: Shape, mapped: object, handle: bytes) -> bytes:
        self._last_number = number = self._last_number + 1
        self._slots[number] = Slot(number, shape, mapped)
        return frame(GRANT, shape[1], number.to_bytes(8, "little") + handle, kind=shape[0])

    def _deny(self, shape: Shape, for_good: bool = False) -> None:
        self._wire.signal(frame(DENY, shape[1], bytes([for_good]), kind=shape[0]))

    def _count(self, shape: Shape, sign: int) -> None:
        self._bytes[shape[0]] += sign * shape[1]
        counters[_COUNTER[shape[0]]] += sign * shape[1]

    def claim(self, number: int, nbytes: int) -> Slot:
        """The slot that the peer says it has filled."""
        slot = self._slots.get(number)
        if slot is None or number in self._in_use or not 0 < nbytes <= slot.shape[1]:
            raise damaged(f"{nbytes} bytes in slot {number}, which is not the peer's to fill so")
        self._in_use.add(number)
        return slot

    def lease(self, slot: Slot, nbytes: int) -> memoryview:
        """A host slot as the tensors' own memory, released after their last view."""
        return segments.lease(slot.memory, nbytes, partial(self._lease_ended, slot.number))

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

    def release(self, slot: Slot, first: Callable[[], None] | None = None) -> None:
        """The slot's content is no longer needed. On the loop.

        A message that `first` sends, or a task that it wakes, takes word of it along.
        """
        self._released.append(slot.number)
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
            self._wire.gather(frame(RELEASE, number, kind=retired))

    def _announce(self) -> None:
        if self._released:
            self.gather_releases()
            self._wire.signal(b"")

    def returned(self, number: int) -> None:
        """The slot leaves the pool. Tensors that live in it keep it mapped."""
        if slot := self._slots.pop(number, None):
            self._in_use.discard(number)
            self._count(slot.shape, -1)
            if slot.shape[0]:
                # The peer unmaps in the background, and CUDA wants that done before the free.
                self._loop.call_later(_UNMAP_TIME, [slot].clear)
            else:
                garbage, slot.memory = [slot.memory], None
                packing.dispose(garbage)

    def disown(self) -> None:
        """In a forked child: a segment lasts only as long as the tensors in it."""
        self._closed = True
        self._slots = {number: slot for number, slot in self._slots.items() if slot.shape[0]}

    def close(self) -> None:
        self._closed = True
        for slot in self._slots.values():
            self._count(slot.shape, -1)
        garbage, self._slots = [self._slots], {}
        if garbage[0]:
            packing.dispose(garbage)
