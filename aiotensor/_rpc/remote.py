"""Handles on objects that live in the callee.

An object must be freed however its handle ends: closed, dropped, cancelled while the object was
being built, or cut off. So it is named by the channel of the request that creates it. The handle
knows that name before any reply, a CANCEL on that channel frees the object at whatever stage, and
the callee frees all of a connection's objects when the connection ends.
"""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, ParamSpec, Self, TypeVar, overload

from aiotensor._codec import register
from aiotensor._errors import CodecError, DeadlineExceeded, Overloaded, PeerLost
from aiotensor._rpc.caller import Call, Caller
from aiotensor._rpc.client import ObjectTarget, Target, request, resolve
from aiotensor._rpc.messages import CANCEL, CREATE, RELEASE
from aiotensor._rpc.opening import Opening

P = ParamSpec("P")
T = TypeVar("T")


def _never_sent(_: object) -> NoReturn:
    raise CodecError("a remote object's handle can't be received")


class RemoteObject(ObjectTarget[T]):
    """An object in another process. Closing or dropping this frees it, as does a disconnect."""

    def __init__(self, call: Call, caller: Caller, origin: Target) -> None:
        self._caller = caller
        self._name = call._name
        self._object = call._channel
        self._options = origin._options
        self._closed = False
        self._finalizer = on_collection(self, caller.loop, caller.tell, CANCEL, call._channel)

    @property
    def _reference(self) -> object:  # type: ignore[override]
        return self

    def _route(self) -> Caller:
        if self._closed:
            raise PeerLost(
                f"this remote {self._name} is closed: make calls inside its `async with`",
                maybe_ran=False,
            )
        return self._caller

    async def aclose(self, timeout: float | None = None) -> None:
        """Free the object, and wait for word of it. Running calls keep it until they end."""
        if self._closed:
            return
        view = self.with_options(
            timeout=self._caller.limits.close_timeout if timeout is None else timeout
        )
        call = request(Call, RELEASE, view, self._name, (), {})
        self._closed = True
        try:
            with suppress(PeerLost, DeadlineExceeded, Overloaded):
                await call
        finally:
            self._finalizer()  # In case the request was never started.

    def _abandon(self) -> None:
        """Close it, without waiting for word."""
        self._closed = True
        self._finalizer()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __reduce__(self) -> NoReturn:
        raise CodecError(
            f"a remote {self._name} belongs to one connection, and can't be sent or copied"
        )

    def __repr__(self) -> str:
        return f"<remote {self._name} at {self._caller.label}{' (closed)' if self._closed else ''}>"


# So that sending a handle gives its own error, whether or not pickle is allowed.
register(RemoteObject, RemoteObject.__reduce__, _never_sent)


def on_collection(
    owner: object, loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any
) -> Callable[[], object]:
    """Run a method on `loop` once `owner` is collected, or when the result is called.

    The method's object is held weakly: an error that it keeps may lead back to `owner`.
    """
    reference = weakref.WeakMethod(callback)

    def schedule() -> None:
        if (method := reference()) is not None:
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(method, *args)

    finalizer = weakref.finalize(owner, schedule)
    finalizer.atexit = False
    return finalizer


@overload
def remote(
    to: Target | int, cls: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> Opening[RemoteObject[T]]: ...
@overload
def remote(
    to: Target | int, cls: str, /, *args: Any, **kwargs: Any
) -> Opening[RemoteObject[Any]]: ...
def remote(
    to: Target | int, cls: str | Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Opening[RemoteObject[Any]]:
    """Build an exposed class in another process. Await it, or use `async with`.

    The arguments are captured and sent now. `rpc_call(obj, "method")` and `rpc_stream` reach the
    object's public methods.
    """
    call = request(Call, CREATE, to, cls, args, kwargs)
    # The handle exists from the start, so that the object is freed even if nobody gets to see it.
    handle = RemoteObject[Any](call, call._caller, resolve(to)) if call._caller else None

    async def created() -> RemoteObject[Any]:
        try:
            await call
        except BaseException:
            if handle is not None:
                handle._finalizer()
            raise
        assert handle is not None
        return handle

    return Opening("remote", created())
