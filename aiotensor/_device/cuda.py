"""CUDA through torch alone: the generic backend, with quick stream switches and safe polling."""

import ctypes
import functools
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from aiotensor._device.accelerator import AcceleratorBackend
from aiotensor._device.base import Event, Placement, Stream

_C: Any = torch._C
_PRIVATE = (
    "_cuda_exchangeDevice",
    "_cuda_getCurrentStream",
    "_cuda_getDevice",
    "_cuda_hasPrimaryContext",
    "_cuda_maybeExchangeDevice",
    "_cuda_setStream",
)
_RELAXED = 2

CAPTURING = (
    "this stream is being captured into a CUDA graph, so its work does not run and can't be "
    "awaited: await after the graph's replay()"
)


@functools.cache
def _exchange_capture_mode() -> Any:
    # PyDLL keeps the GIL: getting it back from a busy thread would take milliseconds.
    return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


class RelaxedCapture:
    """In the default mode, an event query on any thread ruins a capture on any other."""

    __slots__ = ("_mode",)

    def __enter__(self) -> None:
        self._mode = ctypes.byref(ctypes.c_int(_RELAXED))
        _exchange_capture_mode()(self._mode)

    def __exit__(self, *exc_info: object) -> None:
        _exchange_capture_mode()(self._mode)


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
        self._count = 0
        """The number of devices, once CUDA is in use."""
        os.register_at_fork(after_in_child=self._forget)

    def _start(self) -> None:
        torch.cuda.init()
        self._count = torch.cuda.device_count()

    def device_count(self) -> int:
        return self._count or torch.cuda.device_count()

    def active_devices(self) -> Sequence[int]:
        if self._count == 1:
            return (0,)
        return [index for index in range(self._count) if _C._cuda_hasPrimaryContext(index)]

    def placement(self) -> Placement:
        if self._count == 1:
            return 0, (_C._cuda_getCurrentStream(0),)
        if self._count:
            return _C._cuda_getDevice(), tuple(map(_C._cuda_getCurrentStream, range(self._count)))
        if torch.cuda._initialized and torch.cuda.is_initialized():
            self._start()
            return self.placement()
        return None

    def place(self, placement: Placement) -> None:
        if self._count == 1 and placement is not None:
            stream = placement[1][0]
            if stream != _C._cuda_getCurrentStream(0):
                _C._cuda_setStream(*stream)
                if stream in self._trunks:
                    self._became_current(stream)
            return
        super().place(placement)

    def _set_stream(self, stream: Stream) -> None:
        _C._cuda_setStream(*stream)

    def _set_device(self, device: int) -> None:
        # Unlike `set_device`, this creates no context on a device that has none.
        _C._cuda_maybeExchangeDevice(device)

    def _forget(self) -> None:
        """A forked child can't use its parent's CUDA."""
        self._count = 0

    def current_device(self) -> int:
        if not self._count:
            self._start()
        return 0 if self._count == 1 else int(_C._cuda_getDevice())

    def current_stream(self, device: int) -> Stream:
        if not self._count:
            self._start()
        stream: Stream = _C._cuda_getCurrentStream(device)
        return stream

    def polling(self) -> AbstractContextManager[object]:
        return RelaxedCapture()

    def record(self, stream: Stream) -> Event:
        if stream[0] and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(CAPTURING)
        return super().record(stream)

    def _handle_of(self, event: Any) -> int:
        return int(event.cuda_event if isinstance(event, torch.cuda.Event) else event.event_id)

    def adopt(self, signal: Any) -> tuple[int, Event]:
        self.current_device()
        return super().adopt(signal)

    def device_of(self, array: Any) -> int | None:
        if isinstance(array, torch.Tensor) and array.is_cuda:
            return array.get_device()
        return None
