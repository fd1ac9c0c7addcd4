"""Who waits for a future, and who else holds it.

Two promises rest on this. A result that its function may overwrite stays intact until all who wait
for it have run (`turns`). And cancelling one caller never cancels a future that others share.

The answers follow done callbacks from future to future, as `_internals.asyncio_objects` reads them.
"""

import asyncio
import sys
from collections.abc import Iterable
from typing import Any
from weakref import KeyedRef, getweakrefs, ref

from aiotensor._futures.entry import on_loop
from aiotensor._internals.asyncio_objects import (
    AnyFuture,
    awaited_by,
    callbacks_of,
    futures_in,
    is_shields,
    is_shields_cleanup,
    move_wakeup,
)


def _waits_on(future: AnyFuture) -> list[Any]:
    """Its callbacks, and those of ours that are called as soon as it is set."""
    return [*callbacks_of(future), *(getattr(future, "_listeners", None) or ())]


def downstream(futures: Iterable[AnyFuture]) -> tuple[set[AnyFuture], int]:
    """`futures` and those that wait for them, and the length of the longest chain of waits.

    A result moves down a chain by one link in each turn of the loop.
    """
    found, links = set(futures), 0
    level = [*found]
    while callbacks := [callback for future in level for callback in _waits_on(future)]:
        links += 1
        level = [*{each for callback in callbacks for each in futures_in(callback)} - found]
        found.update(level)
    return found, links


def is_private(box: list[Any]) -> bool:
    """Whether only its producer holds the future in `box`. The caller must hold it nowhere else."""
    if KeyedRef in map(type, getweakrefs(box[0])):  # It is in a WeakValueDictionary.
        return False
    # Two references are the box's and the argument of `getrefcount`.
    return sys.getrefcount(box[0]) - 2 <= _producers_references(box[0])


def _producers_references(future: object) -> int:
    if (known := getattr(future, "_producers_references", None)) is not None:
        return int(known)
    if type(future) is asyncio.Future:  # `run_in_executor`'s holds itself, in its callback.
        return any(future in futures_in(callback) for callback in callbacks_of(future))
    return isinstance(future, asyncio.Future)  # A task's first step does, or `gather`'s callback.


def has_other_waiters(awaited: AnyFuture, task: AnyFuture | None) -> bool:
    """Whether anything but `task` is waiting for `awaited`."""
    return any(
        other not in (task, awaited) and not other.done()
        for callback in _waits_on(awaited)
        if not is_shields_cleanup(callback)
        for other in futures_in(callback)
    )


def leads_only_to(future: AnyFuture, task: AnyFuture | None) -> bool:
    """Whether `task` waits for `future`, by unshielded links, and nothing else waits for those."""
    seen, todo = {future, task}, [] if future is task else [future]
    while todo:
        callbacks = _waits_on(link := todo.pop())
        waiters = {each for callback in callbacks for each in futures_in(callback)} - {link}
        if not waiters or any(map(is_shields, callbacks)):
            return False
        todo += waiters - seen
        seen |= waiters
    return task is not None


class Unshared:
    """Cancels a future that `waiter` waits for, unless others are waiting for it too."""

    def __init__(self, source: AnyFuture, waiter: AnyFuture) -> None:
        self._source, self._waiter = source, ref(waiter)

    def cancel(self, msg: Any = None) -> None:
        on_loop(self._source.get_loop(), self._cancel, msg)

    def _cancel(self, msg: Any) -> None:
        if not has_other_waiters(self._source, self._waiter()):
            self._source.cancel(msg)


def cancel_alone(task: AnyFuture) -> None:
    """Cancel a task, but not the future that it awaits if others are waiting for that too."""
    awaited = awaited_by(task)
    if awaited is None or not has_other_waiters(awaited, task):
        task.cancel()
        return
    # The task is woken by a cancelled stand-in, as it would have been by the future itself.
    stand_in = task.get_loop().create_future()
    move_wakeup(task, awaited, stand_in)
    stand_in.cancel()
