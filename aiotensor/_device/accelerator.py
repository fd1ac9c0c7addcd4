"""Any accelerator, through `torch.accelerator`.

Setting a device makes its context. To go back to a device that has none, torch only notes it as
the thread's target, and leaves the driver where it was. So torch's current device need not be the
driver's, and each call here that reaches the driver first sets its own device: see `_on`.

The first time that torch is asked for any stream, it makes a context on the driver's device. So it
is not asked until there is one: until then every stream is a default one. See `_start`.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch

from aiotensor._device.interface import Backend, Event
from aiotensor._device.position import Placement, Stream
from aiotensor._errors import DeviceError
from aiotensor._internals import gpu_calls
from aiotensor._internals.leak import leak_all_tensors

T = TypeVar("T")

_CUDA = 1  # c10::DeviceType::CUDA
_NO_CHANGE = nullcontext()
_RELAYS = 32
"""As many streams as CUDA can give hardware queues of their own."""
_RELAYS_TRIED = 4
"""How many are asked whether they are idle, at a microsecond each."""
_MOVES = 1024
"""How many moves between placements are kept. A choice: any pair of torch's 32 streams."""


class CaptureError(RuntimeError):
    """An event was asked of a stream that is being captured, which is no fault of the device."""

    def __init__(self, *args: object) -> None:
        super().__init__(
            "this stream is being captured into a CUDA graph, so its work does not run and can't "
            "be awaited: await after the graph's replay()"
        )


def stream_key(stream: torch.Stream) -> Stream:
    """The backend's name for one of torch's stream objects."""
    return (stream.stream_id, stream.device_index, stream.device_type)


def default_stream(device: int) -> Stream:
    """The name of a CUDA device's default stream."""
    return 0, device, _CUDA


class AcceleratorBackend(Backend):
    """torch's own streams and events."""

    name = "torch.accelerator"
    signal_types: tuple[type, ...] = (torch.Event, torch.Stream)

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.type = device_type
        self._module: Any = torch.get_device_module(device_type)
        self._objects: dict[Stream, Any] = {}
        self._moves: dict[tuple[Placement, Placement], list[Callable[[], object]]] = {}
        self._broken = False
        """Whether a device has faulted, which lasts as long as the process."""
        self._forked = False
        """Whether this is a forked child whose parent had used the devices."""
        self._lock = threading.RLock()
        self._relays: dict[int, deque[tuple[Stream, Event]]] = {}
        """By device: the streams that wait for users' events, and their ends."""
        self._probes: dict[int, Any] = {}
        """By device: an idle stream, whose query fails only after a fault."""
        self._devices: tuple[int, ...] = ()
        """Every device's index, once torch may be asked for streams."""
        self._active: tuple[int, ...] = ()
        self._inactive: Sequence[int] | None = None
        """The devices with and without a context, when last asked. None before CUDA starts."""
        self._enter_device: Callable[[int], int] = gpu_calls.exchange_any_device
        self._restore_device: Callable[[int], object] = gpu_calls.restore_any_device
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        """A forked child can't use its parent's devices."""
        self._forked |= self._inactive is not None
        self._devices, self._active, self._inactive = (), (), None
        self._lock = threading.RLock()
        self._moves.clear()

    def _on(self, device: int, call: Callable[..., T], *args: Any) -> T:
        """Make a call to the driver with `device` current."""
        try:
            outer = self._enter_device(device)
            try:
                return call(*args)
            finally:
                if outer != device:
                    self._restore_device(outer)
        except CaptureError:
            raise
        except RuntimeError as error:
            raise self.fault(device, error) from error

    def active_devices(self) -> Sequence[int]:
        # A context lasts, so only the devices that had none are asked again.
        inactive = self._inactive
        if inactive is None and not self._in_use():
            return ()
        if inactive is None or (inactive and any(map(self._has_context, inactive))):
            devices = range(self.device_count())
            with self._lock:  # A thread with an older answer must not store it last.
                self._active = tuple(filter(self._has_context, devices))
                self._inactive = [device for device in devices if device not in self._active]
        return self._active

    def _in_use(self) -> bool:
        return bool(self._module.is_initialized())

    def _start(self) -> bool:
        """Put the backend in use. Whether torch may be asked for streams."""
        self.current_device()  # This starts torch's side, with no context.
        if active := self.active_devices():
            with self.on_device(active[0]):
                torch.accelerator.current_stream(active[0])
            self._devices = tuple(range(self.device_count()))
        return bool(active)

    def _has_context(self, device: int) -> bool:
        """Only CUDA and ROCm have a context for each device."""
        return self.type != "cuda" or gpu_calls.has_context(device)

    def on_device(self, device: int) -> AbstractContextManager[object]:
        return torch.accelerator.device_index(device)

    def on_active_device(self) -> AbstractContextManager[object]:
        if not self._active and not self.active_devices():
            return _NO_CHANGE
        if (device := self.current_device()) in self._active:
            self._enter_device(device)  # It may have been torch's target only.
            return _NO_CHANGE
        return self.on_device(self._active_device())

    def device_count(self) -> int:
        return len(self._devices) or int(self._module.device_count())

    def placement(self) -> Placement:
        if not self._module.is_initialized():
            return None
        read = self.current_stream if self._devices or self._start() else default_stream
        return self.current_device(), tuple(map(read, range(self.device_count())))

    def place(self, placement: Placement) -> None:
        if (now := self.placement()) != placement and now is not None:
            # Each device's default stream has id 0.
            self.move(now, placement or (0, tuple((0, index, kind) for _, index, kind in now[1])))

    def move(self, now: Placement, placement: Placement) -> None:
        for call in self.prepare_move(now, placement):
            call()

    def prepare_move(self, now: Placement, placement: Placement) -> list[Callable[[], object]]:
        calls = self._moves.get((now, placement))
        if calls is None:
            if len(self._moves) >= _MOVES:
                self._moves.clear()
            calls = self._moves[now, placement] = self._plan_move(now, placement)
        return calls

    def _plan_move(self, now: Placement, placement: Placement) -> list[Callable[[], object]]:
        if now is None or placement is None or self._forked:
            return [partial(self.place, placement)]
        calls: list[Callable[[], object]] = []
        device, current = now
        for stream in placement[1]:
            if stream != current[stream[1]]:
                calls.append(partial(self._set_stream, *stream))
                device = stream[1]  # That sets its device too, which has a context.
                if stream in self._branch_streams:
                    calls.append(partial(self._became_current, stream))
        if device != placement[0]:
            # Any device but the one that threads start on was chosen by the program. As a mere
            # target, it would let torch and CuPy make a context on the driver's device.
            set_device = self._enter_device if placement[0] else self._restore_device
            calls.append(partial(set_device, placement[0]))
        return calls

    def _set_stream(self, *stream: Any) -> None:
        torch.accelerator.set_stream(self.public_stream(stream))

    def current_device(self) -> int:
        return torch.accelerator.current_device_index()

    def current_stream(self, device: int) -> Stream:
        if not self._devices and not self._start():
            return default_stream(device)
        return stream_key(torch.accelerator.current_stream(device))

    def new_stream(self, device: int) -> Stream:
        return self._on(device, self._make_stream, device)

    def _make_stream(self, device: int) -> Stream:
        # torch deals its streams round-robin by priority. These are not the ones that users and
        # graph captures are dealt by default.
        return stream_key(torch.Stream(self.device(device), priority=-1))

    def public_stream(self, stream: Stream) -> Any:
        known = self._objects.get(stream)
        if known is None:
            known = self._objects[stream] = self._module.Stream(
                stream_id=stream[0], device_index=stream[1], device_type=stream[2]
            )
        return known

    def record(self, stream: Stream) -> Event:
        return self._on(stream[1], self._record, stream)

    def _record(self, stream: Stream) -> Event:
        event = self._module.Event()
        event.record(self.public_stream(stream))
        return event

    def query(self, event: Event) -> bool:
        return bool(self._on(event.device.index, event.query))

    def synchronize(self, event: Event) -> None:
        with self.capture_safe():
            self._on(event.device.index, event.synchronize)

    def wait(self, stream: Stream, event: Event) -> None:
        self._on(stream[1], event.wait, self.public_stream(stream))

    def adopt(self, signal: Any) -> tuple[int, Event]:
        if isinstance(signal, torch.Stream):
            if signal.device.type != self.type:
                raise ValueError(f"{signal!r} is not a stream of a {self.type} device")
            return signal.device_index, self.record(stream_key(signal))
        if not self._handle_of(signal):
            raise ValueError(f"{signal!r} was never recorded: call its record() first")
        return self._relay(signal.device.index, lambda on: signal.wait(self.public_stream(on)))

    def _relay(self, device: int, wait: Callable[[Stream], object]) -> tuple[int, Event]:
        """An event of ours for a user's, which may be recorded again for other work.

        A stream's wait is for the record that was the latest then. The stream is an idle one, so
        that no event is held up by another, unless `_RELAYS` of them are pending.
        """
        relays = self._relays.setdefault(device, deque())
        with self._lock, self.capture_safe():
            for _ in range(min(len(relays), _RELAYS_TRIED)):
                if self.query(relays[0][1]):
                    idle = True
                    break
                relays.rotate(-1)
            else:
                idle = False
            reuse = idle or len(relays) >= _RELAYS
            stream = relays.popleft()[0] if reuse else self.new_stream(device)
            self._on(device, wait, stream)
            relays.append((stream, event := self.record(stream)))
        return device, event

    def _handle_of(self, event: Any) -> int:
        """The driver's handle of one of torch's events, which is 0 until it is recorded."""
        return int(event.event_id)

    def check(self) -> None:
        for device in self.active_devices():
            if (error := self._probe(device)) is not None:
                raise self.fault(device, error) from error

    def _probe(self, device: int) -> RuntimeError | None:
        """A fault fails every later call to its device. This stream is never being captured."""
        try:
            with self.capture_safe():
                if device not in self._probes:
                    self._probes[device] = self.public_stream(self._make_stream(device))
                self._probes[device].query()
        except RuntimeError as error:
            return None if "out of memory" in str(error) else error
        return None

    def fault(self, device: int, cause: BaseException) -> DeviceError:
        """The error for work that a failed call to `device` has lost."""
        reason = str(cause).partition("\n")[0]
        if not self._has_context(device) or self._probe(device) is None:
            return DeviceError(f"{self.type}:{device} refused a call ({reason})")
        with self._lock:
            if not self._broken:
                self._broken = True
                leak_all_tensors()
        return DeviceError(
            f"{self.type}:{device} faulted ({reason}); restart the process to use it"
        )

    def device_of(self, array: Any) -> int | None:
        if isinstance(array, torch.Tensor) and array.device.type == self.type:
            return array.device.index
        return None

    def record_stream(self, array: Any, stream: Stream) -> None:
        array.record_stream(self.public_stream(stream))
