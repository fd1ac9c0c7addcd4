"""Running a handler once, and answering with its outcome.

Each function here runs in the server's state and in a context of the request's own, and ends
with `Callee.finish`.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import closing
from contextvars import Context, copy_context
from functools import partial
from time import monotonic
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from aiotensor._errors import DeadlineExceeded, PeerLost
from aiotensor._futures.bridges import is_pending
from aiotensor._futures.future import Future, wrap
from aiotensor._futures.threads import around
from aiotensor._rpc import messages as m
from aiotensor._rpc.capture import capture_value
from aiotensor._rpc.directory import Directory
from aiotensor._rpc.scope import Scope, current_scope
from aiotensor._rpc.service import Handler

if TYPE_CHECKING:
    from aiotensor._rpc.callee import Callee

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
            if type(result) is CoroutineType:  # As from a decorator around an `async def`.
                callee.start(scope, _run_returned(scope, handler, result), copy_context())
                return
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
    return capture_value(scope.callee.codec, result)


def _reply_when_done(scope: Scope, handler: Handler, pending: object) -> None:
    callee = scope.callee
    future = wrap(pending, loop=callee.loop)
    scope.started = True
    callee.track(scope, future)
    future.when_set(partial(_queue, copy_context(), scope, handler))


def _queue(context: Context, scope: Scope, handler: Handler, future: Future[Any]) -> None:
    """Futures that are done together, as a batch's are, share one callback of the loop."""
    if not future.done():
        # Unlike the future's own method, this names no consumer: `_settled` hands the value over.
        asyncio.Future.add_done_callback(future, partial(_queue, context, scope, handler))
        return
    callee = scope.callee
    if not callee.settled:
        callee.loop.call_soon(callee.state.call, _answer_settled, callee)
    callee.settled.append((context, scope, handler, future))


def _answer_settled(callee: "Callee") -> None:
    queue, callee.settled = callee.settled, deque()
    try:
        while queue:
            context, scope, handler, future = queue.popleft()
            context.run(_settled, scope, handler, future)
    finally:
        for entry in queue:  # Left behind by KeyboardInterrupt or SystemExit.
            _queue(*entry)


def _settled(scope: Scope, handler: Handler, future: Future[Any]) -> None:
    try:
        result = asyncio.Future.result(future)
        if future.outcome is not None and future.outcome.arrays:
            future.outcome.hand_over(wait=False)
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
    scope.callee.unstarted -= 1
    if monotonic() >= scope.deadline:
        scope.callee.expire(scope)
    scope.started = True
    return not scope.cancelled


async def run_coroutine(scope: Scope, handler: Handler, args: Args, kwargs: Kwargs) -> None:
    try:
        if begin(scope):
            result = handler.fn(*args, **kwargs)
            while is_pending(result):
                result = await (result if type(result) is CoroutineType else wrap(result))
            scope.callee.reply(scope, result)
    except BaseException as error:
        report(scope, handler, error)
    finally:
        scope.callee.finish(scope)


async def _run_returned(scope: Scope, handler: Handler, body: Coroutine[Any, Any, Any]) -> None:
    with closing(body):
        await run_coroutine(scope, Handler(lambda: body), (), {})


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
        meta = m.NOT_RUN if not_run else m.CLEANUP if scope.cancelled else m.RAN
        scope.callee.send_error(scope.channel, error, meta)
    elif isinstance(error, Exception) and not isinstance(error, DeadlineExceeded | PeerLost):
        _log.warning("a handler failed after its request was cancelled", exc_info=error)
    # On the loop these may come from a signal; on a worker thread they are the handler's alone.
    exits = isinstance(error, KeyboardInterrupt | SystemExit) and not handler.offloaded
    if exits or isinstance(error, GeneratorExit):
        raise error
