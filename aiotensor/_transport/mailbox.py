"""Shared memory for one small message, which spares a peer that is polling two system calls.

Those calls are most of what is left of a small call's time. So the reading end of a busy Unix
socket makes a *mailbox*, and looks into it at each turn of its spin. A message that is posted there
is part of the stream all the same, as if the socket had carried it.

    reader   `ready` = how many bytes of the stream it has taken, for as long as it polls; else 0
    writer   posts only if that is all that it has sent: the frame, and then `posted` = its size

The invariants. A posted frame comes before all that is unread in the socket, so the reader looks
here after each read, and before it uses the bytes. And none is overlooked: the reader clears
`ready` and then reads `posted`, the writer sets `posted` and then reads `ready`, so one of them
sees the other. A writer that finds `ready` cleared wakes the reader with a BEAT.

That takes stores that are seen in order, and a fence between each store and load. On x86 the first
is given, and any operation on a lock is the second. Other processors use the socket alone.
"""

import ctypes
import mmap
import os
import platform
import threading
import weakref

from aiotensor._internals import memory_maps
from aiotensor._transport import segments

_SIZE = 68 << 10
"""Room for the largest message that needs no segment. Pages take no memory until they are used."""
_POSTED, _SLOT = 64, 72
"""Offsets. Each end's word has a cache line of its own, and a frame begins in the writer's."""
CAPACITY = _SIZE - _SLOT


def available() -> bool:
    return segments.available() and platform.machine() == "x86_64"


class Mailbox:
    """Either end's view. The peer may write anything here, so a frame is copied, then checked."""

    __slots__ = ("posted", "ready", "slot")

    def __init__(self, memory: memoryview) -> None:
        self.ready = memory[:8].cast("Q")
        self.posted = memory[_POSTED:_SLOT].cast("Q")
        self.slot = memory[_SLOT:]

    def close_door(self) -> None:
        """For the reader, which must then look at `posted` once more."""
        with threading.Lock():
            self.ready[0] = 0


def blank() -> Mailbox:
    """Stands in for one, and is never ready or posted to."""
    return Mailbox(memoryview(bytearray(_SLOT)))


def create() -> tuple[Mailbox, int]:
    """The reader's view, and a descriptor for the writer. Raises `OSError`."""
    descriptor = segments.create_file(b"mailbox of aiotensor", _SIZE)
    try:
        return attach(descriptor), descriptor
    except BaseException:
        os.close(descriptor)
        raise


def attach(descriptor: int) -> Mailbox:
    """It is mapped for as long as any view of it lives. Raises `OSError`."""
    segments.check_sealed(descriptor, _SIZE)
    address = memory_maps.map_file(descriptor, _SIZE, mmap.MAP_SHARED)
    memory = (ctypes.c_ubyte * _SIZE).from_address(address)
    weakref.finalize(memory, memory_maps.unmap, address, _SIZE, False).atexit = False
    return Mailbox(memoryview(memory).cast("B"))
