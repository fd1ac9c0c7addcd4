"""Makes a forked child an ordinary process.

A child inherits a loop that it will never run, and much that still leads to the parent:

- A loop's signal handler does nothing but write the signal's number to a socket that the parent
  reads. So a SIGTERM for the child would leave it alive, and stop the parent.
- A loop's epoll set and timer are one kernel object in both processes. Tidying them up in the
  child would leave the parent deaf.
- An open socket hides the parent's death from its peers.
- The forking thread's context says that it serves a request, which has a deadline.

All of that is undone here, before any of the child's own code runs. The user's own descriptors
and plain signal handlers are left alone. Shared memory is seen to in `_transport.segments`.
"""

import asyncio
import contextvars
import os
import select
import signal
import socket
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from aiotensor._futures import poller
from aiotensor._internals.asyncio_objects import descriptors_of, forget_executor_threads
from aiotensor._state import loop_hooks as hooks

_sockets: weakref.WeakKeyDictionary[socket.socket, None] = weakref.WeakKeyDictionary()
_loops: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, None] = weakref.WeakKeyDictionary()
"""Those that have used one of `_sockets`. Another thread may add to either at any time."""


class _Forking(threading.local):
    """What the forking thread knows just before the fork."""

    mask: set[int | signal.Signals] | None = None
    loop: asyncio.AbstractEventLoop | None = None
    pollers: list[poller.Poller] | None = None


_forking = _Forking()


def close_in_children(sock: socket.socket) -> None:
    """Have each child that is forked from now on close `sock`, and let go of the running loop."""
    _sockets[sock] = None
    if loop := asyncio._get_running_loop():
        _loops[loop] = None


def _loop_signals() -> list[int]:
    """The signals whose handlers were installed by `add_signal_handler` or `asyncio.Runner`."""

    def is_loops(handler: Any) -> bool:
        owner = getattr(getattr(handler, "func", handler), "__self__", None)
        return (
            isinstance(owner, asyncio.AbstractEventLoop | asyncio.Runner)
            or getattr(handler, "__module__", None) == "asyncio.unix_events"
        )

    return [number for number in range(1, signal.NSIG) if is_loops(signal.getsignal(number))]


def _before() -> None:
    # A signal that reaches the child before its handlers are reset must wait for the default ones.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    signal.pthread_sigmask(signal.SIG_BLOCK, _loop_signals())
    _forking.loop, _forking.pollers = asyncio._get_running_loop(), poller._alive.members()


def _after() -> None:
    mask = _forking.mask
    vars(_forking).clear()
    if mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    try:
        _reset_signals()
        _close_descriptors()
        _leave_request()
        forget_executor_threads()
    finally:
        _after()


def _reset_signals() -> None:
    for number in _loop_signals():
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        signal.signal(number, default)
    signal.set_wakeup_fd(-1)


def _close_descriptors() -> None:
    for loop in {_forking.loop, *hooks.hooked_loops, *(ref() for ref in _loops.keyrefs())}:
        if loop is not None and loop.is_running():
            _cut_off(loop)
    for inherited in _forking.pollers or ():
        if inherited._timer is not None:
            _replace(inherited._timer._fd)
    poller._this_thread.poller = None
    for ref in _sockets.keyrefs():
        if sock := ref():
            sock.close()


def _cut_off(loop: Any) -> None:
    """Replace a loop's epoll set, and all that wakes it."""
    loop.call_soon_threadsafe = lambda *args, context=None: None
    loop.shutdown_default_executor = lambda *_: asyncio.sleep(0)  # It would wait to be woken.
    for descriptor in descriptors_of(loop):
        _replace(descriptor)


def _replace(descriptor: int) -> None:
    """Put something inert, an empty epoll set, in place of a descriptor.

    The number stays taken, since its owner closes it if an exception unwinds the loop in the child.
    """
    if descriptor >= 0 and hasattr(select, "epoll"):
        with select.epoll() as empty:
            os.dup2(empty.fileno(), descriptor, inheritable=False)


def _leave_request() -> None:
    """Each of aiotensor's context variables describes work that stays in the parent."""
    if _forking.loop is not None:
        sys.set_asyncgen_hooks(None, None)
    context, empty = contextvars.copy_context(), contextvars.Context()
    for name, module in list(sys.modules.items()):
        if name.startswith("aiotensor."):
            for value in vars(module).values():
                if type(value) is contextvars.ContextVar and value in context:
                    with suppress(LookupError):  # It has no default.
                        value.set(empty.run(value.get))


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
