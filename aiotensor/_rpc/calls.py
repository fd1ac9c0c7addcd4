"""`rpc_call`."""

import concurrent.futures
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from aiotensor._futures.future import Future
from aiotensor._rpc.messages import CALL
from aiotensor._rpc.objects import RemoteObject
from aiotensor._rpc.pending import Call
from aiotensor._rpc.target import Target, request

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S")


@overload
def rpc_call(
    to: RemoteObject[S],
    fn: Callable[Concatenate[S, P], Awaitable[T]],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> Future[T]: ...
@overload
def rpc_call(
    to: RemoteObject[S], fn: Callable[Concatenate[S, P], T], /, *args: P.args, **kwargs: P.kwargs
) -> Future[T]: ...
@overload
def rpc_call(
    to: Target | int,
    fn: Callable[P, Awaitable[T] | concurrent.futures.Future[T]],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> Future[T]: ...
@overload
def rpc_call(
    to: Target | int, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> Future[T]: ...
@overload
def rpc_call(to: Target | int, fn: str, /, *args: Any, **kwargs: Any) -> Future[Any]: ...
def rpc_call(
    to: Target | int, fn: str | Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Future[Any]:
    """Call `fn` in another process. It is sent now; errors come at the await.

    Cancelling the future cancels the handler, which may have run in part or in full.

    Args:
        to: A peer, a pool, a remote object, or a rank of the current job.
        fn: An exposed name, or the function itself.
    """
    return request(Call, CALL, to, fn, args, kwargs)
