"""libc's calls on memory mappings, for what Python's `mmap` module can't do.

- Before Python 3.13 each `mmap.mmap` holds a descriptor for as long as it lives, and a process may
  keep thousands of received tensors in shared memory.
- It can't put one mapping in the place of another, which is how a tensor stays at its address while
  its memory becomes private before a `fork`.
- It can't free pages of memory that it did not map.

`os.memfd_create` and the names of its flags are missing from a Python that was built against an old
glibc, as conda-forge's is, whatever the system it runs on. So that call is made here too.

No call into libc but `discard_pages` is made off Linux.
"""

import _thread
import ctypes
import fcntl
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiotensor._internals import startup_check

_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
"""From Linux's `<sys/mman.h>`."""
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
"""From Linux's `<fcntl.h>`."""

with startup_check("libc's calls on memory mappings"):
    _libc = ctypes.CDLL(None, use_errno=True)
    _madvise_holding_gil = ctypes.PyDLL(None).madvise
    _munmap, _start_thread = _libc.munmap, _thread.start_new_thread
    HAVE_MEMFD = sys.platform == "linux" and hasattr(_libc, "memfd_create")
    if HAVE_MEMFD:
        _libc.mmap.restype = _libc.mremap.restype = ctypes.c_ssize_t


def _call(function: Any, *args: int) -> int:
    """Call a function whose arguments each fit a word. Raises `OSError`."""
    result: int = function(*map(ctypes.c_size_t, args))
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def create_memfd(name: bytes) -> int:
    """The descriptor of a new, empty file in memory, which can be sealed."""
    text = ctypes.create_string_buffer(name)
    return _call(_libc.memfd_create, ctypes.addressof(text), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)


def seal_size(descriptor: int) -> None:
    """Fix the size of a `memfd` file for good, for every process."""
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)


def can_shrink(descriptor: int) -> bool:
    return not fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK


def is_in_memory(descriptor: int) -> bool:
    """Whether a file is on a `tmpfs`. Only those can be asked for their seals."""
    with suppress(OSError):
        return sys.platform == "linux" and fcntl.fcntl(descriptor, _F_GET_SEALS) >= 0
    return False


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


def on_new_thread(fn: Callable[..., object], *args: object) -> None:
    """Safe inside the garbage collector: unlike `threading`, `_thread` takes no lock."""
    try:
        _start_thread(fn, args)
    except RuntimeError:
        fn(*args)


def unmap(address: int, size: int, in_background: bool) -> None:
    if in_background:
        on_new_thread(_call, _munmap, address, size)
    else:
        _call(_munmap, address, size)


def trim_heaps() -> None:
    """Have glibc give back the free pages in the middle of its heaps, which it otherwise keeps."""
    if hasattr(_libc, "malloc_trim"):
        _call(_libc.malloc_trim, 0)


def discard_pages(low: int, high: int) -> None:
    """Free the whole pages between two addresses, whose content nobody will read again."""
    low += -low % mmap.PAGESIZE
    high -= high % mmap.PAGESIZE
    if low < high:
        _madvise_holding_gil(ctypes.c_void_p(low), ctypes.c_size_t(high - low), mmap.MADV_DONTNEED)
