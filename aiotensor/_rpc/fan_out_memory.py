"""Segments that one process writes and several read, so that `rpc_all` copies a tensor only once.

What arrives must be the receiver's alone. So each reader maps the segment copy-on-write, and keeps
its own writes; and the writer fills it again only after every reader has given it back. One that a
reader never gives back, as after a fork or a lost connection, is never written again.

Mapping costs more than copying (7 ms against 4 for 64 MiB), and so does filling new memory. So the
writer keeps its segments and the readers their mappings, until they have been idle for a while.
A reader opens a segment through `/proc`, where the writer holds its descriptor.
"""

import asyncio
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, ClassVar

import numpy as np

from aiotensor._buffers import memory
from aiotensor._internals import memory_maps
from aiotensor._internals.page_map import has_private_pages
from aiotensor._transport import segments

_MOST_SEGMENTS = 32
"""Each holds a descriptor. A choice: a model's weights take a few, and several may be in flight."""


class _Spares:
    """Things that wait for their next use, by key. One goes after an idle period or two."""

    def __init__(self) -> None:
        self._recent: dict[object, list[Any]] = {}
        self._older: dict[object, list[Any]] = {}

    def take(self, key: object) -> Any:
        spares = self._recent.get(key) or self._older.get(key)
        return spares.pop() if spares else None

    def put(self, key: object, spare: object) -> None:
        if not (self._recent or self._older):
            self._sweep_later()
        self._recent.setdefault(key, []).append(spare)

    def _sweep_later(self) -> None:
        asyncio.get_running_loop().call_later(memory.IDLE, self._sweep, context=Context())

    def _sweep(self) -> None:
        self._older, self._recent = self._recent, {}
        if self._older:
            self._sweep_later()


_spares: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Spares]
_spares = weakref.WeakValueDictionary()
"""Each lives by its timer alone, and so ends with its loop."""


def _spares_of(loop: asyncio.AbstractEventLoop) -> _Spares:
    return _spares.setdefault(loop, _Spares())


def _soon(loop: asyncio.AbstractEventLoop, pid: int, fn: Callable[[], None]) -> None:
    """A lease may end on any thread, inside the collector, or in a forked child."""
    if os.getpid() == pid:
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(fn, context=Context())


# The writer


class Segment:
    alive: ClassVar[weakref.WeakSet["Segment"]] = weakref.WeakSet()

    def __init__(self, size: int) -> None:
        self.memory, descriptor = segments.create(size)
        weakref.finalize(self, _close, os.getpid(), descriptor).atexit = False
        self.name = os.getpid(), descriptor, os.fstat(descriptor).st_ino, size
        """What a reader opens it by."""
        self.readers = 0
        """Those that it was sent to, and that have not given it back."""
        self.alive.add(self)


def _close(pid: int, descriptor: int) -> None:
    if os.getpid() == pid:  # A child has closed it at the fork.
        os.close(descriptor)


def take(loop: asyncio.AbstractEventLoop, nbytes: int) -> tuple[Segment, memoryview] | None:
    """A segment to fill, and its lease, which must outlast every reader's loan."""
    size = memory.size_class(nbytes)
    segment = _spares_of(loop).take(size)
    if segment is None:
        if not segments.available() or len(Segment.alive) >= _MOST_SEGMENTS:
            return None
        try:
            segment = Segment(size)
        except OSError:
            return None

    def put_back() -> None:
        if not segment.readers:
            _spares_of(loop).put(size, segment)

    return segment, memory.lease(
        segment.memory, nbytes, partial(_soon, loop, os.getpid(), put_back)
    )


# A reader

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def _open(pid: int, descriptor: int, inode: int, size: int) -> int:
    own = os.open(f"/proc/{pid:d}/fd/{descriptor:d}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(own)
        if (status.st_ino, status.st_size) != (inode, size) or memory_maps.can_shrink(own):
            raise OSError("the caller has given up its shared arguments")
    except BaseException:
        os.close(own)
        raise
    return own


def can_open(*name: int) -> bool:
    with suppress(OSError):
        os.close(_open(*name))
        return True
    return False


class _PrivateMapping:
    """A segment as this process sees it: the writer's pages, but for those written here."""

    def __init__(self, name: Sequence[int]) -> None:
        self.size = size = name[-1]
        descriptor = _open(*name)
        try:
            self._region = segments._map(descriptor, size, mmap.MAP_PRIVATE)
        finally:
            os.close(descriptor)
        self.address = self._region.address
        data = self.address, False
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1"}


def lease(
    loop: asyncio.AbstractEventLoop, name: Sequence[int], ended: Callable[[bool, bool], None]
) -> memoryview:
    """A segment's memory. After its last view, the loop calls `ended(reusable, written)`."""
    mapping = _spares_of(loop).take(key := tuple(name)) or _PrivateMapping(name)
    forks = _forks
    memory_maps.set_inherited(mapping.address, mapping.size, True)

    def end() -> None:
        # A child may still read it, and would see the writer's next tensors.
        reusable = forks == _forks
        written = has_private_pages(mapping.address, mapping.size)
        if reusable and written is False:
            memory_maps.set_inherited(mapping.address, mapping.size, False)
            _spares_of(loop).put(key, mapping)
        ended(reusable, written is not False)

    return memory.lease(np.asarray(mapping), mapping.size, partial(_soon, loop, os.getpid(), end))
