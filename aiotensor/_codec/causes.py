"""Whose fault it is when encoding or decoding raises. Only what no one else caused is damage."""

import sys
import traceback

import torch

from aiotensor._errors import AiotensorError, DeviceError, Overloaded

_OURS = sys.stdlib_module_names | {"aiotensor", "torch", "numpy", "cupy"}
"""The packages that the codec itself calls on what a message says."""


def machine_fault(error: BaseException | None, doing: str) -> AiotensorError | None:
    """The error to raise if `error` or its cause is a lack of memory, or a device's fault."""
    for _ in range(8):  # Causes may form a circle.
        # torch's host allocator raises a plain RuntimeError.
        host = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
        if host or isinstance(error, MemoryError | torch.OutOfMemoryError):
            return Overloaded(f"there is no memory to {doing}: {error!r:.500}")
        if isinstance(error, DeviceError | torch.AcceleratorError):
            return DeviceError(f"can't {doing}, as the device failed: {error!r:.500}")
        error = None if error is None else error.__cause__
    return None


def users_function(error: BaseException) -> str | None:
    """The name of the user's function that `error` came out of, such as a `__setstate__`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "__main__" or package not in _OURS:
            return frame.f_code.co_qualname
    return None
