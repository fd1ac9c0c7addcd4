"""Shared memory segments: `memfd` files of a sealed size, mapped with no descriptor held."""

import _thread
import ctypes
import fcntl
import mmap
import os
import weakref

import numpy as np

from aiotensor._transport.memory import THREADED, Bytes

# Before Python 3.13, each `mmap.mmap` holds a descriptor for as long as it lives.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def available() -> bool:
    return hasattr(os, "memfd_create")


class _Mapping:
    """The base of every view of a segment."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _unmap, address, size).atexit = False


def _unmap(address: int, size: int) -> None:
    if size >= THREADED:
        # This may be the loop's thread, inside the collector, where no lock is safe to take.
        try:
            _thread.start_new_thread(_libc.munmap, (address, size))
        except RuntimeError:
            pass
        else:
            return
    _libc.munmap(address, size)


mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()


def _map(descriptor: int, size: int) -> Bytes:
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    mappings.add(mapping := _Mapping(address, size))
    return np.asarray(mapping)


def create(size: int) -> tuple[Bytes, int]:
    """A new segment, which takes no memory until it is written, and its descriptor."""
    descriptor = os.memfd_create("aiotensor", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
        return _map(descriptor, size), descriptor
    except BaseException:
        os.close(descriptor)
        raise


def attach(descriptor: int, size: int) -> Bytes:
    """Map a peer's segment. One that could shrink is refused: touching it would be a SIGBUS."""
    sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    if not sealed or os.fstat(descriptor).st_size != size:
        raise OSError("the segment is not sealed at its size")
    return _map(descriptor, size)


def name_of(descriptor: int) -> bytes:
    """Pairs a descriptor with its frame: the kernel drops descriptors that don't fit."""
    return os.fstat(descriptor).st_ino.to_bytes(8, "little")
