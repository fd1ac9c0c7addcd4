"""Running a handler once, and answering with its outcome.

Each function here runs in the server's state and in a context of the request's own, and ends
with `Callee.finish`.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable
from contextvars import Context, copy_context
from functools import partial
from time import monotonic
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from aiotensor._codec import Codec, format_error
from aiotensor._errors import DeadlineExceeded, PeerLost
from aiotensor._futures.future import Future, wrap
from aiotensor._futures.interop import is_pending
from aiotensor._futures.snapshots import pinned_bytes
from aiotensor._futures.waiters import is_private
from aiotensor._futures.wrapper import call_directly
from aiotensor._rpc import messages as m
from aiotensor._rpc.context import RequestContext, current_request
from aiotensor._rpc.messages import capture_value
from aiotensor._rpc.service import Handler, HandlerTable

if TYPE_CHECKING:
    from aiotensor._rpc.dispatch import Callee

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_log = logging.getLogger("aiotensor")


def run_plain(scope: RequestContext, handler: Handler, args: Args, kwargs: Kwargs) -> None:
    current_request.set(scope)
    try:
        box = [
            _call_directly(scope, handler, args, kwargs)
            if handler.direct
            else handler.fn(*args, **kwargs)
        ]
        if is_pending(box[0]):
            _reply_when_done(scope, handler, box)
            return
    except BaseException as error:
        report(scope, handler, error)
    else:
        scope.callee.reply(scope, box[0])
    scope.callee.finish(scope)


def _call_directly(scope: RequestContext, handler: Handler, args: Args, kwargs: Kwargs) -> Any:
    return call_directly(handler.fn, args, kwargs, partial(_capture, scope.callee.codec))


def _capture(codec: Codec, box: list[Any], fresh: bool) -> bool:
    """Encode a result on the thread that made it. A fresh one needs no copy of its tensors."""
    if pinned_bytes(box[0]):
        return fresh  # A copy from a device may be filling it, until the future is done.
    if not is_pending(box[0]):
        box[0] = capture_value(codec, box[0], copy=not fresh)
    return True


def waited_for(box: list[Any]) -> Awaitable[Any]:
    """What to await for the result of the one item of `box`, which `is_pending`.

    A future that anyone else holds may be shared with other requests, now or later. The end of
    this request doesn't cancel it.
    """
    if type(box[0]) is CoroutineType:
        return box[0]
    scope = current_request.get()
    assert scope is not None
    if not (scope.relays or is_private(box)):
        return asyncio.shield(box[0] if asyncio.isfuture(box[0]) else wrap(box[0]))
    future = wrap(box[0])
    # The loop cancels a request that expires in a queue, but it may be held by something else.
    future._before_start = scope.check_in_time
    return future


async def flatten(box: list[Any]) -> None:
    """Replace the one item of `box` by its result, to any depth."""
    while is_pending(box[0]):
        waiting = waited_for(box)
        awaited, box[0] = box[0], await waiting
        if box[0] is awaited:  # Many clients and pools give themselves back when awaited.
            return


def _reply_when_done(scope: RequestContext, handler: Handler, box: list[Any]) -> None:
    callee, future = scope.callee, waited_for(box)
    if isinstance(future, Future):
        scope.started = True
        callee.track(scope, future)
        future._when_set(partial(_queue, copy_context(), scope, handler))
    else:
        scope.started = False
        callee.start(scope, _reply_in_task(scope, future), copy_context())


async def _reply_in_task(scope: RequestContext, pending: Any) -> None:
    try:
        await run_in_task(scope, _AWAITING, (pending,), {})
    finally:
        if type(pending) is CoroutineType:
            pending.close()  # The request may have ended before it could start.
        else:
            pending.cancel()


def _queue(context: Context, scope: RequestContext, handler: Handler, future: Future[Any]) -> None:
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


def _settled(scope: RequestContext, handler: Handler, future: Future[Any]) -> None:
    try:
        result = asyncio.Future.result(future)
        if future._device_value is not None and future._device_value.arrays:
            future._device_value.hand_over(wait=False)
        if is_pending(result) and not scope.cancelled:
            _reply_when_done(scope, handler, [result])
            return
    except BaseException as error:
        report(scope, handler, error)
    else:
        scope.callee.reply(scope, result)
    scope.callee.finish(scope)


def begin(scope: RequestContext) -> bool:
    """Whether a task's request is still wanted: other handlers may have run since it arrived."""
    scope.callee.unstarted -= 1
    if monotonic() >= scope.deadline:
        scope.callee.expire(scope)
    scope.started = True
    return not scope.cancelled


async def run_in_task(scope: RequestContext, handler: Handler, args: Args, kwargs: Kwargs) -> None:
    try:
        if begin(scope):
            if handler.kind == "coroutine":
                box = [await handler.fn(*args, **kwargs)]
            elif handler.direct:
                box = [_call_directly(scope, handler, args, kwargs)]
            else:
                box = [handler.fn(*args, **kwargs)]
            if is_pending(box[0]):
                await flatten(box)
            scope.callee.reply(scope, box[0])
    except BaseException as error:
        report(scope, handler, error)
    finally:
        scope.callee.finish(scope)


async def _await(pending: Awaitable[Any]) -> Any:
    return await pending


_AWAITING = Handler(_await)


async def create(
    scope: RequestContext, directory: HandlerTable, handler: Handler, args: Args, kwargs: Kwargs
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


def report(
    scope: RequestContext, handler: Handler, error: BaseException, awaited: bool = False
) -> None:
    """Answer with what a handler raised. What is meant to end the process still does."""
    if awaited or not scope.cancelled:
        # A handler that lets a PeerLost out has run, whatever the error says of its own call.
        not_run = handler.relays and isinstance(error, PeerLost) and not error.maybe_ran
        meta = m.NOT_RUN if not_run else m.CLEANUP if scope.cancelled else m.RAN
        scope.callee.send_error(scope.channel, error, meta)
    elif isinstance(error, Exception) and not isinstance(error, DeadlineExceeded | PeerLost):
        text = format_error(error)  # It may quote the caller.
        _log.warning("a handler failed after its request was cancelled\n%s", text)
    # On the loop an exit may come from a signal. A worker thread's has become a RemoteError.
    if isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
        raise error
