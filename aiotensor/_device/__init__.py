"""One small interface over devices, and the choice of its implementation.

The rest of the package names no type of device. It uses `backend`, one of these, each built on the
one before: `AcceleratorBackend` for any of torch's accelerators, `CudaBackend`, and `CupyBackend`.
Without a device it is `HostBackend`, and tests put simulated devices in its place.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec

import torch

from aiotensor._device.accelerator import AcceleratorBackend
from aiotensor._device.cuda import CudaBackend
from aiotensor._device.interface import Backend, Event, HostBackend
from aiotensor._device.position import Placement, Stream

__all__ = [
    "Backend",
    "Event",
    "HostBackend",
    "Placement",
    "Stream",
    "backend",
    "on_change",
    "placed",
    "use_backend",
]


def _choose() -> Backend:
    """The best backend for this build of torch. Starts no driver, so `fork` stays safe."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return HostBackend()
    if accelerator.type != "cuda":
        # Without `is_initialized` there is no telling when to start; MPS has one stream anyway.
        usable = hasattr(torch.get_device_module(accelerator), "is_initialized")
        return AcceleratorBackend(accelerator.type) if usable else HostBackend()
    if torch.version.hip is not None:
        return AcceleratorBackend("cuda")
    if find_spec("cupy") is None:
        return CudaBackend()
    try:
        from aiotensor._device.cupy import CupyBackend
    except ImportError as error:
        logging.getLogger("aiotensor").warning("CuPy can't be imported, so is not used: %s", error)
        return CudaBackend()
    return CupyBackend()


backend: Backend = _choose()
"""The backend in force. Read it as `_device.backend` at each use: tests replace it."""

on_change: list[Callable[[], None]] = []
"""Called after `backend` has been replaced."""


@contextmanager
def use_backend(replacement: Backend) -> Iterator[None]:
    """Put `replacement` in force for the whole process."""
    previous = backend
    _install(replacement)
    try:
        yield
    finally:
        _install(previous)


def _install(replacement: Backend) -> None:
    global backend
    backend = replacement
    for callback in on_change:
        callback()


def placed(stream: Stream) -> AbstractContextManager[None]:
    """`Backend.placed`, on the backend in force."""
    return backend.placed(stream)
