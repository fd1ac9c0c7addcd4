"""Worker threads, and the order in which offloaded calls take them.

Running calls one at a time on the host is not enough: their kernels may be on different streams,
and overlap on the device. So a call's *turn* begins by making its streams wait for those of the
call before it, and for those of whoever is still reading that call's result.
"""

import os
import threading
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

from aiotensor import _device
from aiotensor._device import Stream
from aiotensor._internals.storages import prepare_thread_for_graphs

T = TypeVar("T")

at_work: set[int] = set()
"""The threads that are running an offloaded function. Each torch call there drops the GIL, and a
loop that polls would take it every time, so loops poll gently while this is not empty."""
os.register_at_fork(after_in_child=at_work.clear)


class ThreadPool:
    """A `ThreadPoolExecutor` that works in a forked child, which has none of its parent's threads.

    Offloaded calls and parallel copies run on these, and the process waits for them at exit. A wait
    for a collective may never end, so `work` keeps daemon threads for those.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._threads, self._name = threads, f"aiotensor-{name}"
        self._pid = 0

    def is_started(self) -> bool:
        """Whether it has had a job in this process."""
        return self._pid == os.getpid()

    def submit(self, job: Callable[..., T], *args: Any) -> Future[T]:
        if self._pid != (pid := os.getpid()):
            self._executor, self._pid = ThreadPoolExecutor(self._threads, self._name), pid
        return self._executor.submit(job, *args)


class SerialExecutor:
    """Runs jobs in arrival order. Its threads start on demand and end with it.

    An executor keeps its threads because cuDNN's plans and cuBLAS's handles are per thread.
    """

    def __init__(self, threads: int, name: str, offloads: bool = True) -> None:
        self.offloads = offloads
        self.handovers = 0
        """How often a call came from another task than the call before it."""
        self.unread: weakref.WeakKeyDictionary[Any, Callable[[Any], None]]
        self.unread = weakref.WeakKeyDictionary()
        """The last task's results that nobody has asked for, each with a way to back it up."""
        self._task = 0
        self._threads = threads
        self._pool = ThreadPool(threads, name)
        self._backend = _device.backend
        self._last_job: Future[None] | None = None
        self._last_streams: Collection[Stream] = ()
        self._kept_turns: dict[int, Callable[[], Collection[Stream]]] = {}

    def submit(self, job: Callable[..., None], *args: Any) -> None:
        """Queue `job`, which must not raise. If no thread can start, it is queued all the same."""
        if not self._pool.is_started():
            self._last_job = None
            self._kept_turns.clear()
        self._last_job = self._pool.submit(job, *args)

    def called_by(self, task: object) -> None:
        """Before `submit`. A task's own later calls may overwrite its results, but no other's."""
        if id(task) != self._task:
            self._task = id(task)
            self.handovers += 1
            copies: dict[int, Any] = {}
            while self.unread:
                with suppress(KeyError):  # It was collected just now.
                    self.unread.popitem()[1](copies)

    def is_idle(self) -> bool:
        """Whether it is sure that no job is queued or running."""
        return self._threads == 1 and (self._last_job is None or self._last_job.done())

    def after(self, other: "SerialExecutor") -> None:
        """Hold later jobs until those that `other` has now are over."""
        if other._last_job is not None and other._pool.is_started():
            self.submit(self._take_over, other, other._last_job)

    def _take_over(self, other: "SerialExecutor", last_job: "Future[None]") -> None:
        wait([last_job])
        readers = [stream for kept in [*other._kept_turns.values()] for stream in kept()]
        self._last_streams = {*self._last_streams, *other._last_streams, *readers}

    def keep_turn(self, wait: Callable[[], Collection[Stream]]) -> None:
        """This thread's next job begins after `wait()`, and after the streams that it gives."""
        self._kept_turns[threading.get_ident()] = wait

    def begin_turn(self) -> None:
        """Wait for the job before, and order the current streams after its kernels."""
        backend, streams = _device.backend, self._last_streams
        if kept := self._kept_turns.pop(threading.get_ident(), None):
            streams = {*streams, *kept()}
            if self._threads == 1:
                self._last_streams = streams
        for stream in streams:
            if self._backend is backend:
                backend.order(backend.current_stream(stream[1]), stream)
        prepare_thread_for_graphs()
        if self.offloads:
            at_work.add(threading.get_ident())

    def end_turn(self) -> None:
        """Note where this job left its kernels."""
        at_work.discard(threading.get_ident())
        prepare_thread_for_graphs()
        backend = self._backend = _device.backend
        placement = backend.placement()
        if self._threads == 1 and placement is not None:
            self._last_streams = tuple(placement[1][index] for index in backend.active_devices())


_by_owner: dict[int, SerialExecutor] = {}


def executor_of(owner: object) -> SerialExecutor:
    """The one-at-a-time executor of a service or object."""
    executor = _by_owner.get(id(owner))
    if executor is None:
        try:
            weakref.finalize(owner, _by_owner.pop, id(owner), None)
        except TypeError:  # It has `__slots__`, and no `__weakref__` among them.
            return executor_of(type(owner))
        executor = _by_owner.setdefault(id(owner), SerialExecutor(1, type(owner).__name__))
    return executor
