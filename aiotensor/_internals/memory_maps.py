"""libc's calls on memory mappings, for what Python's `mmap` module can't do.

- Before Python 3.13 each `mmap.mmap` holds a descriptor for as long as it lives, and a process may
  keep thousands of received tensors in shared memory.
- It can't put one mapping in the place of another, which is how a tensor stays at its address while
  its memory becomes private before a `fork`.
- It can't free pages of memory that it did not map.

Only `discard_pages` is used off Linux.
"""

import _thread
import ctypes
import mmap
import os
from contextlib import suppress
from typing import Any

from aiotensor._internals import startup_check

_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
"""From Linux's `<sys/mman.h>`."""

with startup_check("libc's calls on memory mappings"):
    _libc = ctypes.CDLL(None, use_errno=True)
    _madvise_holding_gil = ctypes.PyDLL(None).madvise
    _munmap, _start_thread = _libc.munmap, _thread.start_new_thread
    if hasattr(os, "memfd_create"):
        _libc.mmap.restype = _libc.mremap.restype = ctypes.c_ssize_t


def _call(function: Any, *args: int) -> int:
    """Call a function whose arguments each fit a word. Raises `OSError`."""
    result: int = function(*map(ctypes.c_size_t, args))
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def map_file(descriptor: int, size: int, sharing: int) -> int:
    """Map the start of a file for reading and writing, and return the address."""
    return _call(_libc.mmap, 0, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, descriptor, 0)


def set_inherited(address: int, size: int, inherited: bool) -> None:
    """Say whether forked children get a mapping."""
    _call(_libc.madvise, address, size, mmap.MADV_DOFORK if inherited else mmap.MADV_DONTFORK)


def grow(address: int, size: int, new_size: int) -> int:
    """Extend a mapping over more of its file, and return its new address."""
    return _call(_libc.mremap, address, size, new_size, _MREMAP_MAYMOVE)


def move_over(address: int, size: int, target: int) -> None:
    """Move a mapping to `target`, replacing what is there in one step."""
    _call(_libc.mremap, address, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, target)


def unmap(address: int, size: int, in_background: bool) -> None:
    """Safe inside the garbage collector: unlike `threading`, `_thread` takes no lock."""
    if in_background:
        with suppress(RuntimeError):
            _start_thread(_call, (_munmap, address, size))
            return
    _call(_munmap, address, size)


def discard_pages(low: int, high: int) -> None:
    """Free the whole pages between two addresses, whose content nobody will read again."""
    low += -low % mmap.PAGESIZE
    high -= high % mmap.PAGESIZE
    if low < high:
        _madvise_holding_gil(ctypes.c_void_p(low), ctypes.c_size_t(high - low), mmap.MADV_DONTNEED)
