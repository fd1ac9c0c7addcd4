"""CUDA through CuPy: pooled raw events, CuPy's streams and arrays, and shared memory.

Every await of device work records an event. A new torch event and its record take 5 µs, and a
record of a pooled one through CuPy 0.6 (H100). CuPy also has current streams of its own, which
don't follow torch's, so a value is ready only when both libraries' streams have reached it.
"""

import builtins
import threading
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import Any

import cupy
import torch
from cupy.cuda import runtime
from cupy.cuda.runtime import eventQuery, eventRecord, streamIsCapturing, streamWaitEvent

from aiotensor._device import ipc
from aiotensor._device.accelerator import CaptureError
from aiotensor._device.cuda import CudaBackend
from aiotensor._device.cupy_streams import CupyStreams
from aiotensor._device.interface import Event, readings
from aiotensor._device.position import POSITIONS, Position, Stream
from aiotensor._internals import cupy_state, gpu_calls
from aiotensor._internals.gpu_calls import STARTED, TORCH_CUDA, exchange_device

_NOT_READY = 600  # cudaErrorNotReady
_BLOCKING_CAPTURE = 906  # cudaErrorStreamCaptureImplicit
_BY_COPY_ENGINE = 32 << 10
"""A plain copy of fewer bytes from the host waits for the process's turn on a shared GPU, as a
kernel does: 143 µs, where this size, or any size as two rows, takes 8 (H200, driver 580)."""


class _Event(int):
    """A raw event's handle, which goes back to its pool with its last reference.

    A wait that is already enqueued is not changed by a later record, so reuse is safe. Each device
    has a subclass, so that making one runs no Python.
    """

    __slots__ = ()
    device: int
    pool: list[int]

    def __del__(self) -> None:
        self.pool.append(+self)


class _Positions(dict[tuple[Any, ...], Position]):
    """By whether CuPy is in its default state, the current device, and each device's stream."""

    def __missing__(self, key: tuple[Any, ...]) -> Position:
        position = Position((key[1], key[2:]), cupy_is_default=key[0])
        if position.cupy_is_default:
            if len(self) >= POSITIONS:
                self.clear()
            self[key] = position
        return position


class _Thread(threading.local):
    has_context = False


class CupyBackend(CudaBackend):
    """The tuned CUDA path."""

    name = "cupy"
    signal_types = (
        *CudaBackend.signal_types,
        cupy.cuda.Event,
        cupy.cuda.Stream,
        cupy.cuda.ExternalStream,
    )

    def __init__(self) -> None:
        super().__init__()
        self._event_types: dict[int, type[_Event]] = {}
        self._targets: dict[Stream, tuple[int, int, type[_Event], list[int]]] = {}
        """For each of torch's streams: its device, its handle, its events' class and their pool."""
        self._cupy_streams = CupyStreams(self)
        self._nowhere = Position(None)
        self._thread = _Thread()
        self._blocking_streams: dict[int, int] = {}

    def _in_use(self) -> bool:
        if not TORCH_CUDA[STARTED] and gpu_calls.has_driver() and gpu_calls.any_context():
            torch.cuda.init()  # CuPy has work there, which torch knows nothing of.
        return super()._in_use()

    def _start(self) -> bool:
        if started := super()._start():
            devices = self._devices
            device = readings(gpu_calls.get_device) if len(devices) > 1 else repeat(0)
            streams = [readings(gpu_calls.get_stream, index) for index in devices]
            keys = zip(cupy_state.default_readings(), device, *streams, strict=False)
            vars(self)["here"] = partial(next, map(_Positions().__getitem__, keys))
        return started

    def _forget(self) -> None:
        vars(self).pop("here", None)
        super()._forget()

    def here(self) -> Position:
        """Until the start, which puts one C call in its place."""
        placement = self.placement()
        # This one doesn't tell CuPy's streams apart, so what it learns must not be kept.
        return self._nowhere if placement is None else Position(placement)

    def _handle(self, stream: Stream) -> int:
        handle = self._handles.get(stream)
        if handle is not None:
            return handle
        return self._cupy_streams.handle(stream) if stream[2] < 0 else super()._handle(stream)

    def _default_stream_substitute(self, device: int, error: Any) -> int:
        """The handle to use for the default stream, which `streamIsCapturing` has refused.

        While a blocking stream is captured, any use of the default stream ruins the capture.
        Another blocking stream then stands in: CUDA orders it both ways with the default one.
        """
        if error.status != _BLOCKING_CAPTURE:
            raise error
        if device not in self._blocking_streams:
            self._blocking_streams[device] = self._handle(self._make_stream(device, flags=0))
        return self._blocking_streams[device]

    def working_streams(self, device: int, foreign: bool = False) -> list[Stream]:
        stream, theirs = self.current_stream(device), cupy.cuda.get_current_stream(device)
        if not theirs.ptr:
            cupy_state.read(False)  # So that `here` knows, on a thread that captures no state.
        if theirs.ptr or foreign:
            other = self._cupy_streams.name(theirs, device)
            if self._handle(other) != self._handle(stream):
                return [stream, other]
        return [stream]

    def all_working_streams(self) -> Sequence[Stream]:
        streams = super().all_working_streams()
        state = cupy_state.read(False) if streams else None
        if state is None:
            return streams
        return [*streams, *map(self._cupy_streams.name, state.streams, self._devices)]

    def _target(self, stream: Stream) -> tuple[int, int, builtins.type[_Event], list[int]]:
        device = stream[1]
        if device not in self._event_types:
            fields = {"__slots__": (), "device": device, "pool": []}
            self._event_types.setdefault(device, builtins.type("_Event", (_Event,), fields))
        kind = self._event_types[device]
        target = device, self._handle(stream), kind, kind.pool
        if stream[2] >= 0:
            self._targets[stream] = target
        return target

    # These two run at every await, so they spell out `_on`.

    def record(self, stream: Stream) -> Event:
        device, handle, kind, pool = self._targets.get(stream) or self._target(stream)
        outer = device
        try:
            outer = exchange_device(device)
            try:
                if streamIsCapturing(handle):
                    raise CaptureError
            except runtime.CUDARuntimeError as error:
                handle = self._default_stream_substitute(device, error)
            try:
                event = kind(pool.pop())
            except IndexError:
                event = kind(runtime.eventCreateWithFlags(runtime.eventDisableTiming))
            eventRecord(event, handle)
            return event
        except CaptureError:
            raise
        except RuntimeError as error:
            raise self.fault(device, error) from error
        finally:
            if outer != device:
                self._restore_device(outer)

    def wait(self, stream: Stream, event: Event) -> None:
        device, handle, _, _ = self._targets.get(stream) or self._target(stream)
        outer = device
        try:
            outer = exchange_device(device)
            try:
                if not handle:
                    streamIsCapturing(handle)
            except runtime.CUDARuntimeError as error:
                handle = self._default_stream_substitute(device, error)
            streamWaitEvent(handle, event)
        except RuntimeError as error:
            raise self.fault(device, error) from error
        finally:
            if outer != device:
                self._restore_device(outer)

    def query(self, event: Event) -> bool:
        if not self._thread.has_context:  # Any context will do, and a thread never loses its own.
            self._on(event.device, eventQuery, event)
            self._thread.has_context = True
        status = eventQuery(event)
        if status == _NOT_READY:
            return False
        if status:
            raise self.fault(event.device, runtime.CUDARuntimeError(status))
        if self._cupy_streams.freed:
            self._cupy_streams.release_freed()
        return True

    def synchronize(self, event: Event) -> None:
        with self.capture_safe():
            self._on(event.device, runtime.eventSynchronize, event)

    def adopt(self, signal: Any) -> tuple[int, Event]:
        # CuPy notes no device for an event, but a stream of any device can wait for it.
        if isinstance(signal, cupy.cuda.Event):
            return self._relay(
                self._active_device(),
                lambda on: runtime.streamWaitEvent(self._handle(on), signal.ptr),
            )
        if isinstance(signal, cupy.cuda.Stream | cupy.cuda.ExternalStream):
            current = self.current_device()
            device = current if signal.device_id < 0 else signal.device_id
            return device, self.record(self._cupy_streams.name(signal, device))
        return super().adopt(signal)

    def device_of(self, array: Any) -> int | None:
        if isinstance(array, torch.Tensor):
            return array.get_device() if array.is_cuda else None
        return int(array.device.id) if isinstance(array, cupy.ndarray) and array.size else None

    def _record_foreign_stream(self, array: Any, stream: Stream) -> None:
        self._cupy_streams.record_stream(array, stream)

    def copy_bytes(
        self, target: torch.Tensor, at: int, source: torch.Tensor, start: int, stop: int, on: Stream
    ) -> None:
        into, of = target.data_ptr() + at, source.data_ptr() + start
        device, handle, _, _ = self._targets.get(on) or self._target(on)
        self._on(device, runtime.memcpyAsync, into, of, stop - start, runtime.memcpyDefault, handle)

    def upload(
        self, target: torch.Tensor, at: int, source: torch.Tensor, start: int, stop: int, on: Stream
    ) -> None:
        nbytes = stop - start
        if not 2 <= nbytes < _BY_COPY_ENGINE:
            self.copy_bytes(target, at, source, start, stop, on)
            return
        into, of = target.data_ptr() + at, source.data_ptr() + start
        # The last of an odd number of bytes goes in a second copy, with the one before it.
        for skip, row in [(0, nbytes // 2), (nbytes - 2, 1)][: 1 + nbytes % 2]:
            rows = into + skip, row, of + skip, row, row, 2
            self._on(on[1], runtime.memcpy2DAsync, *rows, runtime.memcpyDefault, self._handle(on))

    def share(self, nbytes: int, device: int) -> tuple[torch.Tensor, bytes]:
        self.current_device()
        return ipc.share(nbytes, device)

    def attach(self, handle: bytes) -> torch.Tensor:
        return ipc.attach(handle, self.active_devices() or [self.current_device()])
