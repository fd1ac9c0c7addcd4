"""Simulated devices, whose work stays pending until a test advances it.

A fake device that is always finished lets a missing wait pass. So a simulated tensor is host memory
whose operations compute at once, but are noted as kernels on the current stream, and checked
against each other as if they ran later. Only a copy to the host really waits to take effect.
"""

import asyncio
import secrets
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

import torch

from aiotensor import _device
from aiotensor._device.interface import GraphPool, Launch
from aiotensor._device.position import Stream
from aiotensor._internals.cuda_graphs import TO_COPY
from aiotensor._internals.storage_keeper import weak_storage
from aiotensor._internals.tensor_subclass import (
    NO_TORCH_FUNCTION,
    READ_SCALAR,
    UNSAFE_VIEW,
    make_subclass,
    no_dispatch,
    parse_to,
    plain,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from aiotensor.testing._simulated_streams import (
    Access,
    Block,
    Clock,
    SimulatedStream,
    SimulatedStreams,
    describe,
    here,
    merge,
)

_aten = torch.ops.aten
_NO_ACCESS = {_aten.empty_like, _aten.new_empty, _aten.new_empty_strided, UNSAFE_VIEW}
_READ_ON_HOST = {
    READ_SCALAR,
    _aten.item,
    _aten.is_nonzero,
    _aten.equal,
    _aten.nonzero,
}


def _allocation_of(tensor: torch.Tensor) -> "tuple[SimulatedDevices, Block] | None":
    """The simulation and block that hold a tensor's memory."""
    return getattr(tensor.untyped_storage(), "simulated", None)


class SimulatedTensor(torch.Tensor):
    """Kernels compute at once, and are checked as if they ran later on the current stream."""

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def around(tensor: torch.Tensor) -> torch.Tensor:
        """A simulated tensor on memory that a simulation has allocated."""
        return make_subclass(SimulatedTensor, tensor)

    @property
    def _allocation(self) -> "tuple[SimulatedDevices, Block]":
        found = _allocation_of(self)
        assert found is not None
        return found

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        sim, block = self._allocation
        return sim.device(block.device)

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return False

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        device, dtype, non_blocking, _ = parse_to(*args, **kwargs)
        source = self if dtype is None else super().to(dtype)
        sim, block = self._allocation
        index = block.device if device is None else sim.index(device)
        if index == block.device:
            return source
        if index is None and sim.capturing.operations is not None:
            return TO_COPY.default(source, device=torch.device("cpu"))  # type: ignore[no-any-return]
        target = torch.empty_like(plain(source)) if index is None else sim.empty_like(source, index)
        if index is None and non_blocking:
            sim.pin(target)
        return target.copy_(source, non_blocking=non_blocking)

    def cpu(self, memory_format: Any = None) -> torch.Tensor:
        return self.to("cpu")

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"can't convert a {self.device} tensor to NumPy: use .cpu() first")
        return self.cpu().numpy(force=True)

    def record_stream(self, stream: Any) -> None:
        self._allocation[0].record_stream(self, stream.key)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{plain(self)!r} on {self.device}"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        sim, block = operands[0]._allocation
        captured = sim.capturing.operations
        if captured is not None and func.overloadpacket in _READ_ON_HOST:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func is _aten.copy_.default and captured is None:
            sim.copy(args[0], args[1], len(args) > 2 and args[2])
            return args[0]
        devices = {operand.device for operand in operands}
        if len(devices) > 1:
            raise RuntimeError(f"expected one device, but found {sorted(map(str, devices))}")
        mutable = schema_of(func).is_mutable
        with no_dispatch():
            result = args[0] if mutable and captured is not None else func(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        written = [output for output in outputs if _allocation_of(output) is None]
        for output in written:
            sim.allocated(output, block.device)
        viewing = outputs and not written and not mutable
        if captured is not None:
            if not viewing:
                captured.append(_operation(func, args, kwargs, written))
        elif not (
            viewing or func.overloadpacket in _NO_ACCESS or torch.Tag.inplace_view in func.tags
        ):
            for position, parameter in enumerate(schema_of(func).arguments):
                if parameter.alias_info is not None and parameter.alias_info.is_write:
                    given = args[position] if position < len(args) else kwargs.get(parameter.name)
                    written += (leaf for leaf in tree_leaves(given) if isinstance(leaf, cls))
            sim.launch(block.device, operands, written, func.overloadpacket in _READ_ON_HOST)
        return tree_map_only(lambda leaf: type(leaf) is torch.Tensor, cls.around, result)


class _Capturing(threading.local):
    operations: list[Callable[[], None]] | None = None
    """What this thread's capture has enqueued so far."""


def _operation(
    func: Any, args: Any, kwargs: Any, outputs: list[torch.Tensor]
) -> Callable[[], None]:
    """One kernel of a graph. Like a real one, it keeps no memory from being freed."""
    args, kwargs, outputs = tree_map_only(torch.Tensor, _Address, (args, kwargs, outputs))

    def run() -> None:
        given, named, targets = tree_map_only(_Address, _Address.read, (args, kwargs, outputs))
        result = func(*given, **named)
        for target, value in zip(targets, tree_leaves(result), strict=False):
            target.copy_(value)

    return run


_left_behind: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For each storage that a graph uses: the memory that stands for it once it is freed."""


class _Address:
    """A tensor's place in memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage = weakref.ref(storage)
        self._left = _left_behind.setdefault(storage, storage.clone())
        self._view = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

    def read(self) -> torch.Tensor:
        dtype, *view = self._view
        storage = self._storage()
        return torch.empty(0, dtype=dtype).set_(self._left if storage is None else storage, *view)


class _GraphPool:
    def __init__(self, sim: "SimulatedDevices", device: int) -> None:
        self._sim, self.device = sim, device

    def capture(self, fn: Callable[[], list[torch.Tensor]]) -> tuple[Launch, list[torch.Tensor]]:
        sim, operations = self._sim, list[Callable[[], None]]()
        sim.capturing.operations = operations
        try:
            tensors = fn()
        finally:
            sim.capturing.operations = None
        for tensor in tensors:
            sim._block(tensor).stream = None

        def launch(stream: Stream) -> None:
            with sim.placed(stream), torch.inference_mode():
                for operation in operations:
                    operation()
                sim.launch(self.device, [], tensors)

        return launch, tensors


class SimulatedDevices(SimulatedStreams):
    """Several devices for tests. Inside `with SimulatedDevices() as sim:` aiotensor uses them.

    The block's end raises `AssertionError` if `races` is not empty.
    """

    tensor_type = SimulatedTensor
    captures_graphs = True

    def __init__(self, count: int = 2, *, auto: bool = False) -> None:
        super().__init__(count, auto)
        self.races: list[str] = []
        """Each read, write or reuse of memory that lacked a wait, with both places."""
        self._returned: defaultdict[Stream, list[tuple[Block, str, Clock]]] = defaultdict(list)
        self._shared: dict[bytes, Callable[[], Any]] = {}
        self._exit = ExitStack()
        self.capturing = _Capturing()

    def __enter__(self) -> Self:
        self._exit.enter_context(_device.use_backend(self))
        return self

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        self._exit.close()
        if self.races and error_type is None:
            raise AssertionError("a wait is missing:\n  " + "\n  ".join(dict.fromkeys(self.races)))

    # For tests

    def tensor(self, data: Any, device: int = 0, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A tensor on `device`, written by pending work on its current stream."""
        source = torch.as_tensor(data, dtype=dtype, device="cpu")
        return self.empty_like(source, device).copy_(source, non_blocking=True)

    def stream(self, device: int = 0) -> SimulatedStream:
        """A new stream."""
        return SimulatedStream(self, self.new_stream(device))

    def use(self, stream: SimulatedStream) -> AbstractContextManager[None]:
        """Like `torch.cuda.stream`: a context in which `stream` and its device are current."""
        return self.placed(stream.key)

    def advance(self, stream: SimulatedStream | None = None) -> None:
        """Finish all work enqueued so far, or that of `stream` and what it waits for."""
        with self._lock:
            for key in list(self._queues) if stream is None else [stream.key]:
                self._finish(self._queues[key].clock)

    async def until_waited_for(self) -> None:
        """Return once some future is waiting for work that is still pending."""
        seen = self._found_pending
        while self._found_pending == seen:
            await asyncio.sleep(0.001)

    def fault(self, device: int = 0) -> None:
        """Break `device` for good, as a device-side assert does."""
        self._touch(device)
        self._faulted.add(device)

    # The backend

    def device_of(self, array: Any) -> int | None:
        return array.device.index if isinstance(array, SimulatedTensor) else None

    def record_stream(self, array: Any, stream: Stream) -> None:
        self._touch(stream[1])  # torch records an event there when the memory is freed.
        self._block(array).recorded_on.add(stream)

    def copy_bytes(
        self, target: torch.Tensor, at: int, source: torch.Tensor, start: int, stop: int, on: Stream
    ) -> None:
        if on[1] not in (self.device_of(target), self.device_of(source)):
            raise ValueError(f"neither end of the copy is on the device of {describe(on)}")
        super().copy_bytes(target, at, source, start, stop, on)

    def empty(self, nbytes: int, device: int) -> torch.Tensor:
        memory = self.empty_like(torch.empty(nbytes, dtype=torch.uint8, device="meta"), device)
        if self.capturing.operations is not None:  # A capture computes too, and may look things up.
            plain(memory).zero_()
        return memory

    def empty_like(self, tensor: torch.Tensor, device: int) -> torch.Tensor:
        self.allocated(memory := self.host_like(tensor), device)
        return SimulatedTensor.around(memory)

    def host_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return super().host_like(plain(tensor))

    def pinned(self, nbytes: int) -> torch.Tensor:
        return self.pin(torch.full((nbytes,), 0xA5, dtype=torch.uint8, device="cpu"))

    def pin(self, memory: torch.Tensor) -> torch.Tensor:
        """Take host memory as pinned."""
        memory.untyped_storage().pinned_in_simulation = True  # type: ignore[attr-defined]
        return memory

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        strided = tensor.layout is torch.strided
        return strided and hasattr(tensor.untyped_storage(), "pinned_in_simulation")

    def graph_pool(self, device: int) -> GraphPool:
        return _GraphPool(self, device)

    def share(self, nbytes: int, device: int) -> tuple[torch.Tensor, bytes]:
        memory, handle = self.empty(nbytes, device), secrets.token_bytes(16)
        self._block(memory).stream = None
        self._shared[handle] = weak_storage(memory.untyped_storage())
        return memory, handle

    def attach(self, handle: bytes) -> torch.Tensor:
        storage = self._shared[handle]() if handle in self._shared else None
        if storage is None:
            raise OSError("simulated memory can be shared only within one process")
        return SimulatedTensor.around(torch.empty(0, dtype=torch.uint8).set_(storage))

    # For simulated tensors

    def allocated(self, tensor: torch.Tensor, device: int) -> None:
        """Take the memory of `tensor` as a new block of `device`."""
        self._touch(device)
        storage, block = tensor.untyped_storage(), Block(device, self.current_stream(device))
        for freed, place, kept_until in self._returned.pop(self.current_stream(device), ()):
            self._reuse(freed, place, kept_until)
        storage.simulated = (self, block)  # type: ignore[attr-defined]
        weakref.finalize(storage, self._freed, block).atexit = False

    def launch(
        self,
        device: int,
        reads: Iterable[torch.Tensor],
        writes: Iterable[torch.Tensor],
        blocking: bool = False,
        effect: Callable[[], None] | None = None,
    ) -> None:
        """Enqueue a kernel on the current stream; `effect` happens when it finishes."""
        stream, place = self.current_stream(device), here()
        with self._lock:
            queue = self._step(stream)
            step = queue.clock[stream]
            for verb, tensors in (("read", reads), ("write", writes)):
                for tensor in tensors:
                    access = Access(verb, stream, step, place, *_extent(tensor))
                    self.races += self._block(tensor).access(access, queue.clock)
            if effect is not None:
                queue.effects.append((step, effect))
        if blocking:
            self.synchronize(self.record(stream))

    def copy(self, target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
        """`target.copy_(source)`, where at least one of them is on a device."""
        to, origin, place = self.device_of(target), self.device_of(source), here()
        data, into = plain(source).clone(), plain(target)
        if to is None:
            assert origin is not None
            self.launch(origin, [source], [], not non_blocking, _late_write(into, data))
            return
        into.copy_(data)
        if origin is not None:
            # As in torch, a copy between devices is ordered both ways with both current streams.
            self.order(self.current_stream(origin), self.current_stream(to))
            self.launch(origin, [source], [target])
            self.order(self.current_stream(to), self.current_stream(origin))
            return

        def read_late() -> None:
            if not torch.equal(_bits(source), _bits(data)):
                self.races.append(f"pinned memory was overwritten during the copy at {place}")

        pinned = self.is_pinned(source)
        self.launch(to, [], [target], not non_blocking, read_late if pinned else None)

    def _block(self, tensor: torch.Tensor) -> Block:
        found = _allocation_of(tensor)
        assert found is not None
        return found[1]

    def _freed(self, block: Block) -> None:
        if block.stream is None or self._faulted:
            return
        with self._lock:
            kept_until: Clock = {}
            for stream in block.recorded_on:
                merge(kept_until, self._queues[stream].clock)
            if block.stream in self._trunks:
                # A branch waits for its trunk before it allocates again, so judge it then.
                self._returned[block.stream].append((block, here(), kept_until))
            else:
                self._reuse(block, here(), kept_until)

    def _reuse(self, block: Block, place: str, clock: Clock) -> None:
        assert block.stream is not None
        with self._lock:
            merge(clock, self._seen_by_host)
            merge(clock, self._queues[block.stream].clock)
            self.races += block.free(clock, place)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The range of its storage's bytes that a tensor spans."""
    start = int(tensor.storage_offset())
    span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    stop = start + span + 1 if tensor.numel() else start
    return start * tensor.element_size(), stop * tensor.element_size()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8)


def _late_write(target: torch.Tensor, data: torch.Tensor) -> Callable[[], None]:
    """Like a real copy, it holds the target's memory but no tensor on it."""
    where = target.untyped_storage(), target.storage_offset(), target.shape, target.stride()
    dtype = target.dtype

    def write() -> None:
        with torch.inference_mode():
            torch.empty(0, dtype=dtype, device="cpu").set_(*where).copy_(data)

    return write
