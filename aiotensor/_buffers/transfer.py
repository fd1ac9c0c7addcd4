"""Moving the tensors of a value between devices without blocking the loop.

`Tensor.to` blocks its thread behind running kernels when host memory is pageable. So a small value
goes through pinned memory on the loop (`small_copies`), and a large one on a worker thread, in a
pipeline of pinned chunks on a stream that runs no kernels.

The invariant: what arrives is what the tensors held at the call. Before `move` returns, each is
copied, or borrowed and later checked for changes.

The transport's `send_device` has a pipeline of pinned chunks too, and shares no code with this one.
That runs on the loop and yields at every wait, since a socket sets its pace, and its chunks are
frames of bytes. This one blocks a thread, and keeps each tensor's dtype and strides.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

import numpy
import torch
from torch.nn.utils.rnn import PackedSequence

from aiotensor import _device
from aiotensor._buffers.borrowed import Borrowed, borrow
from aiotensor._buffers.small_copies import download, upload
from aiotensor._device import Event
from aiotensor._errors import DeviceError
from aiotensor._futures.future import Future, ready
from aiotensor._futures.interop import settle
from aiotensor._futures.threads import background
from aiotensor._internals.extents import address_of, require_elements
from aiotensor._internals.tensor_keys import KEYS, impl_of
from aiotensor._state import default_modes
from aiotensor._tree import Tree

T = TypeVar("T")

_INLINE_BYTES = 2 << 20
_INLINE_TENSORS = 16
"""Up to this much is copied on the loop. A choice: beyond it, a thread is worth waking."""
_NOT_SMALL = 1 << 62
"""Counts as the size of a tensor that is more than strided elements."""

_CHUNK = 16 << 20
"""Bytes in one pinned chunk. A choice: at 50 GB/s it travels for 0.3 ms, far longer than a launch
takes, while pinning a whole large tensor would be slow (120 ms for 256 MiB)."""
_CHUNKS_IN_FLIGHT = 3
"""One that the host copies, one that travels, and one queued so that the device never waits."""
_BORROWED_FROM = 512 << 10
"""A smaller host tensor is copied at the call, which costs little more than borrowing it."""

InFlight: TypeAlias = deque[tuple[Event, torch.Tensor, torch.Tensor | None]]
"""Each travelling chunk's event, its pinned memory, and the host memory that it is bound for."""
Finish: TypeAlias = Callable[[list[torch.Tensor]], Any]
"""Makes the result from the copies."""

_first: Finish = itemgetter(0)


def to(tree: T, device: torch.device | str | int) -> Future[T]:
    """`tree` with each tensor moved to `device`, as `Tensor.to` would move it.

    `tree` is left as it is: a module in it arrives as a copy, with parameters of its own.

    What arrives is what the tensors held at the call. Device tensors are read in stream order, so
    later kernels may overwrite them. A large host tensor may be borrowed: if it changes before it
    has been read, the future fails with `RuntimeError`. Cancelling doesn't stop the copies.
    """
    return move(tree, device, private=False)


def move(tree: T, device: torch.device | str | int, *, private: bool) -> Future[T]:
    """`to`. `private` promises that nobody else can reach the host tensors, which saves a copy."""
    backend = _device.backend
    index = backend.index(device)
    # A lone tensor with no graph needs no searching and no rebuilding.
    parsed = None if isinstance(tree, torch.Tensor) and not tree.requires_grad else Tree(tree)
    leaves: list[Any] = [tree] if parsed is None else parsed.leaves
    sources, nbytes, from_host = [], 0, True
    kept_on_host = parsed and {id(each.batch_sizes) for each in parsed.instances(PackedSequence)}
    for tensor in leaves:
        if kept_on_host and id(tensor) in kept_on_host:
            continue
        if index is not None and type(tensor) is torch.Tensor and address_of(tensor):
            nbytes += tensor.nbytes
        elif tensor.is_cpu if index is None else backend.device_of(tensor) == index:
            continue
        else:
            require_elements(tensor)
            nbytes += tensor.nbytes if _is_plain(tensor) else _NOT_SMALL
            from_host = from_host and tensor.is_cpu
        sources.append(tensor)
    if not sources:
        return ready(tree)
    future: Future[T] = Future()
    small = len(sources) <= _INLINE_TENSORS and nbytes <= _INLINE_BYTES
    finish: Finish = _first
    if parsed is not None:
        if leaves[0] is not tree and not (small and index is not None):
            # The value is rebuilt later, and by then the caller may have reused its containers.
            parsed = Tree(parsed.rebuild({id(tensor): tensor for tensor in sources}))
        finish = partial(_rebuild, parsed, sources, torch.is_grad_enabled())
    if not small:
        return _move_large(future, sources, leaves, index, finish, private)

    with default_modes(), backend.capture_safe():
        try:
            if index is None:
                value = tree if parsed is None else leaves
                download(sources, nbytes, value, future._loop, partial(_deliver, future, finish))
            elif not from_host:
                future.set_result(
                    finish([upload_at_once(each.detach(), index) for each in sources])
                )
            elif parsed is not None:
                future.set_result(finish(upload(sources, nbytes, index, future._loop).value))
            else:
                work = upload(sources, nbytes, index, future._loop)
                [work.value] = work.value
                future._publish(work)
        except DeviceError as fault:
            future._fail(fault)
    return future


def _deliver(future: Future[Any], finish: Finish, moved: list[torch.Tensor] | DeviceError) -> None:
    if isinstance(moved, DeviceError):
        future._fail(moved)
    elif finish is _first:
        future._set_host_result(moved[0])
    elif not future.done():
        with default_modes():
            settle(future, partial(finish, moved))


def _move_large(
    future: Future[T],
    sources: list[torch.Tensor],
    leaves: list[torch.Tensor],
    index: int | None,
    finish: Finish,
    private: bool,
) -> Future[T]:
    borrowed: list[Borrowed] = []

    def move_and_check() -> T:
        moved = _move_all(held, index)
        if any(each.changed() for each in borrowed):
            raise RuntimeError(
                "a host tensor was changed while aiotensor.to() was reading it: leave it alone "
                "until the future is set, or pass a clone"
            )
        value: T = finish(moved)
        return value

    def move_off_loop() -> Future[T]:
        # On a stream that runs no kernels, so the copies neither wait for kernels nor delay them.
        with _copying_on(index):
            return background(move_and_check)

    with default_modes(), _device.backend.capture_safe():
        # torch never frees pinned memory, so no more is taken than the chunks would take.
        on_host = sum(tensor.nbytes for tensor in sources if tensor.is_cpu and _is_plain(tensor))
        pin = on_host <= _CHUNK * _CHUNKS_IN_FLIGHT
        held = []
        for tensor in sources:
            if not tensor.is_cpu:
                held.append(_snapshot(tensor.detach()))
            else:
                held.append(tensor.detach() if private else _borrow_or_copy(tensor, borrowed, pin))
        if all(tensor.is_cpu for tensor in leaves):
            return move_off_loop()
        taken = ready((held, leaves))

    def proceed(_: object) -> None:
        if not (future._inherit_failure(taken) or future.done()):
            settle(future, move_off_loop)

    taken.add_done_callback(proceed)
    return future


def _copying_on(device: int | None) -> AbstractContextManager[None]:
    """Make a device current, with a stream that runs no kernels."""
    return nullcontext() if device is None else _device.placed(_device.backend.copy_stream(device))


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is nothing but strided elements, on the host or one of our devices."""
    backend = _device.backend
    if type(tensor) is torch.Tensor and KEYS[impl_of(tensor) >> 3] in backend.dense_keys:
        return True
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, backend.tensor_type)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and (tensor.is_cpu or backend.device_of(tensor) is not None)
    )


def _layout(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides that `Tensor.to` would give a copy."""
    if tensor.is_contiguous():
        return tensor.stride()
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return torch.empty_like(meta).stride()


def _padded(tensor: torch.Tensor) -> int:
    """Empty bytes can't be viewed as another dtype."""
    return tensor.nbytes or tensor.element_size()


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    memory = _device.backend.pinned(_padded(tensor))
    return memory.view(tensor.dtype).as_strided(tensor.shape, _layout(tensor))


def _pageable_like(tensor: torch.Tensor) -> torch.Tensor:
    # NumPy asks for huge pages, which makes first touching the memory several times cheaper.
    memory = torch.from_numpy(numpy.empty(_padded(tensor), numpy.uint8))
    return memory.view(tensor.dtype).as_strided(tensor.shape, _layout(tensor))


def _chunks(*dense: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching runs of the memory of tensors that have one layout."""
    step = _CHUNK // dense[0].element_size()
    return zip(*(each.as_strided((each.numel(),), (1,)).split(step) for each in dense), strict=True)


def upload_at_once(tensor: torch.Tensor, device: int) -> torch.Tensor:
    # First, since memory can be pinned only once a device is in use.
    target = _device.backend.empty_like(tensor, device)
    source = _pinned_like(tensor).copy_(tensor) if tensor.is_cpu else tensor
    return target.copy_(source, non_blocking=True)


def _borrow_or_copy(tensor: torch.Tensor, borrowed: list[Borrowed], pin: bool) -> torch.Tensor:
    """A host tensor's present value: borrowed if it can be, and otherwise copied."""
    if not _is_plain(tensor):
        return tensor.detach().clone()
    if tensor.nbytes >= _BORROWED_FROM and (lent := borrow(tensor)):
        borrowed.append(lent)
        return lent.tensor
    return (_pinned_like if pin else _pageable_like)(tensor).copy_(tensor.detach())


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """Take a device tensor's present value, in stream order."""
    try:
        return tensor.clone()
    except torch.OutOfMemoryError:
        if not _is_plain(tensor):
            raise
    return _pinned_like(tensor).copy_(tensor, non_blocking=True)


def _move_all(tensors: Sequence[torch.Tensor], device: int | None) -> list[torch.Tensor]:
    """On a worker thread; device tensors among `tensors` are complete."""
    backend = _device.backend
    moved = []
    in_flight: InFlight = deque()
    with backend.capture_safe():
        for tensor in tensors:
            origin = backend.device_of(tensor)
            if not _is_plain(tensor) or (origin is not None and device is not None):
                moved.append(_move_whole(tensor, device))
            elif device is not None:
                moved.append(_upload(tensor, device, in_flight))
            elif origin is not None:
                moved.append(_download(tensor, origin, in_flight))
            else:
                moved.append(tensor.clone())
        _finish_chunks(in_flight, leave=0)
    return moved


def _finish_chunks(in_flight: InFlight, leave: int) -> None:
    """Wait for the oldest chunks, and empty those that came from a device."""
    while len(in_flight) > leave:
        event, stage, into = in_flight.popleft()
        _device.backend.synchronize(event)
        if into is not None:
            into.copy_(stage)


def _move_whole(tensor: torch.Tensor, device: int | None) -> torch.Tensor:
    backend = _device.backend
    with _copying_on(backend.device_of(tensor)):
        if device is None:
            return tensor.to("cpu")
        moved = tensor.to(backend.device(device))
    backend.synchronize(backend.record(backend.current_stream(device)))
    return moved


def _upload(tensor: torch.Tensor, device: int, in_flight: InFlight) -> torch.Tensor:
    """Fill one pinned chunk while the ones before it travel."""
    backend = _device.backend
    stream = backend.current_stream(device)
    target = backend.empty_like(tensor, device)
    if target.stride() != tensor.stride():
        tensor = torch.empty_like(tensor).copy_(tensor)
    pinned = backend.is_pinned(tensor)
    for piece, into in _chunks(tensor, target):
        _finish_chunks(in_flight, leave=_CHUNKS_IN_FLIGHT - 1)
        stage = piece if pinned else _pinned_like(piece).copy_(piece)
        into.copy_(stage, non_blocking=True)
        in_flight.append((backend.record(stream), stage, None))
    return target


def _download(tensor: torch.Tensor, device: int, in_flight: InFlight) -> torch.Tensor:
    """Empty one pinned chunk while the next ones travel. `tensor` is dense."""
    backend = _device.backend
    stream = backend.copy_stream(device)
    target = _pageable_like(tensor)
    with _device.placed(stream):
        for piece, into in _chunks(tensor, target):
            _finish_chunks(in_flight, leave=_CHUNKS_IN_FLIGHT - 1)
            stage = _pinned_like(piece).copy_(piece, non_blocking=True)
            in_flight.append((backend.record(stream), stage, into))
    return target


class _Moved(torch.autograd.Function):
    """Joins a finished copy to its source's graph."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, copy: list[torch.Tensor]) -> torch.Tensor:
        ctx.device = source.device
        return copy.pop().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.to(ctx.device), None


def _rebuild(
    tree: Tree, sources: list[torch.Tensor], differentiable: bool, moved: list[torch.Tensor]
) -> Any:
    modules = tree.instances(torch.nn.Module)
    owned = {id(each) for module in modules for each in module.parameters(recurse=False)}
    replacements: dict[int, torch.Tensor] = {}
    for source, copy in zip(sources, moved, strict=True):
        if id(source) in owned:
            copy = torch.nn.Parameter(copy, source.requires_grad)
        elif differentiable and source.requires_grad:
            copy = _Moved.apply(source, [copy])  # type: ignore[no-untyped-call]
        replacements[id(source)] = copy
    return tree.rebuild(replacements)
