"""The receiver's side of the pools: it makes slots, within bounds, and says when they are free."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from aiotensor import _device
from aiotensor._transport import memory, segments
from aiotensor._transport.frames import DENY, GRANT, INLINE, RELEASE, damaged, frame
from aiotensor._transport.landing import ReceiveDevice
from aiotensor._transport.limits import GiB
from aiotensor._transport.slots import DEVICE_SIZES, MAX_WANTS, Shape, Slot
from aiotensor._transport.wire import Wire

LINK_BYTES = {False: 4 * GiB, True: GiB // 2}
"""What one link's pool may hold: on the host, and on a device."""
PROCESS_BYTES = {False: 8 * GiB, True: 2 * GiB}
LINK_SLOTS = 2048
MAPPINGS = 16384
"""Segments mapped in this process, kept tensors' included. Each takes up to two of the 65,530
mappings that Linux allows."""

_COUNTER = {False: "shared_memory_pool_bytes", True: "device_ipc_pool_bytes"}
_UNMAP_TIME = 1.0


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
            sharing = memory.off_loop(_device.backend.share, size, device)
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
            and memory.counters[_COUNTER[on_device]] + size <= PROCESS_BYTES[on_device]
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
        memory.counters[_COUNTER[shape[0]]] += sign * shape[1]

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
                memory.dispose(garbage)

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
            memory.dispose(garbage)
