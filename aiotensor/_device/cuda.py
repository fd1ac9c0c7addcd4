"""CUDA through torch alone: the generic backend, with quick stream switches and safe polling.

It is used where CuPy is not installed, and is the base of the backend that uses CuPy. It adds two
promises: no stream that it makes has another user, and its queries ruin no CUDA graph capture.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from aiotensor._device.accelerator import AcceleratorBackend, CaptureError, stream_key
from aiotensor._device.interface import Event, GraphPool, Launch, readings
from aiotensor._device.position import Placement, Stream
from aiotensor._internals import cuda_graphs, gpu_calls
from aiotensor._internals.gpu_calls import STARTED, TORCH_CUDA, RelaxedCapture

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


class CudaBackend(AcceleratorBackend):
    """torch's public stream calls take 9 µs each; the ones beneath them take a fraction of one."""

    name = "torch.cuda"
    captures_graphs = True
    capture_safe = RelaxedCapture
    signal_types: tuple[type, ...] = (torch.Event, torch.Stream, torch.cuda.Event)

    def __init__(self) -> None:
        super().__init__("cuda")
        self._handles: dict[Stream, int] = {}
        self._capture_streams: dict[int, list[Stream]] = {}
        """By device: those that no pool is using."""
        self._enter_device = gpu_calls.exchange_device
        self.current_device = gpu_calls.get_device  # type: ignore[method-assign]
        self._set_stream = gpu_calls.set_stream  # type: ignore[method-assign]
        self._has_context = gpu_calls.has_context  # type: ignore[assignment]

    def _start(self) -> bool:
        self.current_device()  # Until CUDA has started, torch counts the devices another way.
        each = [readings(gpu_calls.get_stream, device) for device in range(self.device_count())]
        self._current_streams = zip(*each, strict=False)
        return super()._start()

    def placement(self) -> Placement:
        if not self._devices:
            return super().placement() if TORCH_CUDA[STARTED] else None
        return gpu_calls.get_device(), next(self._current_streams)

    def prepare_test(self, placement: Placement) -> tuple[Iterator[object], object]:
        if placement is None and not TORCH_CUDA[STARTED]:
            return readings(TORCH_CUDA.get, STARTED), False
        if placement is None or not self._devices:
            return readings(lambda: self._devices or self.placement()), placement
        # A handle is read in half the time that a stream's name is.
        device, streams = placement
        handles = [readings(gpu_calls.get_stream_handle, stream[1]) for stream in streams]
        expected = [stream[0] and self._handle(stream) for stream in streams]
        if len(streams) == 1:  # There is no other device to be on.
            return handles[0], expected[0]
        return zip(readings(gpu_calls.get_device), *handles, strict=False), (device, *expected)

    def _handle(self, stream: Stream) -> int:
        handle = self._handles.get(stream)
        if handle is None:
            handle = self._handles[stream] = int(self.public_stream(stream).cuda_stream)
        return handle

    def current_stream(self, device: int) -> Stream:
        if not self._devices:
            return super().current_stream(device)
        stream: Stream = gpu_calls.get_stream(device)
        return stream

    def _make_stream(self, device: int, flags: int = _NON_BLOCKING) -> Stream:
        """torch would deal out one of 32, and so at last one that already has another job."""
        with self.on_device(device), self.capture_safe():
            torch.cuda.mem_get_info(device)  # On a new thread, this gives the driver its context.
            return stream_key(torch.cuda.ExternalStream(gpu_calls.create_stream(flags), device))

    def _record(self, stream: Stream) -> Event:
        if stream == self.current_stream(stream[1]) and torch.cuda.is_current_stream_capturing():
            raise CaptureError
        return super()._record(stream)

    def _handle_of(self, event: Any) -> int:
        return int(event.cuda_event if isinstance(event, torch.cuda.Event) else event.event_id)

    def adopt(self, signal: Any) -> tuple[int, Event]:
        self.current_device()
        return super().adopt(signal)

    def graph_pool(self, device: int) -> GraphPool:
        if (allocator := torch.cuda.get_allocator_backend()) != "native":
            raise NotImplementedError(f"the {allocator} allocator has no private pools")
        return _GraphPool(self, device, self._capture_streams.setdefault(device, []))

    def device_of(self, array: Any) -> int | None:
        if isinstance(array, torch.Tensor) and array.is_cuda:
            return array.get_device()
        return None

    def record_stream(self, array: Any, stream: Stream) -> None:
        try:
            array.record_stream(self._objects[stream])
        except (KeyError, AttributeError):  # A stream's first time, or not torch's.
            if stream[2] < 0 or not isinstance(array, torch.Tensor):
                self._record_foreign_stream(array, stream)
            elif stream in self._objects:
                raise
            else:
                self.public_stream(stream)
                self.record_stream(array, stream)
        except RuntimeError as error:
            # cudaMallocAsync's allocator refuses memory that isn't its own. The default one
            # passes over it.
            if "ptr not found" not in str(error):
                raise

    def _record_foreign_stream(self, array: Any, stream: Stream) -> None:
        """`record_stream`, for an array or a stream of a subclass's own library."""
        raise NotImplementedError


class _GraphPool:
    """One of the allocator's private pools, and a stream that only its captures use.

    cuBLAS keeps scratch memory for each stream, so graphs of two pools, which may run at once, must
    not be captured on the same one.
    """

    def __init__(self, backend: CudaBackend, device: int, spare: list[Stream]) -> None:
        self.device, self._backend, self._id = device, backend, torch.cuda.graph_pool_handle()
        self._stream = spare.pop() if spare else backend.new_stream(device)
        weakref.finalize(self, spare.append, self._stream).atexit = False

    def capture(self, fn: Callable[[], list[torch.Tensor]]) -> tuple[Launch, list[torch.Tensor]]:
        backend, device, tensors = self._backend, self.device, list[torch.Tensor]()
        with backend.placed(self._stream):
            cuda_graphs.begin_pool(device, self._id)
            weakref.finalize(self, cuda_graphs.release_pool, device, self._id).atexit = False
            try:
                handle = backend._handle(self._stream)
                graph = cuda_graphs.capture(handle, lambda: tensors.extend(fn()))
            finally:
                cuda_graphs.end_pool(device, self._id)

        def launch(stream: Stream) -> None:
            backend._on(device, graph.launch, backend._handle(stream))

        return launch, [*map(_unowned, tensors)]


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the memory of a contiguous one, which does not keep that memory allocated."""
    storage = gpu_calls.storage_at(tensor.data_ptr(), tensor.device, tensor.nbytes)
    with torch.inference_mode(False):
        return tensor.new_empty(0).set_(storage).view(tensor.shape)
