"""Device memory that other processes can map.

It comes from `cudaMalloc`: memory from torch's allocator has no IPC handle when expandable
segments are on. So torch doesn't free it either: that follows when its storage's last view goes.
"""

import atexit
import os
import secrets
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from cupy.cuda import runtime

from aiotensor._internals import gpu_calls
from aiotensor._internals.gpu_calls import RelaxedCapture

_HANDLE = struct.Struct("<16sQ32s64s")  # our name for the memory, size, PCI bus id, CUDA's handle
_FREEING = "aiotensor-free"
_EXIT_WAIT = 5.0
"""Seconds. Freeing waits for kernels, and a stuck one must not keep the process from exiting."""


class _Memory:
    """An allocation or a mapping, which ends with the last storage that holds it."""

    def __init__(self, pointer: int, nbytes: int, device: int, free: Callable[[int], None]) -> None:
        self._where = pointer, torch.device("cuda", device), nbytes
        weakref.finalize(self, _free_later, os.getpid(), free, pointer, device).atexit = False

    def tensor(self) -> torch.Tensor:
        """The memory as `device`'s, wherever it lies: `as_tensor` might copy it there instead."""
        storage = gpu_calls.storage_at(*self._where)
        storage.memory = self
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


_own: weakref.WeakValueDictionary[bytes, _Memory] = weakref.WeakValueDictionary()
"""CUDA refuses to open a handle in the process that made it.

No weak reference to a storage would do, on torch 2.9: Python's may give one that is being
destroyed, and torch's keeps its finalizers from running.
"""


@contextmanager
def _calling(device: int) -> Iterator[None]:
    try:
        with torch.accelerator.device_index(device), RelaxedCapture():
            yield
    except runtime.CUDARuntimeError as error:
        raise OSError(f"CUDA IPC is not available: {error}") from error


def _free_later(pid: int, free: Callable[[int], None], pointer: int, device: int) -> None:
    """Freeing waits for every running kernel, and the last reference may go on a loop."""

    def run() -> None:
        with suppress(OSError), _calling(device):
            free(pointer)

    if pid == os.getpid() and threading.main_thread().is_alive():
        with suppress(RuntimeError):  # No thread can start.
            threading.Thread(target=run, name=_FREEING, daemon=True).start()


@atexit.register
def _finish_freeing() -> None:
    """A thread that comes back from CUDA while the interpreter shuts down aborts the process."""
    deadline = time.monotonic() + _EXIT_WAIT
    for thread in threading.enumerate():
        if thread.name == _FREEING and thread.is_alive():
            thread.join(deadline - time.monotonic())


def share(nbytes: int, device: int) -> tuple[torch.Tensor, bytes]:
    """See `Backend.share`."""
    name = secrets.token_bytes(16)
    with _calling(device):
        pointer = runtime.malloc(nbytes)
        memory = _own[name] = _Memory(pointer, nbytes, device, runtime.free)
        bus = runtime.deviceGetPCIBusId(device).encode()
        return memory.tensor(), _HANDLE.pack(name, nbytes, bus, runtime.ipcGetMemHandle(pointer))


def attach(handle: bytes, active: Sequence[int]) -> torch.Tensor:
    """See `Backend.attach`. `active` are the devices on which this process has a context.

    Memory of any other device is mapped into the first of them, by peer access. Where there is no
    such access, CUDA refuses.
    """
    if len(handle) != _HANDLE.size:
        raise OSError("not a handle of shared CUDA memory")
    name, nbytes, bus, theirs = _HANDLE.unpack(handle)
    if (memory := _own.get(name)) is not None:
        return memory.tensor()
    with _calling(active[0]):
        buses = {runtime.deviceGetPCIBusId(device).encode(): device for device in active}
    device = buses.get(bus.rstrip(b"\0"), active[0])
    with _calling(device):
        pointer = runtime.ipcOpenMemHandle(theirs)  # CuPy asks for lazy peer access.
        return _Memory(pointer, nbytes, device, runtime.ipcCloseMemHandle).tensor()
