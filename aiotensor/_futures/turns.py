"""Keeping a result that is not fresh unchanged until it has been read.

Such a result may be a buffer that the function's next call overwrites. So its thread keeps its turn
until everyone who was waiting for the result has run up to their next suspension, however many
tasks, `wait_for`s and `then`s lie between. Their kernels may still be reading it then, so the next
call's streams also wait for theirs.

A turn waits only for the loop and for the result's own events, never for user code to do anything,
so it can't deadlock. That leaves the result that nobody has asked for when its turn ends, as in a
`gather` that is still waiting for something else. It is copied before another task's call runs.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary, ref

from aiotensor import _device
from aiotensor._device import Stream
from aiotensor._errors import AiotensorError
from aiotensor._futures.device_value import DeviceValue, record_value
from aiotensor._futures.executors import SerialExecutor
from aiotensor._futures.promise import Promise
from aiotensor._futures.snapshots import ARRAYS, AT_A_RUN, bytes_in, digest, is_data, snapshot
from aiotensor._futures.waiters import downstream
from aiotensor._internals.asyncio_objects import AnyFuture, callbacks_of
from aiotensor._state import capture, default_modes
from aiotensor._tree import Tree

_LOOK = 0.05
"""Seconds between a waiting thread's looks at whether the loop still runs."""

_LARGEST_COPY = 64 << 20
"""Bytes. A larger result is most likely a model's weights, of which many copies would not fit."""

_kept: WeakKeyDictionary[AnyFuture, list["Turn"]] = WeakKeyDictionary()
"""The turns whose results are on their way to each task."""


class _Lent(DeviceValue):
    """A value that notes the streams to which it is handed."""

    __slots__ = ("readers",)

    readers: set[Stream]

    def keep_for(self, streams: Iterable[Stream]) -> None:
        streams = set(streams)
        self.readers |= streams & self._current()
        super().keep_for(streams)

    def hand_over(self, wait: bool) -> None:
        self.readers |= self._current()
        super().hand_over(wait)

    def _current(self) -> set[Stream]:
        return set(map(_device.backend.current_stream, self.arrays))


class Turn:
    """Made on the worker thread, which later waits for it. The rest runs on the loop."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, executor: SerialExecutor, handovers: int
    ) -> None:
        """`handovers` is the executor's count when the call was made."""
        self._loop, self._executor, self._handovers = loop, executor, handovers
        self._readers: set[Stream] = set()
        self._over = threading.Event()
        self._holders = 0
        self._tasks: list[ref[AnyFuture]] = []
        self._was_read = False
        self._backup: DeviceValue | None = None
        self._at_risk = False
        self._digest: int | None = None

    def wait(self) -> set[Stream]:
        """Block until the result has been read, and give the streams that read it."""
        while self._loop.is_running() and not self._over.wait(_LOOK):
            pass
        return set(self._readers)

    def deliver(self, future: Promise[Any], device_value: DeviceValue) -> None:
        """Set `future`, and end the turn when its waiters have seen the result."""
        lent = _Lent(
            device_value.value,
            device_value.placement,
            device_value.footprint,
            device_value.arrays,
            device_value.events,
        )
        lent.readers = self._readers
        if device_value.arrays:
            self._readers.update(future._consumers or ())
        self._future, future._read = ref(future), self._read
        self._was_read = bool(future._listeners)
        waiters = downstream([future])
        try:
            future._publish(lent)
        finally:
            self._follow(future, *waiters)

    # While the turn lasts

    def _follow(self, future: AnyFuture, waiters: set[AnyFuture], links: int) -> None:
        self._holders += 1
        for task in waiters:
            if isinstance(task, asyncio.Task):
                _kept.setdefault(task, []).append(self)
                self._tasks.append(ref(task))
        others = [ref(each) for each in waiters if isinstance(each, Promise)]
        if _is_awaited_after_set(future):
            asyncio.Future.add_done_callback(
                future, lambda _: self._count_down(links, others), context=Context()
            )
        else:
            self._count_down(links + 1, others)

    def _count_down(self, turns: int, others: list[ref[Promise[Any]]]) -> None:
        if turns:
            self._loop.call_soon(self._count_down, turns - 1, others, context=Context())
            return
        for other in others:  # A `then` or a `wrap` may have passed it on, and wait for events.
            if (future := other()) is not None and _is_awaited_after_set(future):
                self._follow(future, *downstream([future]))
        self._release()

    def _release(self) -> None:
        self._holders -= 1
        if self._holders:
            return
        while self._tasks:
            if (task := self._tasks.pop()()) is not None:
                _kept[task].remove(self)
        try:
            if not self._was_read and (future := self._future()) is not None:
                if self._executor.handovers == self._handovers:
                    self._executor.unread[future] = self._back_up
                else:
                    self._back_up({})
        finally:
            self._over.set()

    # Afterwards

    def _back_up(self, copies: dict[int, DeviceValue | None]) -> None:
        """Another task's call is about to run. `copies` has those just made, by original."""
        future = self._future()
        on_its_loop = asyncio._get_running_loop() is self._loop
        if self._was_read or future is None or future._device_value is None or not on_its_loop:
            return
        device_value = future._device_value
        if not is_data(device_value.value):
            return  # Such an object is meant to be shared, and to change.
        self._at_risk = True
        # On the streams that made it, which the executor's next call waits for.
        with capture().placed(device_value.placement).entered(), default_modes():
            self._digest = digest(device_value.value, AT_A_RUN)
            if id(device_value.value) not in copies:
                copies[id(device_value.value)] = _copy_of(device_value)
        self._backup = copies[id(device_value.value)]

    def _read(self, value: Any) -> Any:
        """What a reader of the future gets: the result itself, unless that is no longer safe."""
        self._was_read = True
        if not self._at_risk:
            return value
        backup, future = self._backup, self._future()
        assert future is not None and future._device_value is not None
        with default_modes():
            unchanged = digest(value, AT_A_RUN) == self._digest
        if backup is None and not unchanged:
            raise AiotensorError(
                "a later call changed this result before anyone had asked for it, and it could not "
                "be copied first: await the call at once, or have the function return a copy"
            )
        # A graph's replay, or a call that is running, writes without any trace of it so far.
        known = (
            self._digest is not None
            and not future._device_value.arrays
            and self._executor.is_idle()
        )
        if backup is None or (unchanged and known):
            return value
        backup.hand_over(wait=True)
        return backup.value


def _copy_of(device_value: DeviceValue) -> DeviceValue | None:
    arrays = Tree(device_value.value, ARRAYS).leaves
    if sum(map(bytes_in, arrays)) > _LARGEST_COPY:
        return None
    try:
        copied = snapshot(device_value.value, records=True)
        return (
            None if copied.value is device_value.value else record_value(copied.value, False, None)
        )
    except (MemoryError, RuntimeError, AiotensorError):  # The device is full, or has faulted.
        return None


def _is_awaited_after_set(future: Any) -> bool:
    return future._device_value is not None and not future.done() and bool(callbacks_of(future))


def keep_turns() -> Callable[[], None]:
    """Keep the results that the running task has just got unchanged, until it calls back.

    Until then it must wait for nothing that needs one of those turns.
    """
    task = asyncio.current_task()
    assert task is not None
    turns = [*_kept.get(task, ())]
    for turn in turns:
        turn._holders += 1

    def release() -> None:
        while turns:
            turns.pop()._release()

    return release
