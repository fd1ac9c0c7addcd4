"""The default executor of `run`'s loop, which is behind `asyncio.to_thread`.

A handler that is cancelled there leaves a stuck call like any other, but asyncio's own executor
would hide it, and wait for it before the loop can close. Outside handlers, this one behaves as
that does: a thread is waited for, cancelled or not.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

from aiotensor._futures import stuck
from aiotensor._futures.daemons import DaemonExecutor
from aiotensor._futures.threads import serves_many

P = ParamSpec("P")
T = TypeVar("T")

_THREADS = min(32, (os.cpu_count() or 1) + 4)
"""As many as a `ThreadPoolExecutor` has by default."""


class _Wanted:
    """A running job's future can't be cancelled, so this remembers the attempt."""

    gone = False

    def cancelled(self) -> bool:
        return self.gone


class DefaultExecutor(ThreadPoolExecutor):
    """Runs the jobs of handlers on threads of their own, which shutting down does not wait for."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="asyncio")
        self._for_handlers = DaemonExecutor(_THREADS, "asyncio-handler")
        self._pid = os.getpid()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if not serves_many.get() or self._pid != os.getpid():
            return super().submit(fn, *args, **kwargs)
        wanted = _Wanted()
        future = _Noting[T](wanted)
        self._for_handlers.submit(_run, wanted, partial(fn, *args, **kwargs), future=future)
        return future


class _Noting(Future[T]):
    def __init__(self, wanted: _Wanted) -> None:
        super().__init__()
        self._wanted = wanted

    def cancel(self) -> bool:
        self._wanted.gone = True
        return super().cancel()


def _run(wanted: _Wanted, call: Callable[[], Any]) -> Any:
    stuck.running[thread := threading.get_ident()] = wanted
    try:
        return call()
    finally:
        del stuck.running[thread]
