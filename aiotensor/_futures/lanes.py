"""Worker threads, and the turns that offloaded calls take on them."""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future as Turn
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from aiotensor import _device
from aiotensor._device import Stream

at_work: set[int] = set()
"""The threads that are running an offloaded function. Each torch call there drops the GIL, and a
loop that polls would take it every time, so loops poll gently while this is not empty."""
os.register_at_fork(after_in_child=at_work.clear)


class Lane:
    """Runs jobs in arrival order. Its threads start on demand and end with it.

    A lane keeps its threads because cuDNN's plans and cuBLAS's handles are per thread.
    """

    def __init__(self, threads: int, name: str, offloads: bool = True) -> None:
        self._offloads = offloads
        self._threads = threads
        self._name = name
        self._pid = 0
        self._backend = _device.backend
        self._last_turn: Turn[None] | None = None
        self._last_streams: tuple[Stream, ...] = ()

    def submit(self, job: Callable[..., None], *args: Any) -> None:
        """Queue `job`, which must not raise."""
        if self._pid != os.getpid():  # A forked child has none of its parent's threads.
            self._executor = ThreadPoolExecutor(self._threads, f"aiotensor-{self._name}")
            self._pid, self._last_turn = os.getpid(), None
        self._last_turn = self._executor.submit(job, *args)

    def after(self, other: "Lane") -> None:
        """Hold later jobs until those that `other` has now are over."""
        if other._last_turn is not None and other._pid == os.getpid():
            self.submit(self._take_over, other, other._last_turn)

    def _take_over(self, other: "Lane", turn: "Turn[None]") -> None:
        wait([turn])
        self._last_streams = tuple({*self._last_streams, *other._last_streams})

    def begin_turn(self) -> None:
        """Order the current streams after the kernels of the job before."""
        backend = _device.backend
        for stream in self._last_streams:
            if self._backend is backend:
                backend.order(backend.current_stream(stream[1]), stream)
        if self._offloads:
            at_work.add(threading.get_ident())

    def end_turn(self) -> None:
        """Note where this job left its kernels."""
        at_work.discard(threading.get_ident())
        backend = self._backend = _device.backend
        placement = backend.placement()
        if self._threads == 1 and placement is not None:
            self._last_streams = tuple(placement[1][index] for index in backend.active_devices())


_by_owner: dict[int, Lane] = {}


def lane_of(owner: object) -> Lane:
    """The one-at-a-time lane of a service or object."""
    lane = _by_owner.get(id(owner))
    if lane is None:
        try:
            weakref.finalize(owner, _by_owner.pop, id(owner), None)
        except TypeError:  # It has `__slots__`, and no `__weakref__` among them.
            return lane_of(type(owner))
        lane = _by_owner.setdefault(id(owner), Lane(1, type(owner).__name__))
    return lane
