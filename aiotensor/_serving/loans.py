"""Keeping a function that runs on the loop away from an output buffer that is still being read."""

import asyncio
import inspect
import types
from collections.abc import Coroutine, Generator
from typing import Any

from aiotensor._futures.bridges import is_pending
from aiotensor._futures.future import wrap


class Loans:
    """The batches whose rows are still in memory that their function may write again."""

    def __init__(self) -> None:
        self._borrowers: set[object] = set()
        self._repaid = asyncio.Event()

    def take(self) -> None:
        """Count the running task's batch among them."""
        self._borrowers.add(asyncio.current_task())
        self._repaid.clear()

    def repay(self) -> None:
        """Undo the running task's `take`, if there was one."""
        self._borrowers.discard(asyncio.current_task())
        if not self._borrowers:
            self._repaid.set()

    async def repaid(self) -> None:
        """Return at a moment when there are none."""
        while self._borrowers:
            await self._repaid.wait()

    async def value_of(self, result: Any) -> Any:
        """What a function's result comes to. A coroutine takes no step while there are any."""
        if inspect.iscoroutine(result):
            result = await self._stepped(result)
        return await wrap(result).ordered() if is_pending(result) else result

    @types.coroutine
    def _stepped(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
        error: BaseException | None = None
        while True:
            try:
                awaited = coroutine.send(None) if error is None else coroutine.throw(error)
            except StopIteration as end:
                return end.value
            error = None
            try:
                try:
                    yield awaited
                except Exception as raised:
                    error = raised
                yield from self.repaid().__await__()
            except BaseException as interruption:
                error = interruption
