"""When a `dist.Work` is really over, and whether it succeeded.

Backends tell this in three ways. Gloo's collectives have a truthful future. Its point-to-point
works and `reduce_scatter` have none, and finish only inside `wait`, which gets a thread. NCCL's
future is done from the start, so its works are polled.

Aborting an NCCL communicator ends its kernels with no data, and their works then read as completed.
The watchdog notes an error on the group before it aborts, and gives each later work a true
*verdict*, its `get_future_result()`. After any other abort it calls them successes, and with
blocking waits there is no watchdog at all. So a work counts as a success only if its group is found
alive *after* the work has completed.
"""

import asyncio
import atexit
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

import torch

from aiotensor import _device
from aiotensor._device import HostBackend, Stream
from aiotensor._errors import DeviceError
from aiotensor._futures.entry import on_loop
from aiotensor._futures.poller import Poller
from aiotensor._futures.promise import Promise
from aiotensor._internals import c10d
from aiotensor._state import capture

Callback: TypeAlias = Callable[[Callable[[], Any]], object]
"""Is given a function, to be called at once, that returns the result or raises the error."""

_SPARE_THREADS = 8
"""Idle threads that are kept. A choice: it bounds only those, and never the waits at one time."""
_NO_TAG = 2**31 - 1  # The largest tag that c10d takes, and so the least likely to be in use.
_TRUE = ("1", "y", "yes", "t", "true")  # As c10d reads its variables.
_TIMEOUT, _COMM_ERROR = 1, 2  # c10d's WorkResult, in which 0 is success
_ENDED = -1  # Ours: see `_PossibleGroups.ended_unwatched`.
_CAUSES = {
    _TIMEOUT: "a collective of this group timed out: a rank is dead, silent or never called it",
    _ENDED: "a process group was aborted or destroyed before this collective was seen to end, so "
    "its data may be incomplete: await collectives before you destroy a group",
}
_CUT_OFF = "a collective of this group met a communication error: a rank is dead or cut off"
_SUSPECT = 0.1
"""Seconds, the watchdog's period. A work this old may have been ended by an abort."""
_VERDICT_WAIT = 0.5
"""Five such periods. The wait must end: with blocking waits there is never a verdict."""

_idle: list[SimpleQueue[Callable[[], object]]] = []
_busy: set[object] = set()
_awaited: set[object] = set()
_has_waited = False
os.register_at_fork(after_in_child=_busy.clear)
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_awaited.clear)

groups_in_use: weakref.WeakSet[Any] = weakref.WeakSet()
"""The groups, beside the default one, on which a wait may be left at exit."""


def on_own_thread(job: Callable[[], object]) -> None:
    """Run a job that waits for other ranks: it delays no other job, nor the interpreter's exit.

    A `ThreadPool` would do neither: it has a fixed number of threads, and is joined at exit.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="aiotensor-dist", daemon=True).start()
    inbox.put(job)


def _serve(inbox: SimpleQueue[Callable[[], object]]) -> None:
    while True:
        job = inbox.get()
        _busy.add(inbox)
        job()
        del job  # Freeing its tensors gives up the GIL too.
        _busy.discard(inbox)
        if len(_idle) >= _SPARE_THREADS:
            return
        _idle.append(inbox)


def when_over(work: Any, callback: Callback) -> None:
    """Call back on some thread, whose streams are ordered after a work that the host drives."""

    def tell(get: Callable[[], Any]) -> None:
        try:
            callback(get)
        finally:
            _awaited.discard(token)

    def wait() -> None:
        work.wait()

    global _has_waited
    _has_waited = True
    _awaited.add(token := object())
    try:
        signal = work.get_future()
    except RuntimeError:
        on_own_thread(partial(capture().call, tell, wait))
    else:
        signal.add_done_callback(lambda done: tell(done.value))


@atexit.register
def _end_waits() -> None:
    """A wait that ends while the interpreter shuts down aborts the process, so end them first.

    Gloo can't cancel, but a receive that times out fails all that waits on its group.
    """
    if not (_has_waited or _busy or groups_in_use):
        return
    groups: set[Any] = {*groups_in_use, torch.distributed.group.WORLD} - {None}
    for group in groups:
        if _awaited and group.size() > 1:
            with suppress(RuntimeError):
                unsent = group.recv([torch.empty(1)], (group.rank() + 1) % group.size(), _NO_TAG)
                unsent.wait(timedelta(milliseconds=1))
    for _ in range(50):  # A second at most: a wait that is stuck must not hold up the exit.
        ended = not (_awaited or _busy)
        time.sleep(0.02)  # The threads that called back have yet to let go of the interpreter.
        if ended:
            return


def follow_work(work: Any, future: Promise[Any], callback: Callback) -> None:
    """Settle `future` once the data of any backend's work is there.

    For a work that the host drives, that is left to `callback`.
    """
    kernel = None if _device.backend.placement() is None else _WorkOfUnknownGroup.of(work, None, [])
    if kernel is None:
        when_over(work, callback)
        return
    loop = future.get_loop()

    def ended(check: Callable[[], None]) -> None:
        try:
            check()
            on_loop(loop, future._set_finished_result, work.get_future().value())
        except Exception as error:
            future.set_exception(error)

    # No stream may wait for it early: NCCL then frees its inputs for their own stream to reuse.
    on_loop(loop, kernel.watch, loop, (id(work), 0, -1), ended)


class _NcclGroup:
    """One group's NCCL backend."""

    def __init__(self, group: Any, backend: Any) -> None:
        self._group, self.backend = weakref.ref(group), backend
        setting = os.getenv("TORCH_NCCL_BLOCKING_WAIT") or os.getenv("NCCL_BLOCKING_WAIT", "")
        self.blocking = setting.lower() in _TRUE

    def is_registered(self) -> bool:
        return self._group() in c10d.registered_groups()

    def has_error(self) -> bool:
        return bool(self.backend.get_error().value)

    def has_ended(self) -> bool:
        """Whether it was aborted or destroyed. During an abort, this waits for the abort's end."""
        devices = _device.backend
        try:
            for device in devices.active_devices():
                with devices.on_device(device):
                    c10d.require_communicator(self.backend)
        except torch.distributed.DistBackendError:
            return True
        return not self.is_registered()


_known: weakref.WeakKeyDictionary[Any, _NcclGroup | None] = weakref.WeakKeyDictionary()


def _nccl_of(group: Any) -> _NcclGroup | None:
    if group not in _known:
        backend = c10d.nccl_backend(group, _device.backend.type)
        _known[group] = None if backend is None else _NcclGroup(group, backend)
    return _known[group]


class _PossibleGroups:
    """The NCCL groups to which a work that was just issued may belong: `group`, or else any."""

    __slots__ = ("_candidates", "_groups")

    def __init__(self, group: Any = None) -> None:
        groups = {*c10d.registered_groups(), *_known} if group is None else (group,)
        self._groups = self._candidates = list(filter(None, map(_nccl_of, groups)))
        if len(self._groups) > 1:  # A group that has ended takes no work.
            self._candidates = [
                each for each in self._groups if not each.has_ended()
            ] or self._groups

    def __bool__(self) -> bool:
        return bool(self._groups)

    def blocking_timeout(self) -> float:
        """Seconds after which the work's `wait` must be called, since nothing else times it out."""
        blocking = (c10d.timeout_of(each.backend) for each in self._candidates if each.blocking)
        return min((timeout.total_seconds() for timeout in blocking), default=math.inf)

    def watchdog_has_failed(self) -> bool:
        """If so, only its verdict tells whether a completed work has succeeded."""
        return any(each.has_error() and each.is_registered() for each in self._groups)

    def ended_unwatched(self) -> bool:
        """If so, nothing tells whether a completed work has succeeded."""
        return any(
            each.has_ended() and not (each.has_error() and each.is_registered())
            for each in self._candidates
        )


class DeviceWork:
    """A work that is a kernel on its backend's own stream."""

    __slots__ = ("_callback", "_deadline", "_failures", "_groups", "_verdict", "_work")

    def __init__(self, work: Any, verdict: Any, group: Any, failures: list[int]) -> None:
        self._work = work
        self._verdict = verdict
        self._groups = _PossibleGroups(group)
        self._failures = failures
        self._deadline = time.monotonic() + self._groups.blocking_timeout()

    @classmethod
    def of(cls, work: Any, group: Any, failures: list[int]) -> "DeviceWork | None":
        """None if the host drives `work`.

        A group's works share `failures`: after one has failed, the rest may end with no data.
        """
        try:
            verdict = work.get_future_result()
        except RuntimeError:
            return None
        return cls(work, verdict, group, failures)

    def _failed(self) -> bool:
        if not self._failures and self._verdict.done() and (code := self._verdict.value()):
            self._failures.append(int(code))
        return bool(self._failures)

    def is_over(self) -> bool:
        try:
            return self._work.is_completed() or self._failed() or self._is_overdue()
        except RuntimeError:  # The device has faulted, and `check` will say so.
            return True

    def _is_overdue(self) -> bool:
        if time.monotonic() < self._deadline:
            return False
        self._failures.append(_TIMEOUT)  # Before `check` aborts, which ends the works behind it.
        return True

    def _succeeded(self) -> bool:
        """For a work that is over."""
        if self._failed() or not self._work.is_completed():
            return False
        if self._groups.ended_unwatched():
            self._failures.append(_ENDED)
        elif self._groups.watchdog_has_failed() and not self._verdict.done():
            self._failures.append(_COMM_ERROR)
        return not self._failed()

    def enforce_timeout(self) -> None:
        """With blocking waits, block until the work is over: only `wait` then times it out."""
        if self._deadline < math.inf:
            with _device.backend.on_active_device():
                self._work.wait()

    def check(self) -> None:
        """Raise why a work that is over has failed, if it has. Only then may this block."""
        with _device.backend.on_active_device():
            completed = self._work.is_completed()
            if not completed and time.monotonic() >= self._deadline:
                self.enforce_timeout()
            if self._succeeded():
                self._work.wait()
                return
            cause = self._failures[0]
            if completed and cause not in _CAUSES:
                self._work.wait()  # It raises the cause, unless the watchdog has seen that first.
        raise torch.distributed.DistBackendError(_CAUSES.get(cause, _CUT_OFF))

    def watch(self, loop: asyncio.AbstractEventLoop, stream: Stream, callback: Callback) -> None:
        """On the loop: call back with `check` once it is over. A stream's works end in order."""
        self._callback = callback
        poller = _pollers.get(loop)
        if poller is None:
            for closed in [other for other in list(_pollers) if other.is_closed()]:
                _pollers.pop(closed, None)
            poller = _pollers[loop] = Poller(loop, _WorksAsEvents())
        poller.watch(stream, self, self)

    def _event_fired(self, fault: DeviceError | None) -> None:
        with _device.backend.capture_safe():
            try:
                succeeded = self._succeeded()
            except RuntimeError:
                succeeded = False
            if succeeded:
                self._callback(self._work.wait)
                return
        on_own_thread(partial(self._callback, self.check))


class _WorkOfUnknownGroup(DeviceWork):
    """A work whose group is unknown, so that an earlier one's failure can't be.

    Aborting for that failure ends this kernel too, a moment before the watchdog says so. So once
    any group's watchdog has met a failure, the work waits for its own verdict. Where no group can
    be asked, a work that has waited long, as one behind a stuck one does, gives it that moment.
    """

    __slots__ = ("_issued_at", "_trusted_at")

    def __init__(self, work: Any, verdict: Any, group: Any, failures: list[int]) -> None:
        super().__init__(work, verdict, group, failures)
        self._issued_at = time.monotonic()
        self._trusted_at: float | None = None

    def _is_overdue(self) -> bool:
        """The deadline is that of any group, so it is for `wait` to find the timeout."""
        return time.monotonic() >= self._deadline

    def is_over(self) -> bool:
        if not super().is_over():
            return False
        if self._verdict.done():
            return True
        if self._groups:
            return not self._groups.watchdog_has_failed()
        now = time.monotonic()
        if self._trusted_at is None:
            self._trusted_at = now + _VERDICT_WAIT * (now - self._issued_at >= _SUSPECT)
        return now >= self._trusted_at


class _WorksAsEvents(HostBackend):
    """Lets a `Poller` wait for works, by giving it `is_over` in place of an event's query.

    The polling code is shared, but the loop's poller of events can't take these as well. It would
    have to ask each entry's kind on the way of every await. And it queries only the oldest entry of
    a stream, where a work whose kernel hangs must still be asked for its verdict, although the
    event that was recorded behind that kernel, and is watched first, never fires.
    """

    def query(self, event: DeviceWork) -> bool:  # type: ignore[override]
        return event.is_over()

    def capture_safe(self) -> AbstractContextManager[object]:
        return _device.backend.capture_safe()


_pollers: dict[asyncio.AbstractEventLoop, Poller] = {}
