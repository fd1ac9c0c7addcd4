"""Who waits for a future, and who else holds it.

asyncio has no public answer. But all that waits for a future, be it a task, `gather`, `wait_for` or
`shield`, has left a callback on it, and that callback holds the future which it will complete.
"""

import asyncio
import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias
from weakref import KeyedRef, getweakrefs, ref

from aiotensor._futures.entry import on_loop

AnyFuture: TypeAlias = asyncio.Future[Any]


def callbacks_of(future: AnyFuture) -> list[Any]:
    """What is called when `future` is done."""
    return [callback for callback, _ in future._callbacks or ()]


def _waits_on(future: AnyFuture) -> list[Any]:
    """Its callbacks, and those of ours that are called as soon as it is set."""
    return [*callbacks_of(future), *(getattr(future, "_listeners", None) or ())]


def _futures_in(callback: Any) -> Iterator[AnyFuture]:
    cells = getattr(callback, "__closure__", None) or ()
    held = getattr(callback, "__self__", None), *getattr(callback, "args", ())
    for each in (*held, *gc.get_referents(*cells)):
        if isinstance(each, asyncio.Future):
            yield each
        elif type(each).__module__.startswith(("asyncio.", "anyio.")):
            # A task group wakes its parent with a future, and `as_completed` through a queue.
            waiter = getattr(each, "_on_completed_fut", None)
            getters = getattr(getattr(each, "_done", each), "_getters", ())
            yield from filter(None, (waiter, *getters))


def downstream(futures: Iterable[AnyFuture]) -> tuple[set[AnyFuture], int]:
    """`futures` and those that wait for them, and the length of the longest chain of waits.

    A result moves down a chain by one link in each turn of the loop.
    """
    found, links = set(futures), 0
    level = [*found]
    while callbacks := [callback for future in level for callback in _waits_on(future)]:
        links += 1
        level = [*{each for callback in callbacks for each in _futures_in(callback)} - found]
        found.update(level)
    return found, links


def is_shields(callback: object) -> bool:
    """Whether `asyncio.shield` left this callback."""
    return getattr(callback, "__qualname__", "").startswith("shield.")


def is_private(box: list[Any]) -> bool:
    """Whether only its producer holds the future in `box`. The caller must hold it nowhere else."""
    if KeyedRef in map(type, getweakrefs(box[0])):  # It is in a WeakValueDictionary.
        return False
    return sys.getrefcount(box[0]) - 2 <= _producers_references(box[0])


def _producers_references(future: object) -> int:
    if (known := getattr(future, "_producers_references", None)) is not None:
        return int(known)
    if type(future) is asyncio.Future:  # `run_in_executor`'s holds itself, in its callback.
        return any(future in _futures_in(callback) for callback in callbacks_of(future))
    return isinstance(future, asyncio.Future)  # A task's first step does, or `gather`'s callback.


def awaited_by(task: object) -> AnyFuture | None:
    """The future at which a task is suspended."""
    return getattr(task, "_fut_waiter", None)


def has_other_waiters(awaited: AnyFuture, task: AnyFuture | None) -> bool:
    """Whether anything but `task` is waiting for `awaited`."""
    return any(
        other not in (task, awaited) and not other.done()
        for callback in _waits_on(awaited)
        if getattr(callback, "__name__", "") != "_outer_done_callback"  # It holds what it shields.
        for other in _futures_in(callback)
    )


class Unshared:
    """Cancels a future that `waiter` waits for, unless others are waiting for it too."""

    def __init__(self, source: AnyFuture, waiter: AnyFuture) -> None:
        self._source, self._waiter = source, ref(waiter)

    def cancel(self) -> None:
        on_loop(self._source.get_loop(), self._cancel)

    def _cancel(self) -> None:
        if not has_other_waiters(self._source, self._waiter()):
            self._source.cancel()


def cancel_alone(task: AnyFuture) -> None:
    """Cancel a task, but not the future that it awaits if others are waiting for that too."""
    awaited = awaited_by(task)
    if awaited is None or not has_other_waiters(awaited, task):
        task.cancel()
        return
    # The task is woken by a cancelled stand-in, as it would have been by the future itself.
    stand_in = task.get_loop().create_future()
    for callback, context in awaited._callbacks:
        if getattr(callback, "__self__", None) is task:
            awaited.remove_done_callback(callback)
            stand_in.add_done_callback(callback, context=context)
    stand_in.cancel()
