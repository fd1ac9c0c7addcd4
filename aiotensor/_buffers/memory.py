"""Host memory that is used again: leases, a cache of private buffers, and pinned staging.

Touching fresh memory costs a page fault for each page, which is several times the cost of copying
into it. So large buffers are pooled. But a received tensor lives in its buffer, and its user may
make views of it with any library, and keep them for any time.

The invariant: a buffer is handed out as a *lease*, and returns to its pool only when the last
view of that lease has been collected. So whoever holds a lease that has no view left is the only
user of its memory, and can send it on without a copy: see `claim`.
"""

import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic, thread_time
from typing import Any, TypeAlias

import numpy as np
import torch

from aiotensor import _device
from aiotensor._internals import memory_maps
from aiotensor._internals.address_space import bytes_of
from aiotensor._internals.container import container_memory
from aiotensor._state import default_modes

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
Pinned: TypeAlias = tuple[torch.Tensor, memoryview]
"""A pinned byte tensor, and a view of it that keeps it alive too."""


MiB = 1 << 20
ALIGN = 64
"""Buffers begin at multiples of this many bytes, as torch's own host tensors do."""
SMALL = 64 << 10
"""Up to this size `malloc` reuses memory by itself: glibc maps anew only from 128 KiB up."""
IDLE = 5.0
"""Pooled memory is freed between one and two of these periods, in seconds, after its last use.
A choice: long enough to span the pauses of steady traffic."""
CACHE_BYTES = min(256 * MiB, container_memory() // 8)
"""The most unused memory that `cache` holds. A choice: four buffers of 64 MiB, if there is room."""
MAX_KEPT = 32
"""The manual's promise: a received tensor keeps at most this many times its own size alive."""
_TIMED = range(4 * MiB, 32 * MiB)
"""Sizes that may do without huge pages. NumPy asks for them from 4 MiB. The end is a choice: a
buffer that no cache of the processor holds gains most from them, at every later use."""
_SLOW_TOUCH = 1e-3
"""Seconds. In a virtual machine on an EPYC, a huge page that was new to the host took 4.5 ms."""


class Staging:
    """Pinned memory from torch's allocator. The last small buffer is kept for the next copy."""

    _spare: Pinned | None = None

    def take(self, nbytes: int) -> Pinned:
        """At least `nbytes`, with unknown content."""
        spare = self._spare
        if spare is not None and nbytes <= len(spare[1]):
            self._spare = None
            return spare
        with default_modes(), _device.backend.capture_safe():
            tensor = _device.backend.pinned(nbytes)
            return tensor, tensor.numpy().data

    def put(self, pinned: Pinned) -> None:
        """Give back memory that no copy and no view uses any more."""
        if len(pinned[1]) <= SMALL:
            self._spare = pinned


def size_class(nbytes: int) -> int:
    """Round up to a power of two, or above 4 MiB to a quarter step between two.

    Few sizes make reuse likely, and the finer steps waste at most a fifth of a large buffer.
    """
    bits = (nbytes - 1).bit_length()
    step = 1 << (bits if bits <= 22 else bits - 3)
    return nbytes + -nbytes % step


_claimable: dict[int, "weakref.ref[Lease]"] = {}
"""The leases of pooled buffers, by address."""


class Lease:
    """The owner of leased memory, at the root of every view of it.

    It must not be an array: NumPy gives a view of a view the base of the first, and so skips
    arrays on the way to the root. Every library stops at an owner that it can't see through.
    """

    __slots__ = ("__array_struct__", "__weakref__", "_address", "end", "nbytes", "origin")

    def __init__(self, memory: Bytes, end: Callable[[], object] | None) -> None:
        self.end = end
        self._address = 0
        self.origin: object = None
        """For the pool that gave it, to know it again."""
        self.nbytes = len(memory)
        self.__array_struct__ = memory.__array_struct__  # This keeps `memory` alive.

    def view(self) -> memoryview:
        return np.asarray(self).data

    def __del__(self, forget: Callable[[int, None], object] = _claimable.pop) -> None:
        forget(self._address, None)
        if self.end is not None:
            self.end()


def lease(
    memory: Bytes, nbytes: int, end: Callable[[], object], address: int = 0, origin: object = None
) -> memoryview:
    """The start of `memory`. `end` runs after its last use: on any thread, so it takes no lock.

    If the memory's `address` is given, `claim` finds the lease.
    """
    owner = Lease(memory[:nbytes], end)
    if address:
        owner._address, owner.origin = address, origin
        _claimable[address] = weakref.ref(owner)
    return np.asarray(owner).data


def bytes_keeping(tensor: torch.Tensor) -> memoryview:
    """A contiguous host tensor's memory. Unlike `bytes_of`, this and its slices keep the tensor."""
    return lease(np.frombuffer(bytes_of(tensor), np.uint8), tensor.nbytes, lambda: tensor)


def claim(address: int, nbytes: int) -> Lease | None:
    """The lease that starts at `address`, if `nbytes` would need a buffer of its size.

    It lasts while it is held, and each view is one more reference. Only the first to ask gets it.
    """
    found = _claimable.pop(address, None)
    if found is None or (owner := found()) is None:
        return None
    owner._address = 0
    size = owner.nbytes
    fits = nbytes == size or (nbytes < size and size_class(nbytes) == size_class(size))
    return owner if fits else None


def split(block: memoryview, spans: Sequence[tuple[int, int]]) -> list[memoryview]:
    """The parts of a received block. One that is too small to keep it all alive is copied out."""
    if spans[0][1] == len(block) and len(spans) == 1:
        return [block]
    smallest = size_class(len(block)) // MAX_KEPT
    return [
        block[start:end] if end - start >= smallest else memoryview(bytearray(block[start:end]))
        for start, end in spans
    ]


class _Cache:
    """Private buffers whose pages are already there: page faults cost more than the copy."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.enabled = False
        """Whether freed buffers are kept. Whoever sets it must call `trim` now and then."""
        self._small_pages_until = 0.0
        self._free: dict[int, deque[tuple[float, Bytes, int]]] = {}

    def take(self, nbytes: int) -> memoryview:
        """Private, aligned memory with unknown content."""
        if nbytes <= SMALL:
            return memoryview(bytearray(nbytes))
        size = size_class(nbytes)
        try:
            _, memory, address = self._free.setdefault(size, deque()).pop()
            self.nbytes -= size
        except IndexError:
            memory = self._allocate(size)
            address = memory.ctypes.data
        return lease(memory, nbytes, partial(self._put, memory, address), address)

    def _allocate(self, size: int) -> Bytes:
        """NumPy asks for huge pages, and the first touch of one can't be cut into slices.

        That takes milliseconds if memory must be compacted, or a hypervisor has to find it. Small
        pages then cost about as much in all, and let the loop turn.
        """
        timed = size in _TIMED and hasattr(mmap, "MADV_NOHUGEPAGE")
        if timed and monotonic() < self._small_pages_until:
            with suppress(OSError):
                pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
                pages.madvise(mmap.MADV_NOHUGEPAGE)
                return np.frombuffer(pages, np.uint8)
        memory = np.empty(size + ALIGN, np.uint8)
        if timed:
            began = thread_time()
            memory[size // 2] = 0
            if thread_time() - began > _SLOW_TOUCH:
                self._small_pages_until = monotonic() + IDLE
        return memory[-memory.ctypes.data % ALIGN :][:size]

    def _put(self, memory: Bytes, address: int) -> None:
        if self.nbytes + len(memory) <= CACHE_BYTES and self.enabled:
            self.nbytes += len(memory)
            self._free[len(memory)].append((monotonic(), memory, address))

    def trim(self, idle: float) -> None:
        """Free the buffers that have been unused for `idle` seconds."""
        for size, free in list(self._free.items()):
            try:
                while monotonic() - free[0][0] >= idle:
                    free.popleft()
                    self.nbytes -= size
            except IndexError:
                pass


cache = _Cache()
_freeing = threading.Lock()
"""Many connections may end together, and one thread is enough."""


def free_unused() -> None:
    """Give the system what `cache` and `malloc` hold unused, in the background.

    A server's requests, its loop's replies and each thread's lie in separate pools. Each keeps the
    most that it has held, so floods of different kinds would add up.
    """

    def free() -> None:
        try:
            cache.trim(0)
            memory_maps.trim_heaps()
        finally:
            _freeing.release()

    if _freeing.acquire(blocking=False):
        memory_maps.on_new_thread(free)
