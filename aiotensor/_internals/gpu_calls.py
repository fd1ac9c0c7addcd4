"""The private calls behind torch's devices and streams, and the calls into CUDA's driver.

A task's device and streams are read at each of its steps, and `torch.cuda.current_stream()` takes
9 µs where the call beneath it takes 0.2 (H100). Some things have no public call at all: asking
whether a device has a context, and going back to a device without making one.

Calling any of these could start CUDA, after which `fork` is unsafe. So the check at start-up only
sees that they exist, and the GPU tests see what they do.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable
from typing import Any

import torch

from aiotensor._internals import startup_check

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def cuda_call(name: str) -> Any:
    """None in a build of torch without CUDA, where nothing calls it."""
    return getattr(torch._C, name) if torch.backends.cuda.is_built() else None


with startup_check("torch's devices and streams"):
    TORCH_CUDA, STARTED = vars(torch.cuda), "_initialized"
    """`TORCH_CUDA[STARTED]` is whether torch has started CUDA, without the cost of a call."""
    assert isinstance(TORCH_CUDA[STARTED], bool)

    get_device: Callable[[], int] = cuda_call("_cuda_getDevice")
    exchange_device: Callable[[int], int] = cuda_call("_cuda_exchangeDevice")
    """Sets the device, which makes its context, and returns the one before."""
    has_context: Callable[[int], bool] = cuda_call("_cuda_hasPrimaryContext")

    get_stream: Callable[[int], tuple[int, int, int]] = cuda_call("_cuda_getCurrentStream")
    """A device's current stream as its id, device index and device type, with no object made."""
    get_stream_handle: Callable[[int], int] = cuda_call("_cuda_getCurrentRawStream")
    """CUDA's handle of the same, in half the time."""
    set_stream: Callable[..., None] = cuda_call("_cuda_setStream")
    """Takes what `get_stream` gives, and makes that stream's device current too."""

    exchange_any_device: Callable[[int], int] = torch._C._accelerator_exchangeDevice
    """`exchange_device`, for any type of accelerator."""
    restore_any_device: Callable[[int], object] = torch._C._accelerator_maybeExchangeDevice
    """The same, but it makes no context. Neither does `_cuda_maybeExchangeDevice`, but that one
    keeps an earlier target in force when it is given the driver's device."""

    storage_at: Callable[[int, torch.device, int], Any]
    storage_at = torch._C._construct_storage_from_data_pointer
    """A storage on so many bytes at an address, which it neither copies nor frees."""


# CUDA's driver. `cuda.bindings` has these calls too, but CUDA must work with torch alone.


@functools.cache
def driver() -> Any:
    """CUDA's driver library. Loading it starts nothing, and no call of it makes a context."""
    # PyDLL keeps the GIL: getting it back from a busy thread would take milliseconds.
    return ctypes.PyDLL("libcuda.so.1")


_new_mode = functools.partial(struct.Struct("i").pack, _RELAXED)
"""Four bytes for the driver to write to, which nothing else sees. A ctypes array is dearer."""


class RelaxedCapture:
    """In the default mode, an event query on any thread ruins a capture on any other.

    One may be entered again once it has been left.
    """

    __slots__ = ("_exchange", "_mode")

    def __enter__(self) -> None:
        self._exchange = exchange = driver().cuThreadExchangeStreamCaptureMode
        self._mode = mode = _new_mode()
        exchange(mode)

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._exchange(self._mode)


@functools.cache
def has_driver() -> bool:
    try:
        driver()
    except OSError:
        return False
    return True


def any_context() -> bool:
    """Whether any library has made a context. Asking torch would start the driver."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    for device in itertools.count():
        failed = driver().cuDevicePrimaryCtxGetState(
            device, ctypes.byref(flags), ctypes.byref(active)
        )
        if failed or active.value:  # It fails before the driver starts, and past the last device.
            break
    return not failed


def create_stream(flags: int) -> Any:
    """The handle of a new stream on the driver's current device. It is never destroyed."""
    handle = ctypes.c_void_p()
    create = ctypes.CDLL("libcuda.so.1").cuStreamCreate  # It may block, so not `driver()`.
    torch.cuda.check_error(create(ctypes.byref(handle), flags))
    return handle.value
