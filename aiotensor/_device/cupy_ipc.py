"""Device memory that other processes can map.

It comes from `cudaMalloc`: memory from torch's allocator has no IPC handle when expandable
segments are on.
"""

import os
import secrets
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from cupy.cuda import runtime

from aiotensor._device.cuda import RelaxedCapture

_HANDLE = struct.Struct("<16sQ32s64s")  # our name for the memory, size, PCI bus id, CUDA's handle

_own: "weakref.WeakValueDictionary[bytes, _Memory]" = weakref.WeakValueDictionary()
"""CUDA refuses to open a handle in the process that made it."""


@contextmanager
def _calling(device: int) -> Iterator[None]:
    try:
        with torch.cuda.device(device), RelaxedCapture():
            yield
    except runtime.CUDARuntimeError as error:
        raise OSError(f"CUDA IPC is not available: {error}") from error


class _Memory:
    """Lives as long as a tensor's storage refers to it."""

    def __init__(self, pointer: int, nbytes: int, device: int, free: Callable[[int], None]) -> None:
        self.device = device
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (pointer, False),
            "version": 2,
        }
        weakref.finalize(self, _free_later, os.getpid(), free, pointer, device).atexit = False

    def tensor(self) -> torch.Tensor:
        return torch.as_tensor(self, device=torch.device("cuda", self.device))


def _free_later(pid: int, free: Callable[[int], None], pointer: int, device: int) -> None:
    """Freeing waits for every running kernel, and the last reference may go on a loop."""

    def run() -> None:
        with suppress(OSError), _calling(device):
            free(pointer)

    if pid == os.getpid():
        with suppress(RuntimeError):  # The interpreter is ending.
            threading.Thread(target=run, name="aiotensor-free", daemon=True).start()


def share(nbytes: int, device: int) -> tuple[torch.Tensor, bytes]:
    """See `Backend.share`."""
    name = secrets.token_bytes(16)
    with _calling(device):
        pointer = runtime.malloc(nbytes)
        memory = _own[name] = _Memory(pointer, nbytes, device, runtime.free)
        bus = runtime.deviceGetPCIBusId(device).encode()
        return memory.tensor(), _HANDLE.pack(name, nbytes, bus, runtime.ipcGetMemHandle(pointer))


def attach(handle: bytes) -> torch.Tensor:
    """See `Backend.attach`."""
    if len(handle) != _HANDLE.size:
        raise OSError("not a handle of shared CUDA memory")
    name, nbytes, bus, theirs = _HANDLE.unpack(handle)
    if (memory := _own.get(name)) is not None:
        return memory.tensor()
    with _calling(torch.cuda.current_device()):
        device = runtime.deviceGetByPCIBusId(bus.rstrip(b"\0").decode(errors="replace"))
    with _calling(device):
        pointer = runtime.ipcOpenMemHandle(theirs)
        return _Memory(pointer, nbytes, device, runtime.ipcCloseMemHandle).tensor()
