"""Serving a target, such as a pool: every request is passed on to it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any

from aiotensor._errors import AiotensorError
from aiotensor._rpc.directory import HandlerTable
from aiotensor._rpc.messages import CALL, STREAM
from aiotensor._rpc.objects import RemoteObject, remote
from aiotensor._rpc.pending import Call
from aiotensor._rpc.service import Handler
from aiotensor._rpc.streams import rpc_stream
from aiotensor._rpc.target import Target, request

_PATIENCE = 1.0
"""One worker whose loop is held must not keep the others' figures from being seen."""


class _Relay(Handler):
    relays = True


class RelayTable(HandlerTable):
    """The target checks each name, as it would for any caller."""

    def __init__(self, context: Context, target: Target) -> None:
        super().__init__(context)
        self._owned = target
        # The original caller's deadline is inherited, and what arrived is private to the request.
        self._target = target.with_options(timeout=None)
        self._target._options = replace(self._target._options, copy=None)

    def find(self, kind: int, fn: str | Callable[..., Any]) -> Handler:
        relay = _call if kind == CALL else _stream if kind == STREAM else remote
        handler = _Relay(partial(relay, self._target, fn))
        service = self._target._service
        if kind == CALL and service is not None and isinstance(fn, str) and fn in service.handlers:
            self.calls[fn] = handler
        return handler

    async def create(
        self, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> HandlerTable:
        return RelayTable(self.context, await handler.fn(*args, **kwargs))

    async def exposed(self) -> dict[str, Any]:
        exposed: dict[str, Any] = (await self._target.describe())["exposed"]
        return exposed

    async def workers(self) -> list[dict[str, Any] | None]:
        members = self._owned if isinstance(self._owned, Iterable) else ()
        return await asyncio.gather(*map(_figures_of, members))

    async def release(self) -> None:
        if isinstance(self._owned, RemoteObject):
            await self._owned.aclose()


async def _figures_of(member: Target) -> dict[str, Any] | None:
    try:
        figures: dict[str, Any] = (await member.with_options(timeout=_PATIENCE).describe())["stats"]
    except AiotensorError:
        return None
    return figures


def _call(target: Target, fn: Any, /, *args: Any, **kwargs: Any) -> Call:
    return request(Call, CALL, target, fn, args, kwargs)


async def _stream(target: Target, fn: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    items = rpc_stream(target, fn, *args, **kwargs)
    try:
        async for item in items:
            yield item
    finally:
        await items.aclose()
