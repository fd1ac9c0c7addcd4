"""The sender's side of the pools: slots of the peer's memory that this process may write.

The receiver owns every slot, so what it has received outlives the sender.

    WANT ->   <- GRANT or DENY      SLOT ->   <- RELEASE      RETURN ->
"""

import asyncio
import os
import socket
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

from aiotensor import _device
from aiotensor._transport import memory, segments
from aiotensor._transport.frames import PIECE, RETURN, SLOT, WANT, damaged, frame
from aiotensor._transport.memory import MiB
from aiotensor._transport.sockets import Socket
from aiotensor._transport.wire import Wire

DEVICE_SIZES = [MiB << n for n in range(1, 7)]
"""Device slots come in these sizes. A larger block goes in pieces."""
DEVICE_SLOTS = 4
"""Of each size, on one link."""
MAX_WANTS = 64
"""Unanswered WANTs on one link, which bounds the descriptors in flight."""
RETRY = 1.0
"""Seconds after a refusal in which nothing more is asked for."""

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
            large = nbytes >= memory.THREADED and not on_device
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
        memory.counters["device_ipc_bytes" if slot.shape[0] else "shared_memory_bytes"] += nbytes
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
            attaching = memory.off_loop(_device.backend.attach, handle)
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
    memory.dispose(garbage)
