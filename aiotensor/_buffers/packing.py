"""Copying tensors' elements into flat buffers, on the host or a device.

Messages, calls that wait for a connection, and object collectives all snapshot their tensors this
way. They choose the buffer and the offsets; the copying is here. The codec copies by itself only
the few small tensors that it writes into a message's body.

The invariant: each tensor's elements are in row-major order, bit for bit, and the gaps between
tensors are zeroed in any buffer that may hold another peer's data.

Host copies use NumPy, which releases the GIL, on threads of our own. On a busy host, waiting for
torch's OpenMP threads would take far longer than the copy.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import torch

from aiotensor import _device
from aiotensor._buffers.memory import MiB, cache
from aiotensor._futures.executors import ThreadPool
from aiotensor._internals.address_space import ADDRESS_SPACE, INTEGERS, bytes_of

T = TypeVar("T")
Array: TypeAlias = np.ndarray[Any, Any]
_Piece: TypeAlias = tuple[int, Array, Array]
"""Where it ends in its copy, its target and its source."""
Spans: TypeAlias = Sequence[tuple[int, int]]
"""Where each part starts and ends in a buffer, in rising order."""
Copies: TypeAlias = list[tuple[memoryview, memoryview]]
"""Targets, each with a source of its size."""

THREADED = 4 * MiB
"""Copies from this size up use several threads. One takes about half a millisecond, at the
8 ms that 64 MiB took into warm memory, which is well above the cost of waking a thread."""
_PIECE = 7 * MiB // 8
"""What a thread copies at a time. On an EPYC, pieces under 1 MiB were 5 to 10% quicker."""
_SHARED_OUT = MiB // 8
"""The least that is handed to another thread. A choice: passing the GIL takes microseconds."""
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(CORES, 4)
"""Threads for one copy, the caller included. A choice: memory bandwidth soon limits the gain."""

_helpers = ThreadPool(THREADS + 2, "copy")
"""It has threads to spare for `off_loop` and `dispose`."""


class Packable(Protocol):
    """The codec's `Part`: a strided tensor, its size, its device's index and its address."""

    @property
    def tensor(self) -> torch.Tensor: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def device(self) -> int | None: ...

    @property
    def address(self) -> int: ...


# Packing


def pack_host(
    target: memoryview,
    parts: Sequence[Packable],
    spans: Spans,
    at: int = 0,
    later: Copies | None = None,
) -> None:
    """Copy host parts to their spans, and zero the gaps from `at` to the end of the last.

    If `later` is given, large copies are only added to it. The caller passes it to `copy_all`.
    """
    copies = [] if later is None and len(target) >= THREADED else later
    for part, (start, end) in zip(parts, spans, strict=True):
        if at < start:
            target[at:start] = bytes(start - at)
        first, at = part.address - 1, end
        if start == end:
            continue
        if first < 0:
            if not part.tensor.is_contiguous():
                _gather(target[start:end], part.tensor)
                continue
            first = part.tensor.data_ptr() - 1
        if copies is None or end - start < _SHARED_OUT:
            target[start:end] = ADDRESS_SPACE[first : first + end - start]
        else:
            copies.append((target[start:end], ADDRESS_SPACE[first : first + end - start]))
    if later is None and copies:
        copy_all(copies)


def zero_gaps(target: memoryview, spans: Spans) -> None:
    """For a buffer whose parts are in place already."""
    for (_, end), (start, _) in pairwise(spans):
        if end < start:
            target[end:start] = bytes(start - end)


def pack_device(
    target: torch.Tensor, parts: Sequence[Packable], spans: Spans, stream: _device.Stream
) -> None:
    """Enqueue copies of device parts into the bytes `target`, which are pinned or on a device.

    `stream` is the current stream of the first part's device. The caller zeroes the gaps.
    """
    backend, device = _device.backend, parts[0].device
    for part, (start, end) in zip(parts, spans, strict=True):
        if start == end:
            continue
        if part.tensor.is_contiguous() and part.device == device:
            backend.copy_bytes(target, start, part.tensor, 0, end - start, stream)
        else:
            with backend.capture_safe():
                copy_elements(target[start:end], part.tensor)


def private_copy(part: Packable) -> torch.Tensor:
    """One part's bytes, in memory of their own. A device's are copied on its current stream."""
    if part.device is None:
        view = cache.take(part.nbytes)
        pack_host(view, [part], [(0, part.nbytes)])
        return torch.frombuffer(view, dtype=torch.uint8)
    target = _device.backend.empty(part.nbytes, part.device)
    if part.nbytes:
        copy_elements(target, part.tensor)
    return target


def copy_elements(target: torch.Tensor, source: torch.Tensor) -> None:
    """Put the elements of `source` into the bytes `target`, in row-major order."""
    dtype = INTEGERS.get(source.element_size(), source.dtype)
    target.view(dtype).view(source.shape).copy_(source.view(dtype), non_blocking=True)


def elements_of(tensor: torch.Tensor) -> memoryview:
    """A small host tensor's elements in row-major order. The caller keeps the tensor alive."""
    if tensor.is_contiguous():
        return bytes_of(tensor)
    _gather(view := memoryview(bytearray(tensor.nbytes)), tensor)
    return view


# Host copies


def copy(
    target: memoryview, source: memoryview, use_front: Callable[[], int] | None = None
) -> None:
    """Copy between buffers of one size, from the back.

    Meanwhile this thread calls `use_front`, which says how many leading bytes need no copy now.
    So a sender feeds the front to a socket, and copies only what the socket has no room for.
    """
    if len(source) < THREADED:
        target[:] = source
    else:
        _copy_on_threads(deque(_cut(target, source)), use_front)


def copy_all(copies: Copies) -> None:
    """Many tensors of a few MiB, as a model has, share the threads as one large one does.

    The list is emptied.
    """
    if sum([len(source) for _, source in copies]) < THREADED:
        for target, source in copies:
            target[:] = source
    else:
        _copy_on_threads(deque(piece for pair in copies for piece in _cut(*pair)))
    copies.clear()


def _cut(target: memoryview, source: memoryview) -> list[_Piece]:
    return _pieces(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8), _PIECE)


def _pieces(into: Array, elements: Array, step: int) -> list[_Piece]:
    return [
        (at + step, into[at : at + step], elements[at : at + step])
        for at in range(0, len(into), step)
    ]


def _gather(target: memoryview, tensor: torch.Tensor) -> None:
    """Put a strided host tensor's elements into `target`, in row-major order."""
    width = tensor.element_size()
    dtype = "c16" if width == 16 else f"u{width}"
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    shape, strides = zip(*[(n, step * width) for n, step in axes if n > 1], strict=True)
    into = np.ndarray(shape, dtype, target)
    elements = np.ndarray(shape, dtype, ADDRESS_SPACE, tensor.data_ptr() - 1, strides)
    if len(target) < THREADED:
        np.copyto(into, elements)
    else:
        _copy_on_threads(deque(_pieces(into, elements, -(-len(into) // THREADS))))


def _copy_on_threads(pieces: deque[_Piece], use_front: Callable[[], int] | None = None) -> None:
    helping = []
    try:
        with suppress(RuntimeError):  # If no thread can be started, this one copies it all.
            for _ in range(THREADS - 1):
                helping.append(_submit(_copy_pieces, pieces))
        _copy_pieces(pieces, use_front)
    finally:
        pieces.clear()
        for helper in helping:
            if not helper.cancel():
                helper.result()


def _copy_pieces(pieces: deque[_Piece], use_front: Callable[[], int] | None = None) -> None:
    """Copy pieces until none is left. The caller works too, so a busy pool delays nothing."""
    used = 0
    while pieces:
        before, used = used, use_front() if use_front else 0
        with suppress(IndexError):  # Another thread took the last.
            while pieces[0][0] <= used:
                pieces.popleft()
            if used == before:
                np.copyto(*pieces.pop()[1:])


# The copy threads


def _submit(fn: Callable[..., T], *args: Any) -> Future[T]:
    """Run `fn` on a copy thread, or raise `RuntimeError` and never run it.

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

    If no thread can be started, it runs here.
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
