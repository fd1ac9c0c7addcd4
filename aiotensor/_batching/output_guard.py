"""Keeping a batched function away from an output that is still being read.

A worker thread waits for its turn. Code on the loop has no turns, so its steps are held back here.
"""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from aiotensor._futures.turns import keep_turns


class OutputGuard:
    """The batches whose rows are still in memory that their function may write again."""

    def __init__(self) -> None:
        self._holders: dict[object, Callable[[], None]] = {}
        self._released = asyncio.Event()

    def hold(self) -> None:
        """Count the running task's batch among them."""
        if (task := asyncio.current_task()) not in self._holders:
            self._holders[task] = keep_turns()
        self._released.clear()

    def release(self) -> None:
        """Undo the running task's `hold`, if there was one."""
        if asyncio._get_running_loop() is None:  # The task is being collected, with its loop.
            return
        if release := self._holders.pop(asyncio.current_task(), None):
            release()
        if not self._holders:
            self._released.set()

    async def released(self) -> None:
        """Return at a moment when there are none."""
        while self._holders:
            await self._released.wait()

    @types.coroutine
    def stepped(
        self, coroutine: Coroutine[Any, Any, Any], awaits: Callable[[object], None]
    ) -> Generator[Any, None, Any]:
        """Run a coroutine, which takes no step while there are any. `awaits` sees each future."""
        error: BaseException | None = None
        while True:
            try:
                awaited = coroutine.send(None) if error is None else coroutine.throw(error)
            except StopIteration as end:
                return end.value
            error = None
            awaits(awaited)
            try:
                try:
                    yield awaited
                except Exception as raised:
                    error = raised
                yield from self.released().__await__()
            except BaseException as interruption:
                error = interruption
