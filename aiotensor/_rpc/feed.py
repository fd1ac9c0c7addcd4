"""Running a generator for a caller, no further ahead than its window allows."""

import asyncio
import inspect
from collections.abc import AsyncIterable, Iterable
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from aiotensor._errors import Overloaded
from aiotensor._futures.interop import is_pending
from aiotensor._rpc import messages as m
from aiotensor._rpc.handling import Args, Kwargs, begin, flatten, report, waited_for
from aiotensor._rpc.scope import RequestContext
from aiotensor._rpc.service import Handler
from aiotensor._state import default_modes

if TYPE_CHECKING:
    from aiotensor._rpc.callee import Callee

_TURN = 200e-6
"""How long a generator that never waits may keep the loop, and its items from being written."""


class ServerStream(RequestContext):
    """A stream that is being served. One task runs it all, so the generator has its own state."""

    def __init__(
        self, callee: "Callee", channel: int, deadline: float, nbytes: int, request: m.Request
    ) -> None:
        super().__init__(callee, channel, deadline, nbytes, request)
        self._room = request.window
        self._sent = 0
        self._turn_ends = 0.0
        self._credited: asyncio.Future[None] | None = None

    def credit(self, places: int) -> None:
        self._room += places
        if self._room > 0 and self._credited is not None and not self._credited.done():
            self._credited.set_result(None)

    async def run(self, handler: Handler, args: Args, kwargs: Kwargs) -> None:
        callee = self.callee
        try:
            if begin(self):
                self.deadline = inf  # From here on the caller times each item.
                box = [handler.fn(*args, **kwargs)]
                if not isinstance(box[0], AsyncIterable):
                    await flatten(box)
                await self._pump(box.pop())
            callee.tell(m.END, self.channel, m.COUNT.pack(self._sent))
        except BaseException as error:
            if self.cancelled and isinstance(error, asyncio.CancelledError):
                callee.tell(m.END, self.channel, m.COUNT.pack(self._sent))
            else:
                # A reader that has stopped the stream still waits to hear how its cleanup went.
                report(self, handler, error, awaited=not callee.link.closed)
        finally:
            callee.feeds.pop(self.channel, None)
            callee.finish(self)

    async def _pump(self, source: Any) -> None:
        if isinstance(source, AsyncIterable):
            items: Any = aiter(source)
            try:
                async for item in items:
                    if not self._send(await waited_for([item]) if is_pending(item) else item):
                        await self._pause()
            finally:
                self.started = False  # A late cancellation must not cut the cleanup short.
                if hasattr(items, "aclose"):
                    await items.aclose()
        elif isinstance(source, Iterable) and iter(source) is source:
            try:
                for item in source:
                    if not self._send(await waited_for([item]) if is_pending(item) else item):
                        await self._pause()
            finally:
                if inspect.isgenerator(source):
                    source.close()
        else:
            raise TypeError(
                f"the function returned a {type(source).__name__}, not an iterator: use rpc_call"
            )

    def _send(self, item: object) -> bool:
        """Send an item, and say whether the generator may go straight on."""
        if self.cancelled:  # The generator swallowed the cancellation.
            raise asyncio.CancelledError
        link = self.callee.link
        with default_modes():
            body, parts = self.callee.codec.encode(item)
            places = 1 + sum(part.nbytes for part in parts) // m.WINDOW_UNIT if parts else 1
            try:
                place = m.PLACE.pack(self._sent, places)
                link.send(m.ITEM, self.channel, place, body, parts)
            except Overloaded as error:
                raise m.undelivered(error) from error
        self._sent += 1
        self._room -= places
        return self._room > 0 and not parts and monotonic() < self._turn_ends

    async def _pause(self) -> None:
        if self._room > 0:
            await asyncio.sleep(0)
        else:
            self._credited = self.callee.loop.create_future()
            await self._credited
        if self.callee.link.congested:
            await self.callee.link.drain()
        self._turn_ends = monotonic() + _TURN
