"""Copying a few small tensors between the host and devices, from the loop.

Such a copy takes a device a few microseconds, and each call into torch takes as long. So the bytes
go by their addresses through a pinned buffer that is kept for the next copy, and a copy that is
done in less time than a suspension takes suspends nobody.

torch knows nothing of these copies. The invariant that takes the place of its care: a buffer is
neither reused nor freed until the events behind its copies have fired.

Call these functions in default modes, and `capture_safe`.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeAlias

import torch
from torch import Tensor

from aiotensor import _device
from aiotensor._device.position import footprint_of
from aiotensor._errors import DeviceError
from aiotensor._futures.device_value import NOTHING, DeviceValue, record_value
from aiotensor._futures.poller import poller_of
from aiotensor._internals.address_space import bytes_of
from aiotensor._internals.tensor_keys import KEYS, ORDINARY, impl_of

Arrived: TypeAlias = Callable[[DeviceError | None], None]

_SMALLEST = 512
"""Buffers come in powers of two, from the size of torch's smallest block on a device. Any number
may be in flight, and torch never frees pinned memory."""
_SPARE = 4
"""How many of each size are kept. A choice: torch's allocator caches the rest, a little dearer."""
_SEARCHED = 16
"""The oldest buffers in use, that are searched for abandoned ones. It bounds the search's cost."""

_spare: defaultdict[int, list[tuple[Tensor, memoryview]]] = defaultdict(list)
_device.on_change.append(_spare.clear)
_in_use: dict["_Buffer", None] = {}
"""The oldest first. One whose device faults stays here for good."""


class _Buffer:
    """Pinned memory for one call's copies."""

    __slots__ = ("_arrived", "_poller", "_spare", "_unfired", "_work", "memory", "view")

    def __init__(self, nbytes: int) -> None:
        size = 1 << (nbytes - 1).bit_length() if nbytes > _SMALLEST else _SMALLEST
        self._spare = _spare[size]
        try:
            self.memory, self.view = self._spare.pop()
        except IndexError:
            for abandoned in filter(_Buffer._is_abandoned, [*islice(_in_use, _SEARCHED)]):
                _in_use.pop(abandoned, None)
            if not _device.backend.active_devices():
                self._spare = []  # It can't be pinned yet, and would make later copies block.
            self.memory = _device.backend.pinned(size)
            self.view = bytes_of(self.memory)
        self._work: DeviceValue | None = None
        """It holds the memory on the devices."""
        _in_use[self] = None

    def _is_abandoned(self) -> bool:
        """Whether its copies are done, but its loop was closed before it could see that."""
        if (work := self._work) is None or not self._poller.loop.is_closed():
            return False
        try:
            return all(map(self._poller.backend.query, work.events.values()))
        except DeviceError:
            return False

    def release_after(
        self, work: DeviceValue, loop: asyncio.AbstractEventLoop, arrived: Arrived | None = None
    ) -> None:
        """Once `work` is done, call `arrived` and give the memory back. That may be now."""
        self._poller = poller = poller_of(loop)
        self._work, self._arrived = work, arrived
        if poller.fire_at_once(work.events.values()):
            work.events, self._unfired = NOTHING, 1
            self._event_fired(None)
        else:
            self._unfired = len(work.events)
            for stream, event in work.events.items():
                poller.watch(stream, event, self, work.since)

    def _event_fired(self, fault: DeviceError | None) -> None:
        self._unfired = self._unfired - 1 if fault is None else -1
        if self._unfired > 0:
            return
        arrived, self._arrived, self._work = self._arrived, None, None
        if arrived is not None:
            arrived(fault)
        if not self._unfired:
            del _in_use[self]
            if len(self._spare) < _SPARE:
                self._spare.append((self.memory, self.view))


def _dense(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy beside it, whose memory is its elements as `empty_like` lays them out."""
    if tensor.is_contiguous() and (
        KEYS[impl_of(tensor) >> 3] in ORDINARY
        or (tensor.data_ptr() and not (tensor.is_conj() or tensor.is_neg()))
    ):
        return tensor
    return torch.empty_like(tensor).copy_(tensor.detach())


def upload(
    sources: Sequence[Tensor], nbytes: int, device: int, loop: asyncio.AbstractEventLoop
) -> DeviceValue:
    """Copy host tensors to `device`, in stream order. The value is the list of the copies."""
    backend, sources = _device.backend, [*map(_dense, sources)]
    # First, since memory can be pinned only once a device is in use.
    targets = [backend.empty_like(source, device) for source in sources]
    buffer, stream, start = _Buffer(nbytes), backend.current_stream(device), 0
    for source, target in zip(sources, targets):  # noqa: B905  (`strict` is a slow call)
        if (stop := start + source.nbytes) > start:
            buffer.view[start:stop] = bytes_of(source)
            backend.copy_bytes(target, 0, buffer.memory, start, stop, stream)
        start = stop
    events, footprint = {stream: backend.record(stream)}, footprint_of(False, device)
    work = DeviceValue(targets, backend.here().placement, footprint, {device: targets}, events)
    buffer.release_after(work, loop)
    return work


def download(
    sources: Sequence[Tensor],
    nbytes: int,
    value: object,
    loop: asyncio.AbstractEventLoop,
    deliver: Callable[[list[Tensor] | DeviceError], None],
) -> None:
    """Read device tensors in stream order, and `deliver` pageable copies, perhaps at once.

    That also waits for the work behind the rest of `value`, which holds the sources.
    """
    backend, sources = _device.backend, [*map(_dense, sources)]
    buffer, start = _Buffer(nbytes), 0
    for source in sources:
        if size := source.nbytes:
            stream = backend.current_stream(source.device.index)
            backend.copy_bytes(buffer.memory, start, source, 0, size, stream)
        start += size
    work = record_value(value, True, None)
    targets = [backend.host_like(source) for source in sources]

    def arrived(fault: DeviceError | None) -> None:
        start = 0
        for target in () if fault else targets:
            if size := target.nbytes:
                bytes_of(target)[:] = buffer.view[start : start + size]
            start += size
        deliver(fault or targets)

    buffer.release_after(work, loop, arrived)
