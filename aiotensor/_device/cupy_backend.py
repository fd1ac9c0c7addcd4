"""CUDA through CuPy: pooled raw events, streams of our own, CuPy's arrays and shared memory."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cupy
import torch
from cupy.cuda import runtime

from aiotensor._device import cupy_ipc
from aiotensor._device.accelerator import stream_key
from aiotensor._device.base import Event, Stream
from aiotensor._device.cuda import CAPTURING, CudaBackend
from aiotensor._errors import DeviceError

_C: Any = torch._C
_NOT_READY = 600


class _Event:
    """A raw event, which goes back to its pool with its last reference.

    A wait that is already enqueued is not changed by a later record, so reuse is safe.
    """

    __slots__ = ("device", "handle", "pool")

    def __init__(self, handle: int, device: int, pool: list[Any]) -> None:
        self.handle = handle
        self.device = device
        self.pool = pool

    def __del__(self) -> None:
        self.pool.append(self.handle)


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
        self._handles: dict[Stream, int] = {}
        self._free_events: dict[int, list[int]] = {}
        self._cupy_streams: weakref.WeakValueDictionary[Stream, Any] = weakref.WeakValueDictionary()
        self._watched: set[tuple[int, Stream]] = set()
        self._freed: deque[tuple[Event, object]] = deque()

    def _handle(self, stream: Stream) -> int:
        handle = self._handles.get(stream)
        if handle is None:
            handle = self._handles[stream] = int(self.public_stream(stream).cuda_stream)
        return handle

    def _on(self, device: int, call: Callable[..., Any], *args: Any) -> Any:
        """Handle 0 names the current device's default stream, and new things belong to it too."""
        previous = _C._cuda_exchangeDevice(device)
        try:
            return call(*args)
        except runtime.CUDARuntimeError as error:
            raise self.fault(device, error) from error
        finally:
            _C._cuda_maybeExchangeDevice(previous)

    def new_stream(self, device: int) -> Stream:
        self.current_device()
        handle = self._on(device, runtime.streamCreateWithFlags, runtime.streamNonBlocking)
        return stream_key(torch.cuda.ExternalStream(handle, device))

    def working_streams(self, device: int, arrays: Sequence[Any] = ()) -> list[Stream]:
        streams = [
            _C._cuda_getCurrentStream(device) if self._count else self.current_stream(device)
        ]
        theirs = cupy.cuda.get_current_stream(device)
        if theirs.ptr or (arrays and cupy.ndarray in map(type, arrays)):
            stream = self._name_of(theirs, device)
            if theirs.ptr != self._handle(streams[0]):
                self._cupy_streams[stream] = theirs
                streams.append(stream)
        return streams

    def _name_of(self, cupy_stream: Any, device: int) -> Stream:
        if not cupy_stream.ptr:
            return stream_key(torch.cuda.default_stream(device))
        return stream_key(torch.cuda.ExternalStream(cupy_stream.ptr, device))

    def record(self, stream: Stream, on_its_device: bool = False) -> Event:
        device = stream[1]
        if self._count != 1 and not on_its_device:
            return self._on(device, self.record, stream, True)
        try:
            handle, pool = self._handles[stream], self._free_events[device]
        except KeyError:
            handle, pool = self._handle(stream), self._free_events.setdefault(device, [])
        try:
            if handle and runtime.streamIsCapturing(handle):
                raise RuntimeError(CAPTURING)
            try:
                raw = pool.pop()
            except IndexError:
                raw = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
            event = _Event(raw, device, pool)
            runtime.eventRecord(raw, handle)
        except runtime.CUDARuntimeError as error:
            raise self.fault(device, error) from error
        return event

    def query(self, event: Event) -> bool:
        status = runtime.eventQuery(event.handle)
        if status == _NOT_READY:
            return False
        if status:
            raise self.fault(event.device, runtime.CUDARuntimeError(status))
        if self._freed:
            self._release_freed()
        return True

    def synchronize(self, event: Event) -> None:
        with self.polling():
            self._on(event.device, runtime.eventSynchronize, event.handle)

    def wait(self, stream: Stream, event: Event) -> None:
        handle = self._handle(stream)
        if self._count != 1:
            self._on(stream[1], runtime.streamWaitEvent, handle, event.handle)
            return
        try:
            runtime.streamWaitEvent(handle, event.handle)
        except runtime.CUDARuntimeError as error:
            raise self.fault(0, error) from error

    def adopt(self, signal: Any) -> tuple[int, Event]:
        device = self.current_device()
        if isinstance(signal, cupy.cuda.Event):
            handle = signal.ptr
        elif isinstance(signal, cupy.cuda.Stream | cupy.cuda.ExternalStream):
            device = device if signal.device_id < 0 else signal.device_id
            return device, self.record(self._name_of(signal, device))
        else:
            device, event = super().adopt(signal)
            if event is not signal:
                return device, event
            handle = self._handle_of(signal)
        # The handle is the user's: its "pool" only keeps its owner alive.
        return device, _Event(handle, device, [signal])

    def device_of(self, array: Any) -> int | None:
        if isinstance(array, torch.Tensor):
            return array.get_device() if array.is_cuda else None
        return int(array.device.id) if isinstance(array, cupy.ndarray) and array.size else None

    def keep(self, array: Any, stream: Stream) -> None:
        if not isinstance(array, torch.Tensor):
            self._keep_cupy(array if array.base is None else array.base, stream)
        elif not (stream[0] and self._cupy_streams and stream in self._cupy_streams):
            # torch would use a stream of CuPy's when the tensor is freed, which may be too late.
            array.record_stream(self.public_stream(stream))

    def _keep_cupy(self, array: Any, stream: Stream) -> None:
        """CuPy's pool has no `record_stream`, so the memory is held past the array's death."""
        key = (id(array), stream)
        if key not in self._watched:
            self._watched.add(key)
            owner = self._cupy_streams.get(stream)
            weakref.finalize(array, self._array_freed, key, array.data, owner).atexit = False

    def _array_freed(self, key: tuple[int, Stream], memory: object, stream_owner: object) -> None:
        self._watched.discard(key)
        with suppress(DeviceError), self.polling():
            self._freed.append((self.record(key[1]), memory))
            self._release_freed()

    def _release_freed(self) -> None:
        with suppress(IndexError):
            while True:
                entry = self._freed.popleft()
                if runtime.eventQuery(entry[0].handle) == _NOT_READY:
                    self._freed.appendleft(entry)
                    return

    def copy_bytes(
        self, target: torch.Tensor, at: int, source: torch.Tensor, start: int, stop: int, on: Stream
    ) -> None:
        if self._count != 1:  # torch orders a copy between devices with the streams of both.
            super().copy_bytes(target, at, source, start, stop, on)
            return
        into, of = target.data_ptr() + at, source.data_ptr() + start
        handle = self._handle(on)
        try:
            runtime.memcpyAsync(into, of, stop - start, runtime.memcpyDefault, handle)
        except runtime.CUDARuntimeError as error:
            raise self.fault(0, error) from error

    def share(self, nbytes: int, device: int) -> tuple[torch.Tensor, bytes]:
        self.current_device()
        return cupy_ipc.share(nbytes, device)

    def attach(self, handle: bytes) -> torch.Tensor:
        self.current_device()
        return cupy_ipc.attach(handle)
