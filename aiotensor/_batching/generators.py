"""Batched generators: each `yield` has a row for each caller, and each caller reads a stream.

A generator's first step is an ordinary batch, whose rows are the callers' `Feed`s. After that a
task of its own advances it, whenever some caller has read all its rows. So it goes at the pace of
its quickest reader, and a slow one holds up nobody: its rows wait for it, up to a limit.
"""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import Any
from weakref import finalize

from aiotensor import _device
from aiotensor._batching.output_guard import OutputGuard
from aiotensor._batching.rows import Rows
from aiotensor._errors import Overloaded
from aiotensor._futures.device_value import finished_value
from aiotensor._futures.entry import on_loop
from aiotensor._futures.future import Future, ready
from aiotensor._futures.snapshots import ARRAYS, bytes_in
from aiotensor._futures.tracebacks import drop_frames
from aiotensor._state import capture, start_task
from aiotensor._tree import ATOMS, Tree

_MOST_ROWS, _MOST_BYTES = 1 << 16, 256 << 20
"""That may wait for one reader. Choices: far more than a reply has tokens, and no harm to hold."""
_ENDS = (StopIteration, StopAsyncIteration)


class Feed:
    """The rows that wait for one caller."""

    def __init__(self, hungry: asyncio.Event) -> None:
        self.rows: deque[tuple[Any, int]] = deque()
        self.end: BaseException | None = None
        """What its reader gets after the rows."""
        self.arrived = asyncio.Event()
        self._nbytes = 0
        self._hungry = hungry

    def put(self, row: Any) -> None:
        if self.end is not None:
            return
        if isinstance(row, _ENDS) or row is StopIteration or row is StopAsyncIteration:
            self.close()
        elif isinstance(row, Exception):
            self.close(row)
        elif len(self.rows) >= _MOST_ROWS or self._nbytes >= _MOST_BYTES:
            self.close(Overloaded("this stream fell too far behind the others of its batch"))
        else:
            if type(row) in ATOMS:
                nbytes = len(row) if isinstance(row, str | bytes) else 0
            else:
                nbytes = sum(map(bytes_in, Tree(row, ARRAYS).leaves))
            self.rows.append((row, nbytes))
            self._nbytes += nbytes
            self.arrived.set()

    def take(self) -> Any:
        row, nbytes = self.rows.popleft()
        self._nbytes -= nbytes
        if not self.rows:
            self._hungry.set()
        return row

    async def wait(self) -> None:
        """Until there is a row or an end."""
        while not self.rows and self.end is None:
            self.arrived.clear()
            await self.arrived.wait()

    def close_if_unclaimed(self, call: asyncio.Future[Any]) -> None:
        """Its call is done, and may have ended before it could be given this."""
        if call.cancelled() or call.exception() is not None:
            self.close()

    def close(self, error: BaseException | None = None) -> None:
        if self.end is None:
            self.end = error or StopAsyncIteration()
            self.arrived.set()
            self._hungry.set()


class RowStream:
    """What a call of a batched generator gives. Closing or dropping it gives up its place."""

    def __init__(self, call: Future[Feed]) -> None:
        self._call = call
        self._leave = finalize(self, on_loop, call.get_loop(), _leave, call)
        self._leave.atexit = False

    def __aiter__(self) -> "RowStream":
        return self

    async def __anext__(self) -> Any:
        if not self._leave.alive:
            raise StopAsyncIteration
        try:
            feed = await self._call
            await feed.wait()
            if not feed.rows:
                raise feed.end or StopAsyncIteration
        except BaseException:
            self._leave()
            raise
        row = feed.take()
        if type(row) not in ATOMS and _device.backend.placement() is not None:
            finished_value(row).hand_over(wait=False)
        return row

    async def aclose(self) -> None:
        self._leave()

    async def __aenter__(self) -> "RowStream":
        return self

    async def __aexit__(self, *_: object) -> None:
        self._leave()


def _leave(call: Future[Feed]) -> None:
    if not call.cancel() and not call.cancelled() and call.exception() is None:
        call.result().close()
        call.result().rows.clear()


class Generation:
    """One run of a batched generator."""

    def __init__(self, generator: Any, count: int, name: str, guard: OutputGuard) -> None:
        self._count, self._name, self._guard = count, name, guard
        self._hungry = asyncio.Event()
        self.feeds = [Feed(self._hungry) for _ in range(count)]
        loop = asyncio.get_running_loop()
        self._begun: asyncio.Future[None] = loop.create_future()
        steps = _on_the_loop(generator) if inspect.isgenerator(generator) else generator
        self.task = start_task(self._run(steps), capture(), loop=loop)

    async def begun(self) -> list[Feed]:
        """After its first `yield`. An error before that is the batch's, and may be isolated."""
        try:
            await self._begun
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        return self.feeds

    async def _run(self, steps: AsyncGenerator[Any, None]) -> None:
        error: BaseException | None = None
        try:
            async with aclosing(steps):
                while await self._step(steps) and await self._is_wanted():
                    pass
        except BaseException as raised:
            drop_frames(error := raised)
            if not isinstance(raised, Exception):
                raise
        finally:
            self._guard.release()
            if error is not None and not self._begun.done():
                self._begun.set_exception(error)
            self._begin()
            for feed in self.feeds:
                feed.close(error)

    def _begin(self) -> None:
        if not self._begun.done():
            self._begun.set_result(None)

    async def _step(self, steps: AsyncGenerator[Any, None]) -> bool:
        """Give each feed its next row, unless the generator has ended."""
        await self._guard.released()
        try:
            value = await self._guard.stepped(steps.asend(None), lambda _: None)
        except StopAsyncIteration:
            return False
        rows = Rows(value, self._count, self._name)
        if _device.backend.placement() is not None:
            if rows.pinned_bytes:
                self._guard.hold()
            await ready(rows)
            rows.copy_pinned()
            self._guard.release()
        for feed, row in zip(self.feeds, rows.finish(), strict=True):
            feed.put(row)
        self._begin()
        return True

    async def _is_wanted(self) -> bool:
        """Wait until some caller has read all its rows, or all have gone."""
        await asyncio.sleep(0)  # So that all the readers, and everything else, get a turn.
        while open_feeds := [feed for feed in self.feeds if feed.end is None]:
            if not all(feed.rows for feed in open_feeds):
                return True
            self._hungry.clear()
            await self._hungry.wait()
        return False


async def _on_the_loop(generator: Any) -> AsyncGenerator[Any, None]:
    with closing(generator):
        for value in generator:
            yield value
