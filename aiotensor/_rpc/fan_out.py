"""`rpc_all`: one call to each of several targets, with the arguments captured once.

Each is an ordinary request, with its own connection, order and timeout. They differ from a `gather`
of calls in two ways. The arguments are encoded and copied once, so all get the same values, and
memory does not grow with their number. And no failure is reported until every call has ended.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

from aiotensor._codec import Part
from aiotensor._futures.entry import running_loop
from aiotensor._futures.future import Future
from aiotensor._rpc.caller import Call, Caller
from aiotensor._rpc.captured import Capture
from aiotensor._rpc.client import Target, View, request, resolve
from aiotensor._rpc.context import adopt_work
from aiotensor._rpc.messages import CALL
from aiotensor._rpc.opening import Opening

P = ParamSpec("P")
T = TypeVar("T")


@overload
def rpc_all(
    to: Target | Iterable[Target | int],
    fn: Callable[P, Awaitable[T]],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> Future[list[T]]: ...
@overload
def rpc_all(
    to: Target | Iterable[Target | int], fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> Future[list[T]]: ...
@overload
def rpc_all(
    to: Target | Iterable[Target | int], fn: str | Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Future[list[Any]]: ...
def rpc_all(
    to: Target | Iterable[Target | int], fn: str | Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Future[list[Any]]:
    """Call `fn` on every target, and give the results in their order. It is sent now.

    The future is done when all the calls are. If any failed, it raises an `ExceptionGroup` that
    names them. Cancelling it cancels them all.

    Args:
        to: A pool, a job, or any iterable of workers, ranks, peers and remote objects.
        fn: An exposed name, a method's name, or the function itself.
    """
    future: Future[list[Any]] = Future(loop=running_loop("rpc_all"))
    try:
        targets = _members(to)
    except Exception as error:
        future._fail(error)
        return future
    make = partial(_new_call, partial(_encode, {}))
    calls = []
    for target in targets:
        if target._options.grad:  # Each call has a graph of its own, and so an encoding.
            calls.append(request(Call, CALL, target, fn, args, kwargs))
            continue
        # Only the capture holds what is sent, so it is read as late as suits.
        view = View(target, replace(target._options, copy=None))
        calls.append(request(make, CALL, view, fn, args, kwargs))
        calls[-1]._encode = None  # The capture need not last as long as the slowest call.
    ended = asyncio.gather(*calls, return_exceptions=True)
    ended.add_done_callback(partial(_finish, future, list(map(_label, targets)), calls))
    future._producers_references = 1  # That callback's.
    future._pass_cancel_to(ended)
    adopt_work(future)
    return future


def _members(to: object) -> list[Target]:
    if isinstance(to, View):
        return [View(member, to._options) for member in _members(to._base)]
    if isinstance(to, Opening):
        raise TypeError(to.advice)
    if not isinstance(to, Iterable) or isinstance(to, str | bytes):
        raise TypeError(
            f"rpc_all goes to a pool, a job or a list of targets, not to a {type(to).__name__}: "
            "use rpc_call for one target"
        )
    return [resolve(member) for member in to]


def _label(target: Target) -> str:
    while isinstance(target, View):
        target = target._base
    return getattr(target, "_label", None) or repr(target)


def _new_call(encode: Any, *, loop: asyncio.AbstractEventLoop) -> Call:
    call = Call(loop=loop)
    call._encode = encode
    return call


def _encode(
    captures: dict[object, Capture], caller: Caller, value: tuple[Any, ...]
) -> tuple[bytes, list[Part]]:
    """Connections whose codecs would write the same message share one capture."""
    codec = caller.codec
    key = len(value), getattr(codec, "realm", None), codec.trusted, frozenset(codec.allowed)
    capture = captures.get(key)
    if capture is None or not capture.suits(caller):
        capture = captures[key] = Capture(caller, value)
    return capture.message_for(caller)


def _finish(future: Future[list[Any]], labels: list[str], calls: list[Call], ended: Any) -> None:
    if not ended.cancelled():
        ended.exception()  # Seen: it is only ever a cancellation.
    if any(call.cancelled() for call in calls):
        future.cancel()
    if future.done():
        return
    failures = []
    for label, call in zip(labels, calls, strict=True):
        if (error := call.exception()) is not None:
            error.add_note(f"This is the failure of the call to {label}.")
            failures.append((label, error))
    if failures:
        whose = ", ".join(label for label, _ in failures)
        name = calls[0]._name or "a call"
        message = f"{name!r} failed on {len(failures)} of {len(calls)}: {whose}"
        future._fail(BaseExceptionGroup(message, [error for _, error in failures]))
    else:
        future._set_finished_result([call.result() for call in calls])
