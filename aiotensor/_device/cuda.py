"""CUDA through torch alone: the generic backend, with quick stream switches and safe polling."""

import ctypes
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from aiotensor._device.accelerator import AcceleratorBackend, CaptureError, stream_key
from aiotensor._device.interface import Event, Placement, Stream

_C: Any = torch._C
_PRIVATE = (
    "_construct_storage_from_data_pointer",
    "_cuda_exchangeDevice",
    "_cuda_getCurrentRawStream",
    "_cuda_getCurrentStream",
    "_cuda_getDevice",
    "_cuda_hasPrimaryContext",
    "_cuda_setStream",
)
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


@functools.cache
def driver() -> Any:
    """CUDA's driver library. Loading it starts nothing, and no call of it makes a context."""
    # PyDLL keeps the GIL: getting it back from a busy thread would take milliseconds.
    return ctypes.PyDLL("libcuda.so.1")


class RelaxedCapture:
    """In the default mode, an event query on any thread ruins a capture on any other."""

    __slots__ = ("_mode",)

    def __enter__(self) -> None:
        self._mode = ctypes.byref(ctypes.c_int(_RELAXED))
        driver().cuThreadExchangeStreamCaptureMode(self._mode)

    def __exit__(self, *exc_info: object) -> None:
        driver().cuThreadExchangeStreamCaptureMode(self._mode)


class CudaBackend(AcceleratorBackend):
    """torch's public stream calls take 9 µs each; the ones beneath them take a fraction of one."""

    name = "torch.cuda"
    signal_types: tuple[type, ...] = (torch.Event, torch.Stream, torch.cuda.Event)

    def __init__(self) -> None:
        super().__init__("cuda")
        missing = [name for name in _PRIVATE if not hasattr(_C, name)]
        if missing:
            raise RuntimeError(
                f"aiotensor does not support torch {torch.__version__}, which lacks "
                f"torch._C.{missing[0]}: install a torch from 2.9 to 2.14"
            )
        self._handles: dict[Stream, int] = {}
        self._enter_device = _C._cuda_exchangeDevice
        self.current_device = _C._cuda_getDevice  # type: ignore[method-assign]
        self._set_stream = _C._cuda_setStream  # type: ignore[method-assign]
        self._has_context = _C._cuda_hasPrimaryContext  # type: ignore[method-assign]

    def placement(self) -> Placement:
        if not self._devices:
            return super().placement() if torch.cuda._initialized else None
        streams: tuple[Stream, ...] = ()
        for device in self._devices:  # For a few devices this is twice as quick as `map`.
            streams += (_C._cuda_getCurrentStream(device),)
        return _C._cuda_getDevice(), streams

    def prepare_test(self, placement: Placement) -> Callable[[], bool]:
        if placement is None:
            return lambda: not torch.cuda._initialized or self.placement() is None
        # A handle is read in half the time that a stream's name is.
        get_handle, get_device = _C._cuda_getCurrentRawStream, _C._cuda_getDevice
        device, streams = placement
        handles = [(stream[1], stream[0] and self._handle(stream)) for stream in streams]

        def is_placed() -> bool:
            if not self._devices:
                return self.placement() == placement
            for index, handle in handles:
                if get_handle(index) != handle:
                    return False
            return device == get_device()  # type: ignore[no-any-return]

        return is_placed

    def _handle(self, stream: Stream) -> int:
        handle = self._handles.get(stream)
        if handle is None:
            handle = self._handles[stream] = int(self.public_stream(stream).cuda_stream)
        return handle

    def current_stream(self, device: int) -> Stream:
        if not self._devices:
            return super().current_stream(device)
        stream: Stream = _C._cuda_getCurrentStream(device)
        return stream

    def _make_stream(self, device: int, flags: int = _NON_BLOCKING) -> Stream:
        """torch would deal out one of 32, and so at last one that already has another job."""
        handle = ctypes.c_void_p()
        with self.on_device(device), self.capture_safe():
            torch.cuda.mem_get_info(device)  # On a new thread, this gives the driver its context.
            create = ctypes.CDLL("libcuda.so.1").cuStreamCreate  # It may block, so not `driver()`.
            torch.cuda.check_error(create(ctypes.byref(handle), flags))
            return stream_key(torch.cuda.ExternalStream(handle.value, device))

    def capture_safe(self) -> AbstractContextManager[object]:
        return RelaxedCapture()

    def _record(self, stream: Stream) -> Event:
        if stream == self.current_stream(stream[1]) and torch.cuda.is_current_stream_capturing():
            raise CaptureError
        return super()._record(stream)

    def _handle_of(self, event: Any) -> int:
        return int(event.cuda_event if isinstance(event, torch.cuda.Event) else event.event_id)

    def adopt(self, signal: Any) -> tuple[int, Event]:
        self.current_device()
        return super().adopt(signal)

    def device_of(self, array: Any) -> int | None:
        if isinstance(array, torch.Tensor) and array.is_cuda:
            return array.get_device()
        return None

    def record_stream(self, array: Any, stream: Stream) -> None:
        if stream[2] < 0 or not isinstance(array, torch.Tensor):
            self._keep_foreign(array, stream)
            return
        try:
            array.record_stream(self._objects.get(stream) or self.public_stream(stream))
        except RuntimeError as error:
            # cudaMallocAsync's allocator refuses memory that isn't its own. The default one
            # passes over it.
            if "ptr not found" not in str(error):
                raise

    def _keep_foreign(self, array: Any, stream: Stream) -> None:
        """`keep`, for an array or a stream of a subclass's own library."""
        raise NotImplementedError
