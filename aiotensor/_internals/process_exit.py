"""Leaving a process in which a thread or a kernel never ends.

Three things would go wrong. A thread that comes back from torch while the interpreter shuts down
aborts the process. C++ destructors free what such a thread still uses. And a device's libraries
wait for its kernels as they unload.
"""

import atexit
import ctypes
import signal
import threading
from collections.abc import Callable

from aiotensor._internals import startup_check

_LAST_RESORT = 10
"""Seconds for the interpreter to free its objects, before it is taken to have hung. A choice."""

with startup_check("the hooks for a process's exit"):
    before_threads_are_joined: Callable[[Callable[[], None]], None]
    before_threads_are_joined = threading._register_atexit  # type: ignore[attr-defined]
    """Unlike `atexit.register`, this runs before the user's handlers take away what jobs use."""
    _raise_in = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
        ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
    )

_stranded = False


def interrupt(thread: int) -> None:
    """Raise `SystemExit` in a thread, if it ever runs Python again."""
    _raise_in(thread, SystemExit)


def leave_work_behind() -> None:
    """Have the process end right after Python's own exit handlers and flushes, with its status."""
    global _stranded
    _stranded = True


@atexit.register
def _skip_destructors() -> None:
    """Handlers run in reverse order, so this follows all that were registered after the import."""
    if not _stranded:
        return
    libc = ctypes.CDLL(None)
    libc.fflush(None)
    if hasattr(libc, "on_exit"):  # glibc calls it with the status, before all earlier handlers.
        libc.on_exit(libc._exit, None)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LAST_RESORT)
