"""The interface that every device backend implements, and the backend for no device.

A device costs a process a context, about 500 MiB, from the first call that reaches it, and every
thread starts on device 0. So a method touches only the devices that its arguments name, whichever
is current, and code that names none asks `active_devices`.
"""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import cycle, repeat, starmap
from typing import Any, NoReturn, Protocol, TypeAlias

import torch

from aiotensor._device.position import POSITIONS, Footprint, Placement, Position, Stream
from aiotensor._device.side_streams import SideStreams
from aiotensor._errors import DeviceError

Event: TypeAlias = Any
"""A recorded event, leased until its last reference goes. Only its backend can look inside."""

Launch: TypeAlias = Callable[[Stream], None]
"""Enqueues a captured graph on a stream."""


class GraphPool(Protocol):
    """Memory that graphs share, and that is freed with this object. No two may run at once."""

    device: int

    def capture(self, fn: Callable[[], list[torch.Tensor]]) -> tuple[Launch, list[torch.Tensor]]:
        """A graph of the work that `fn` enqueues, and tensors on the memory of those that it gives.

        They keep none of that memory from the pool's later captures. Other threads' work goes on.
        """


# Pools of streams are small: the allocator caches memory by stream, so each adds to what it holds.
_KERNEL_STREAMS = 8
"""As many as CUDA has hardware queues by default (`CUDA_DEVICE_MAX_CONNECTIONS`)."""
_COPY_STREAMS = 4
"""A choice: a device has only a few copy engines, so more streams would not copy more at once."""

_CPU = torch.device("cpu")
_CURRENT = -1
"""Stands for the index of a device that was named by its type alone."""
_SPELLINGS = 256
"""How many spellings of devices are remembered. A choice: a few for each device."""


def readings(getter: Callable[..., Any], of: object = None) -> Iterator[Any]:
    """Each item is `getter(of)`, or `getter()`. Unlike a closure, it runs no Python of its own."""
    return starmap(getter, repeat(())) if of is None else map(getter, repeat(of))


class Backend(ABC):
    """Devices, streams, events and memory. Any thread may call any method."""

    name: str
    type: str
    """The `torch.device` type of this backend's devices."""
    tensor_type: builtins.type[torch.Tensor] = torch.Tensor
    """The class of an ordinary tensor on these devices."""

    def __init__(self) -> None:
        self.dense_keys: set[int] = set()
        """The dispatch keys of those dense tensors that have been found to be on its devices."""
        self._side_streams: dict[int, SideStreams] = {}
        self._copy_streams: dict[int, Iterator[Stream]] = {}
        self._torch_devices: dict[int, torch.device] = {}
        self._indices: dict[object, int | None] = {}
        self._positions: dict[Placement, Position] = {}
        self._branches: dict[Stream, dict[Stream, int]] = {}
        """For each stream that was forked from: its branches, and how many use each now."""
        self._branch_streams: set[Stream] = set()
        self._trunks: dict[Stream, Stream] = {}
        """For each branch that has been joined: the stream that it forks from."""

    def device(self, index: int) -> torch.device:
        """The `torch.device` with this index."""
        known = self._torch_devices.get(index)
        return known or self._torch_devices.setdefault(index, torch.device(self.type, index))

    def index(self, device: torch.device | str | int) -> int | None:
        """The index that a user's spelling of a device means now; None for the CPU."""
        try:
            index = self._indices[device]
        except KeyError:
            if len(self._indices) >= _SPELLINGS:
                self._indices.clear()
            index = self._indices[device] = self._parse(device)
        return self.current_device() if index == _CURRENT else index

    def _parse(self, device: torch.device | str | int) -> int | None:
        if isinstance(device, int):
            named, index = f"device {device}", device
        elif not isinstance(device, str | torch.device):
            raise TypeError(f"a device is a name, an index or a torch.device, not {device!r}")
        else:
            device = torch.device(device.strip().lower() if isinstance(device, str) else device)
            if device.type == "cpu":
                return None
            if device.type != self.type or not self.device_count():
                raise ValueError(f"can't use {device}: this process has no such device")
            if device.index is None:
                return _CURRENT
            named, index = str(device), device.index
        if not 0 <= index < self.device_count():
            raise ValueError(f"can't use {named}: this process has {self.device_count()} devices")
        return index

    # Where work goes

    @abstractmethod
    def device_count(self) -> int:
        """How many devices there are. Creates no device context."""

    def active_devices(self) -> Sequence[int]:
        """The devices on which this process has a context, and so may have work."""
        return range(self.device_count())

    def on_device(self, device: int) -> AbstractContextManager[object]:
        """Make `device` current, which may make its context."""
        return self.placed(self.current_stream(device))

    def on_active_device(self) -> AbstractContextManager[object]:
        """For calls into torch that name no device, and would make a context on the current one.

        The current device stays so if it is active, or if none is.
        """
        return nullcontext()

    def check(self) -> None:  # noqa: B027
        """Raise `DeviceError` if an active device has faulted.

        It waits for nothing, makes no context, and leaves any graph capture intact.
        """

    @abstractmethod
    def placement(self) -> Placement:
        """This thread's device and streams. Cheap, and creates no device context."""

    def here(self) -> Position:
        """This thread's placement, nearly always as the same object."""
        placement = self.placement()
        position = self._positions.get(placement)
        if position is None:
            if len(self._positions) >= POSITIONS:
                self._positions.clear()
            position = self._positions[placement] = Position(placement)
        return position

    @abstractmethod
    def place(self, placement: Placement) -> None:
        """Make `placement` current on this thread. None means device 0 and default streams.

        Going to device 0 makes no context there.
        """

    def move(self, now: Placement, placement: Placement) -> None:
        """`place`, on a thread that is known to be at `now`."""
        self.place(placement)

    def prepare_test(self, placement: Placement) -> tuple[Iterator[object], object]:
        """Endless readings, and the one that only a thread at `placement` gets.

        Each task step takes one. They may go out of date, and then never match again.
        """
        return readings(self.placement), placement

    def prepare_move(self, now: Placement, placement: Placement) -> list[Callable[[], object]]:
        """The calls that `move` would make, for many uses. Others may share the list."""
        return [partial(self.move, now, placement)]

    def with_streams(self, around: Placement, device: int, streams: Iterable[Stream]) -> Placement:
        """`around`, with `device` and each of `streams` current."""
        current = [*(around[1] if around else map(self.current_stream, range(self.device_count())))]
        for stream in streams:
            current[stream[1]] = stream
        return device, tuple(current)

    def placed(self, stream: Stream) -> AbstractContextManager[None]:
        """Make `stream` and its device current. Nothing is ordered."""
        return _Placed(self, stream)

    @abstractmethod
    def current_device(self) -> int:
        """This thread's device. Puts the backend in use."""

    @abstractmethod
    def current_stream(self, device: int) -> Stream:
        """This thread's stream on `device`. Puts the backend in use."""

    @abstractmethod
    def new_stream(self, device: int) -> Stream:
        """A stream that lives as long as the process."""

    def side_streams(self, device: int) -> SideStreams:
        """The pool for callbacks' kernels."""
        pool = self._side_streams.get(device)
        if pool is None:
            streams = map(self.new_stream, repeat(device, _KERNEL_STREAMS))
            pool = self._side_streams.setdefault(device, SideStreams(device, streams))
        return pool

    def copy_stream(self, device: int) -> Stream:
        """A pooled stream for short copies. Never make it wait for a kernel: it is shared."""
        pool = self._copy_streams.get(device)
        if pool is None:
            streams = [*map(self.new_stream, repeat(device, _COPY_STREAMS))]
            pool = self._copy_streams.setdefault(device, cycle(streams))
        return next(pool)

    @contextmanager
    def branch(self, trunk: Stream) -> Iterator[Stream]:
        """A pooled stream that forks from `trunk` and joins it again at the end.

        Tensors made on a branch go on to be used on the trunk, and the allocator hands their
        memory back to the branch the moment they are freed. So a branch serves one trunk only, and
        once it has been joined it waits for the trunk whenever it becomes current.
        """
        users = self._branches.setdefault(trunk, {})
        branch = min(users, key=users.__getitem__, default=None)
        if branch is None or (users[branch] and len(users) < _KERNEL_STREAMS):
            self._branch_streams.add(branch := self.new_stream(trunk[1]))
        self.order(branch, trunk)
        users[branch] = users.get(branch, 0) + 1
        try:
            yield branch
        finally:
            users[branch] -= 1
            self._trunks[branch] = trunk
            self.order(trunk, branch)

    def _became_current(self, stream: Stream) -> None:
        if (trunk := self._trunks.get(stream)) is not None:
            with suppress(DeviceError):  # The stream's next future reports it.
                self.order(stream, trunk)

    @abstractmethod
    def public_stream(self, stream: Stream) -> Any:
        """The stream object that users know."""

    def working_streams(self, device: int, foreign: bool = False) -> list[Stream]:
        """The streams on which this thread's work is enqueued. `foreign`: on CuPy's arrays too."""
        return [self.current_stream(device)]

    def find_streams(self, here: Position, footprint: Footprint, covering: bool) -> list[Stream]:
        """The entry that `here.covering` or `here.own` lacks, which is added if it will last."""
        devices, placement = footprint.devices, here.placement
        lasts = placement is not None or not devices
        if covering and placement is not None and placement[0] not in devices:
            lasts = placement[0] in self.active_devices()  # If not, it may yet get a context.
            devices = (placement[0], *devices) if lasts else devices
        streams = [
            each for index in devices for each in self.working_streams(index, footprint.foreign)
        ]
        if lasts and all(each[2] >= 0 for each in streams):
            (here.covering if covering else here.own)[footprint] = streams
        return streams

    def all_working_streams(self) -> Sequence[Stream]:
        """`working_streams` of every device, for a value that is not known yet."""
        placement = self.placement()
        return placement[1] if placement else ()

    # Events

    @abstractmethod
    def record(self, stream: Stream) -> Event:
        """Lease an event, and record it on `stream`."""

    @abstractmethod
    def query(self, event: Event) -> bool:
        """Whether `event` has fired. Raises `DeviceError` after a fault."""

    @abstractmethod
    def synchronize(self, event: Event) -> None:
        """Block this thread until `event` fires. Raises `DeviceError` after a fault."""

    @abstractmethod
    def wait(self, stream: Stream, event: Event) -> None:
        """Order later work on `stream` after `event`."""

    def capture_safe(self) -> AbstractContextManager[object]:
        """Inside this, queries and allocations leave other threads' graph captures intact."""
        return nullcontext()

    def order(self, later: Stream, earlier: Stream) -> None:
        """Order later work on `later` after what is now enqueued on `earlier`."""
        if later != earlier:
            self.wait(later, self.record(earlier))

    signal_types: tuple[builtins.type, ...] = ()
    """The classes of users' events and streams."""

    def adopt(self, signal: Any) -> tuple[int, Event]:
        """The device and an event for the work that one of `signal_types` stands for now."""
        raise NotImplementedError

    # Graphs

    captures_graphs = False

    def graph_device(self, device: torch.device | str | int | None) -> int | None:
        """The index of `device`, or of this thread's, if graphs can be captured there."""
        if not self.captures_graphs or not self.device_count():
            return None
        return self._active_device() if device is None else self.index(device)

    def _active_device(self) -> int:
        """The current device, unless that has no context and another has."""
        device, active = self.current_device(), self.active_devices()
        return device if device in active or not active else active[0]

    def graph_pool(self, device: int) -> GraphPool:
        raise NotImplementedError

    # Memory

    @abstractmethod
    def device_of(self, array: Any) -> int | None:
        """The index of the device that holds a tensor or array; None if it is not one of ours."""

    @abstractmethod
    def record_stream(self, array: Any, stream: Stream) -> None:
        """Once `array` is freed, hold back its memory until work on `stream` is past that point."""

    def empty(self, nbytes: int, device: int) -> torch.Tensor:
        """Flat uint8 device memory that belongs to the current stream."""
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device(device))

    def empty_like(self, tensor: torch.Tensor, device: int) -> torch.Tensor:
        """Device memory with the shape, dtype and memory format of `tensor`."""
        return torch.empty_like(tensor, device=self.device(device))

    def host_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same in pageable host memory."""
        return torch.empty_like(tensor, device=_CPU)

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Flat uint8 page-locked host memory. A size not seen before may block for a while.

        Locking takes a context, so the memory is pageable while no device is active.
        """
        lock = bool(self.active_devices())
        with self.on_active_device():
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=lock)

    def copy_bytes(
        self, target: torch.Tensor, at: int, source: torch.Tensor, start: int, stop: int, on: Stream
    ) -> None:
        """Enqueue a copy of a range of bytes between contiguous tensors, pinned if on the host.

        The caller keeps `target` and any host memory until the copy is done.
        """
        with self.placed(on):
            into, of = (each.as_strided((each.numel(),), (1,)) for each in (target, source))
            into, of = into.view(torch.uint8), of.view(torch.uint8)
            into[at : at + stop - start].copy_(of[start:stop], non_blocking=True)

    def upload(
        self, target: torch.Tensor, at: int, source: torch.Tensor, start: int, stop: int, on: Stream
    ) -> None:
        """`copy_bytes` from pinned memory, which if it can takes no turn from another process."""
        self.copy_bytes(target, at, source, start, stop, on)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Whether a copy to or from this host tensor may still be under way."""
        return (
            tensor.is_cpu
            and tensor.layout is torch.strided
            and bool(self.active_devices())
            and tensor.is_pinned()
        )

    def share(self, nbytes: int, device: int) -> tuple[torch.Tensor, bytes]:
        """Flat uint8 device memory, and a handle by which another process can `attach` it.

        The memory is freed with the tensor's last view. This may block behind running kernels.
        Raises `OSError` if no such memory can be had.
        """
        raise OSError(f"the {self.name} backend can't share device memory")

    def attach(self, handle: bytes) -> torch.Tensor:
        """The memory behind a handle from `share`, mapped until the tensor's last view is freed.

        This may block behind running kernels. Raises `OSError` if it can't be mapped here.
        """
        raise OSError(f"the {self.name} backend can't map shared device memory")


class _Placed:
    __slots__ = ("backend", "outer", "stream")

    def __init__(self, backend: Backend, stream: Stream) -> None:
        self.backend, self.stream = backend, stream

    def __enter__(self) -> None:
        backend = self.backend
        self.outer = backend.placement()
        backend.move(self.outer, backend.with_streams(self.outer, self.stream[1], (self.stream,)))

    def __exit__(self, *exc_info: object) -> None:
        self.backend.place(self.outer)


class HostBackend(Backend):
    """No device: nothing is ever pending."""

    name = "host"
    type = "cpu"

    def __init__(self) -> None:
        super().__init__()
        self.here = repeat(Position(None)).__next__  # type: ignore[method-assign]

    def device_count(self) -> int:
        return 0

    def placement(self) -> Placement:
        return None

    def place(self, placement: Placement) -> None:
        pass

    def prepare_test(self, placement: Placement) -> tuple[Iterator[object], object]:
        return repeat(None), None

    def device_of(self, array: Any) -> int | None:
        return None

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this process has no accelerator")

    current_device = current_stream = new_stream = public_stream = _refuse
    record = query = synchronize = wait = record_stream = _refuse
