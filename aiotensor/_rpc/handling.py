"""Running a handler once, and answering with its outcome.

Each function here runs in the server's state and in a context of the request's own, and ends
with `Callee.finish`.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from aiotensor._errors import DeadlineExceeded, PeerLost
from aiotensor._futures.bridges import is_pending
from aiotensor._futures.future import wrap
from aiotensor._futures.threads import around
from aiotensor._rpc import messages as m
from aiotensor._rpc.capture import Captured, copy_parts
from aiotensor._rpc.directory import Directory
from aiotensor._rpc.scope import Scope, current_scope
from aiotensor._rpc.service import Handler
from aiotensor._state import neutral

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_log = logging.getLogger("aiotensor")


def run_plain(scope: Scope, handler: Handler, args: Args, kwargs: Kwargs) -> None:
    callee = scope.callee
    current_scope.set(scope)
    try:
        if handler.offloaded:
            around.set(partial(_on_worker_thread, scope))
        result = handler.fn(*args, **kwargs)
        if is_pending(result):
            _reply_when_done(scope, handler, result)
            return
    except BaseException as error:
        report(scope, handler, error)
    else:
        callee.reply(scope, result)
    callee.finish(scope)


def _on_worker_thread(scope: Scope, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    around.set(None)
    # The loop cancels a call that expires in the lane, but it may be held by something else.
    if monotonic() >= scope.deadline or scope.cancelled:
        raise DeadlineExceeded("the call's time ran out before its turn came, and it was not run")
    result = fn(*args, **kwargs)
    if scope.cancelled or is_pending(result):
        return result
    # The lane's next call may overwrite a reused output buffer before the loop gets to this one.
    with neutral():
        body, parts = scope.callee.codec.encode(result)
        return Captured(body, copy_parts(parts))


def _reply_when_done(scope: Scope, handler: Handler, pending: object) -> None:
    future, state = wrap(pending), scope.callee.state
    future.add_done_callback(lambda done: state.call(_settled, scope, handler, done))
    scope.started = True
    scope.callee.track(scope, future)


def _settled(scope: Scope, handler: Handler, future: "asyncio.Future[Any]") -> None:
    try:
        result = future.result()
        if is_pending(result) and not scope.cancelled:
            _reply_when_done(scope, handler, result)
            return
    except BaseException as error:
        report(scope, handler, error)
    else:
        scope.callee.reply(scope, result)
    scope.callee.finish(scope)


def begin(scope: Scope) -> bool:
    """Whether a task's request is still wanted: other handlers may have run since it arrived."""
    if monotonic() >= scope.deadline:
        scope.callee.expire(scope)
    scope.started = True
    return not scope.cancelled


async def run_coroutine(scope: Scope, handler: Handler, args: Args, kwargs: Kwargs) -> None:
    try:
        if begin(scope):
            result = await handler.fn(*args, **kwargs)
            while is_pending(result):
                result = await wrap(result)
            scope.callee.reply(scope, result)
    except BaseException as error:
        report(scope, handler, error)
    finally:
        scope.callee.finish(scope)


async def create(
    scope: Scope, directory: Directory, handler: Handler, args: Args, kwargs: Kwargs
) -> None:
    callee, channel = scope.callee, scope.channel
    try:
        if begin(scope):
            created = await directory.create(handler, args, kwargs)
            if not scope.cancelled:
                callee.objects[channel] = created
                callee.reply(scope, None)
    except BaseException as error:
        report(scope, handler, error)
    finally:
        if callee.objects.get(channel) is None:
            callee.objects.pop(channel, None)
        callee.finish(scope)


def report(scope: Scope, handler: Handler, error: BaseException, awaited: bool = False) -> None:
    """Answer with what a handler raised. What is meant to end the process still does."""
    if awaited or not scope.cancelled:
        # A handler that lets a PeerLost out has run, whatever the error says of its own call.
        not_run = handler.relays and isinstance(error, PeerLost) and not error.maybe_ran
        scope.callee.send_error(scope.channel, error, m.NOT_RUN if not_run else m.RAN)
    elif isinstance(error, Exception) and not isinstance(error, DeadlineExceeded | PeerLost):
        _log.warning("a handler failed after its request was cancelled", exc_info=error)
    # On the loop these may come from a signal; on a worker thread they are the handler's alone.
    exits = isinstance(error, KeyboardInterrupt | SystemExit) and not handler.offloaded
    if exits or isinstance(error, GeneratorExit):
        raise error
