"""Host memory: leases, a cache of warm private buffers, and copies on several threads."""

import asyncio
import os
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from aiotensor import _device
from aiotensor._errors import AiotensorError, DeviceError, Overloaded
from aiotensor._internals.address_space import ADDRESS_SPACE, bytes_of
from aiotensor._state import default_modes
from aiotensor._transport.frames import ALIGN, INLINE

Array: TypeAlias = np.ndarray[Any, Any]
Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
Pinned: TypeAlias = tuple[torch.Tensor, memoryview]
"""The same bytes twice. The view keeps them alive too."""

T = TypeVar("T")

MiB = 1 << 20
IDLE = 5.0
"""Pooled memory goes back between one and two of these periods after its last use."""
CACHE_BYTES = 256 * MiB
THREADED = 4 * MiB
"""Copies from this size up use several threads."""
MAX_KEPT = 32
"""A part keeps at most this many times its own size alive."""

counters: Counter[str] = Counter()
"""Process-wide figures for `stats`."""

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_PIECE = 2 * MiB
_THREADS = min(_CORES, 4)


class Staging:
    """Pinned memory from torch's cache. The last small buffer is kept, which saves asking."""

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
        """No copy and no view uses it any more."""
        if len(pinned[1]) <= INLINE:
            self._spare = pinned


def explain(error: BaseException, side: str) -> AiotensorError:
    """The error for a message whose tensors could not be allocated or copied."""
    if isinstance(error, AiotensorError):
        return error
    explained: AiotensorError
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        explained = Overloaded(f"the {side} has no memory for a message's tensors: {error}")
    else:
        explained = DeviceError(f"the {side} could not copy a message's tensors: {error!r}")
    explained.__cause__ = error
    return explained


def size_class(nbytes: int) -> int:
    """Round up to a power of two, or above 4 MiB to a quarter step between two."""
    bits = (nbytes - 1).bit_length()
    step = 1 << (bits if bits <= 22 else bits - 3)
    return nbytes + -nbytes % step


class _Lease:
    """The owner of leased memory, at the root of every view of it.

    It must not be an array: NumPy gives a view of a view the base of the first, and so skips
    arrays on the way to the root. Every library stops at an owner that it can't see through.
    """

    __slots__ = ("__array_struct__", "_end")

    def __init__(self, memory: Bytes, end: Callable[[], None]) -> None:
        self._end = end
        self.__array_struct__ = memory.__array_struct__  # This keeps `memory` alive.

    def __del__(self) -> None:
        self._end()


def lease(memory: Bytes, nbytes: int, end: Callable[[], None]) -> memoryview:
    """The start of `memory`. `end` runs after its last use: on any thread, so it takes no lock."""
    return np.asarray(_Lease(memory[:nbytes], end)).data


def split(block: memoryview, spans: Sequence[tuple[int, int]]) -> list[memoryview]:
    """The parts of a received block. One that is too small to keep it all alive is copied out."""
    smallest = size_class(len(block)) / MAX_KEPT
    return [
        block[start:end] if end - start >= smallest else memoryview(bytearray(block[start:end]))
        for start, end in spans
    ]


class _Cache:
    """Private buffers whose pages are already there: page faults cost more than the copy."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._free: dict[int, deque[tuple[float, Bytes]]] = {}

    def take(self, nbytes: int) -> memoryview:
        """Private, aligned memory with unknown content."""
        if nbytes <= INLINE:
            return memoryview(bytearray(nbytes))
        size = size_class(nbytes)
        try:
            _, memory = self._free.setdefault(size, deque()).pop()
            self.nbytes -= size
        except IndexError:
            memory = np.empty(size + ALIGN, np.uint8)
            memory = memory[-memory.ctypes.data % ALIGN :][:size]
        return lease(memory, nbytes, partial(self._put, memory))

    def _put(self, memory: Bytes) -> None:
        if self.nbytes + len(memory) <= CACHE_BYTES and counters["links"]:
            self.nbytes += len(memory)
            self._free[len(memory)].append((monotonic(), memory))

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


def _start_afresh() -> None:
    global _helpers
    _helpers = ThreadPoolExecutor(_THREADS + 2, "aiotensor-copy")
    counters.clear()


_helpers: ThreadPoolExecutor
_start_afresh()
os.register_at_fork(after_in_child=_start_afresh)


def copy(
    target: memoryview, source: memoryview, use_front: Callable[[], int] | None = None
) -> None:
    """Copy between buffers of one size, from the back.

    Meanwhile this thread calls `use_front`, which says how many leading bytes need no copy now.
    """
    nbytes = len(source)
    if nbytes < THREADED:
        target[:] = source
        return
    to, of = np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8)
    step = _PIECE if use_front else -(-nbytes // _THREADS)
    _copy_on_threads(to, of, step, use_front)


def _copy_on_threads(
    to: Array, of: Array, step: int, use_front: Callable[[], int] | None = None
) -> None:
    pieces = deque((at + step, to[at:][:step], of[at:][:step]) for at in range(0, len(to), step))
    helping = []
    try:
        with suppress(RuntimeError):  # With no thread to be had, this one copies it all.
            for _ in range(_THREADS - 1):
                helping.append(_submit(_copy_pieces, pieces))
        _copy_pieces(pieces, use_front)
    finally:
        pieces.clear()
        for helper in helping:
            if not helper.cancel():
                helper.result()


def gather(target: memoryview, tensor: torch.Tensor) -> None:
    """Put a strided host tensor's elements into `target`, in row-major order.

    On a busy host, waiting for torch's OpenMP threads would take far longer than the copy.
    """
    width = tensor.element_size()
    dtype = "c16" if width == 16 else f"u{width}"
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    shape, strides = zip(*[(n, step * width) for n, step in axes if n > 1], strict=True)
    to = np.ndarray(shape, dtype, target)
    of = np.ndarray(shape, dtype, ADDRESS_SPACE, tensor.data_ptr() - 1, strides)
    if len(target) < THREADED:
        np.copyto(to, of)
    else:
        _copy_on_threads(to, of, -(-len(to) // _THREADS))


def elements_of(tensor: torch.Tensor) -> memoryview:
    """A small host tensor's elements in row-major order. The caller keeps the tensor alive."""
    if tensor.is_contiguous():
        return bytes_of(tensor)
    gather(view := memoryview(bytearray(tensor.nbytes)), tensor)
    return view


def _copy_pieces(
    pieces: deque[tuple[int, Array, Array]], use_front: Callable[[], int] | None = None
) -> None:
    """NumPy copies without the GIL. The caller works too, so a busy helper delays nothing."""
    used = 0
    while pieces:
        before, used = used, use_front() if use_front else 0
        with suppress(IndexError):  # Another thread took the last.
            while pieces[0][0] <= used:
                pieces.popleft()
            if used == before:
                np.copyto(*pieces.pop()[1:])


def _submit(fn: Callable[..., T], *args: Any) -> Future[T]:
    """Run `fn` on a helper thread, or raise `RuntimeError` and never run it.

    An executor that can't start a thread raises, but leaves the job queued for its other threads.
    """
    future: Future[T] = Future()
    job = [partial(fn, *args)]
    try:
        _helpers.submit(_run, future, job)
    except RuntimeError:
        if future.cancel():
            job.clear()
            raise
    return future


def _run(future: Future[T], job: "list[partial[T]]") -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job.pop()())
        except BaseException as error:
            future.set_exception(error)


def off_loop(fn: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    """Run a call that may block. Unlike a user's work, it is ordered after no stream.

    With no thread to be had, it runs here.
    """
    try:
        future = _submit(fn, *args)
    except RuntimeError:
        _run(future := Future(), [partial(fn, *args)])
    return asyncio.wrap_future(future)


def dispose(garbage: list[Any]) -> None:
    """Empty `garbage` off the loop, since unmapping is slow."""
    if garbage:
        try:
            _submit(garbage.clear)
        except RuntimeError:
            garbage.clear()
