"""Running a handler once, and answering with its result or its error.

A task costs several times more than a quick handler, so a plain function is called at once, and a
future that it returns is followed by a callback. Only what must be awaited gets a task, which
starts at once too. So handlers start in the order in which they are admitted.

Whichever way it takes, a handler runs in the server's torch state and in a context of its
request's own. It gets one `reply` or `report`, and then one `finish`. A cancelled request stays in
`running` until its handler has really ended, so limits and draining count the work that goes on.
A result is held in a `box`: see `results`.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from functools import partial
from math import inf
from operator import attrgetter
from time import monotonic
from types import CoroutineType
from typing import Any

from aiotensor._codec import Codec, format_error
from aiotensor._errors import AiotensorError, CodecError, DeadlineExceeded, Overloaded, PeerLost
from aiotensor._futures.future import Future
from aiotensor._futures.interop import is_pending
from aiotensor._futures.tracebacks import drop_frames
from aiotensor._futures.wrapper import call_directly
from aiotensor._rpc import messages as m
from aiotensor._rpc.budget import Account
from aiotensor._rpc.context import RequestContext, current_request
from aiotensor._rpc.deadlines import Deadlines
from aiotensor._rpc.kept_graphs import KeptGraphs
from aiotensor._rpc.loans import Objects, bind
from aiotensor._rpc.messages import REPLY, Captured
from aiotensor._rpc.results import capture_result, flatten, waited_for
from aiotensor._rpc.service import Handler, HandlerTable
from aiotensor._state import State, default_modes
from aiotensor._state.eager import EagerTasks
from aiotensor._telemetry import timings
from aiotensor._transport import Copy, Given, Limits, Link

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_set_request = current_request.set
_log = logging.getLogger("aiotensor")
_EXPECTED = DeadlineExceeded, Overloaded, PeerLost
"""How a handler's own calls end under load. They are not logged, once its caller has gone."""


class Responder:
    """The half of a `Callee` that runs handlers and answers for them."""

    # Past 30 attributes CPython keeps them in a dict, and finds them and the methods more slowly.
    __slots__ = (
        "__weakref__", "_before_error", "_capture", "_deadlines", "_done", "_draining", "_line",
        "_nbytes", "_nests", "_on_reading", "_reading", "_records", "_tasks", "account",
        "backed_up", "codec", "delayed", "graphs", "link", "loop", "objects", "running", "served",
        "state", "thread",
    )  # fmt: skip
    account: Account

    def __init__(
        self,
        link: Link,
        codec: Codec,
        state: State,
        before_error: Callable[[], None],
        objects: Objects,
        limits: Limits,
    ) -> None:
        self.link = link
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self.codec = bind(codec, objects)
        self.state = state
        """The torch modes, device and streams from which each handler starts."""
        self.running: dict[int, RequestContext] = {}
        """Requests that have a task or a future, until their handlers have really ended."""
        self.objects = objects
        self.graphs = KeptGraphs(self.codec, state, limits)
        self._tasks = EagerTasks(self.loop)
        self.served = 0
        self._done: deque[RequestContext] = deque()
        """Requests whose futures are done, until the loop's next turn answers them."""
        self._before_error = before_error
        self._capture = partial(capture_result, self.codec)
        self._deadlines = Deadlines(self.loop, self.running, attrgetter("deadline"), self.expire)
        self._records: dict[int, timings.Timing] = {}
        """The requests' timings and spans. Empty unless one of those is asked for."""
        self._nbytes = 0
        """Of the arguments of `running`."""
        self._draining = False
        self.backed_up = False
        self._nests = hasattr(self.loop, "_nest_patched")
        """With nest_asyncio a handler may run the loop, which can't then read a link that is in the
        middle of a delivery. So there no handler starts inside one."""
        self.delayed = int(self._nests)
        """Handlers that wait for the client to read, and one more while it is backed up or the loop
        nests. With any, a plain handler gets a task too, in which it can wait."""
        self._line = asyncio.Lock()
        self._reading = asyncio.Event()
        self._on_reading: list[Callable[[], object]] = []

    @property
    def behind(self) -> bool:
        raise NotImplementedError

    # A client that doesn't read

    def set_backed_up(self, backed_up: bool) -> None:
        change, self.backed_up = backed_up - self.backed_up, backed_up
        self.delayed += change
        if not backed_up:
            self._reading.set()
            while self._on_reading:
                self._on_reading.pop()()

    def when_reading(self, callback: Callable[[], object]) -> None:
        if self.backed_up:
            self._on_reading.append(callback)
        else:
            callback()

    async def wait_for_reader(self, request: RequestContext) -> None:
        """A task's first act, if `delayed`. Handlers go on in order, one in each turn of the loop.

        Raises `CancelledError` if the request is over by then.
        """
        self.delayed += 1
        try:
            if self._nests:
                await asyncio.sleep(0)
            async with self._line:
                while self.backed_up:
                    self._reading.clear()
                    await self._reading.wait()
        finally:
            self.delayed -= 1
        self._end_if_over(request)

    def _end_if_over(self, request: RequestContext) -> None:
        """From the request's own task. Its timer may be due, and not have had its turn."""
        if monotonic() >= request.deadline:
            request.interruptible = False
            self.expire(request)
        if request.cancelled:
            raise asyncio.CancelledError

    def check_reading(self) -> None:
        self.account.check_reading()

    # Running a handler

    def run_plain(
        self, request: RequestContext, handler: Handler, args: Args, kwargs: Kwargs
    ) -> None:
        """Call a plain, offloaded or batched function now, with no task."""
        _set_request(request)
        try:
            if not handler.direct:
                box = [handler.fn(*args, **kwargs)]
            elif isinstance(work := self._call_directly(request, handler, args, kwargs), Future):
                work._before_start = request.check_in_time  # Nobody else holds it.
                self._follow(request, work)
                return
            else:
                box = [work]
                del work
            if is_pending(box[0]):
                self._reply_when_done(request, box)
                return
        except BaseException as error:
            self.report(request, error)
        else:
            self.reply(request, box.pop(), args, kwargs)
        self.finish(request)

    async def run_in_task(
        self, request: RequestContext, handler: Handler, args: Args, kwargs: Kwargs
    ) -> None:
        """Run a coroutine function, or any handler that may have to wait for the client to read."""
        try:
            if self.delayed:
                await self.wait_for_reader(request)
            if handler.is_coroutine:
                box = [await handler.fn(*args, **kwargs)]
            elif handler.direct:
                box = [self._call_directly(request, handler, args, kwargs)]
            else:
                box = [handler.fn(*args, **kwargs)]
            if is_pending(box[0]):
                await flatten(box)
            self.reply(request, box.pop(), args, kwargs)
        except BaseException as error:
            self.report(request, error)
        finally:
            self.finish(request)

    async def run_probe(self, request: RequestContext, handler: Handler, args: Args) -> None:
        """Run a coroutine function of our own, which waits for no other request and holds none."""
        try:
            self.reply(request, await handler.fn(*args))
        except BaseException as error:
            self.report(request, error)
        finally:
            self.finish(request)

    async def create(
        self,
        request: RequestContext,
        table: HandlerTable,
        handler: Handler,
        args: Args,
        kwargs: Kwargs,
    ) -> None:
        """Build a remote object."""
        channel = request.channel
        try:
            if self.delayed:
                await self.wait_for_reader(request)
            created = await table.create(handler, args, kwargs)
            if not request.cancelled:
                self.reply(request, self.objects.add(channel, created))
        except BaseException as error:
            self.report(request, error)
        finally:
            if self.objects.tables.get(channel) is None:
                self.objects.remove(channel)
            self.finish(request)

    def _call_directly(
        self, request: RequestContext, handler: Handler, args: Args, kwargs: Kwargs
    ) -> Any:
        finish = self._capture if request.codec is None else partial(capture_result, request.codec)
        return call_directly(handler.fn, args, kwargs, finish)

    # Waiting for what it returned

    def _reply_when_done(self, request: RequestContext, box: list[Any]) -> None:
        """Our own futures are followed by a callback. Any other awaitable needs a task."""
        future = waited_for(box)
        if isinstance(future, Future):
            self._follow(request, future)
        else:
            self.state.call(self.start, request, self._reply_in_task(request, future))

    def _follow(self, request: RequestContext, future: Future[Any]) -> None:
        request.context = copy_context()
        self.track(request, future)
        future._when_set(request.work_is_set)

    async def _reply_in_task(self, request: RequestContext, pending: Any) -> None:
        try:
            await self.run_in_task(request, _AWAITING, (self, request, pending), {})
        finally:
            if type(pending) is CoroutineType:
                pending.close()  # The request may have ended before it could start.
            else:
                pending.cancel()

    def queue_answer(self, request: RequestContext) -> None:
        """Futures that are done together, as a batch's are, share one callback of the loop."""
        if not self._done:
            self.loop.call_soon(self.state.call, self._answer_done)
        self._done.append(request)

    def _answer_done(self) -> None:
        queue, self._done = self._done, deque()
        try:
            while queue:
                request = queue.popleft()
                context, request.context = request.context, None  # It holds the request.
                assert context is not None
                context.run(self._answer, request, request.work)
        finally:
            for request in queue:  # Left behind by KeyboardInterrupt or SystemExit.
                self.queue_answer(request)

    def _answer(self, request: RequestContext, future: Any) -> None:
        try:
            result = asyncio.Future.result(future)
            if (device_value := future._device_value) is not None and device_value.arrays:
                device_value.hand_over(wait=False)
            if is_pending(result) and not request.cancelled:
                self._reply_when_done(request, [result])
                return
        except Overloaded as error:
            # Refusals come in floods, and formatting this one frame would be most of their cost.
            only_ours = error.__traceback__ is not None and error.__traceback__.tb_next is None
            self.report(request, error.with_traceback(None) if only_ours else error)
        except BaseException as error:
            self.report(request, error)
        else:
            self.reply(request, result)
        self.finish(request)

    # Answering

    def reply(
        self,
        request: RequestContext,
        value: object,
        args: object = (),
        kwargs: Kwargs | None = None,
    ) -> None:
        """Send a result. Device tensors are captured on the current streams.

        `args` is a list if they came with buffers. The link may then empty it and `kwargs`, to find
        that a result in those buffers has no other holder, and send it without a copy.
        """
        copy: Copy
        if request.cancelled:
            return
        try:
            if type(value) is Captured:
                (body, parts), copy = value, None
            else:
                (body, parts), copy = (request.codec or self.codec).encode(value), True
            if not (parts or self.backed_up or request.codec):
                self.link.send(REPLY, request.channel, b"", body)  # No torch, so no modes.
                return
            with default_modes():
                if request.codec is not None:
                    self.graphs.keep(request)
                if self.backed_up and self.account.spills(REPLY, request.channel, b"", body, parts):
                    return
                if copy and request.codec is None:
                    held = (args, kwargs or {}) if type(args) is list else ()
                    copy = Given([value], *held)
                    del value
                self.link.send(REPLY, request.channel, b"", body, parts, copy)
        except Exception as error:
            self.send_error(request.channel, m.undelivered(error))

    def report(self, request: RequestContext, error: BaseException, awaited: bool = False) -> None:
        """Answer with what a handler raised. What is meant to end the process still does."""
        if awaited or not request.cancelled:
            # A handler that lets a PeerLost out has run, whatever the error says of its own call.
            not_run = request.relays and isinstance(error, PeerLost) and not error.maybe_ran
            meta = m.NOT_RUN if not_run else m.CLEANUP if request.cancelled else m.RAN
            self.send_error(request.channel, error, meta)
            if timings.on_failure is not None and not request.relays:
                timings.on_failure(request.header.name or "a function", error)
        elif isinstance(error, Exception) and not (request.relays or isinstance(error, _EXPECTED)):
            text = format_error(error)  # It may quote the caller.
            _log.warning("a handler failed after its request was cancelled\n%s", text)
        # On the loop an exit may come from a signal. A worker thread's has become a RemoteError.
        if isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
            raise error
        if request.cancelled:
            # On Python 3.12 and 3.13 the error outlives the task, and its frames would hold the
            # handler's tensors, and the calls that `cancel_leftovers` must find unheld.
            drop_frames(error)

    def send_error(self, channel: int, error: BaseException, meta: bytes = m.RAN) -> None:
        self._note(channel, error)
        self.graphs.drop(channel)
        if not self.link.closed:
            with default_modes():
                self._before_error()
                try:
                    self.link.send(m.ERROR, channel, meta, *self.codec.encode_raised(error))
                except AiotensorError:  # Its parts can't be captured or queued.
                    self.tell(m.ERROR, channel, meta, self.codec.encode_error(error))

    def tell(self, kind: int, channel: int, meta: bytes = b"", body: bytes = b"") -> None:
        """Send a small message. If even that fails, only ending the link tells the caller."""
        try:
            self.link.send(kind, channel, meta, body)
        except (PeerLost, Overloaded, CodecError) as error:
            if not self.link.closed:
                self.link.abort(str(error))

    # Keeping track

    def start(self, request: RequestContext, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run the handler in a task, from now. Call it in the request's context and in `state`."""
        _set_request(request)
        self._tasks.start(coroutine, self.track, request)

    def run_async(
        self, request: RequestContext, handler: Handler, args: Args, kwargs: Kwargs
    ) -> None:
        _set_request(request)
        self._tasks.start(self.run_in_task(request, handler, args, kwargs), self.track, request)

    def track(self, request: RequestContext, work: "asyncio.Future[Any]") -> None:
        """The request may outlast this turn of the loop: count it, and watch its deadline."""
        if request.work is None:
            self._nbytes += request.nbytes
        request.work = work
        self.running[request.channel] = request
        if request.deadline < self._deadlines.horizon:
            self._deadlines.watch(request.deadline, request.channel)

    def finish(self, request: RequestContext) -> None:
        """The handler has ended."""
        request.deadline = inf
        if request.cancelled and request.children:  # Until the next turn, its traceback holds them.
            self.loop.call_soon(request.cancel_leftovers, request.work)
        self.served += 1
        if self._records and (record := self._records.pop(request.channel, None)):
            record.end(asyncio.CancelledError() if request.cancelled else None)
        if request.work is not None:
            request.work = None
            self._nbytes -= request.nbytes
            self.running.pop(request.channel, None)
            if self._draining:
                self._close_if_idle()

    def expire(self, request: RequestContext) -> None:
        if not request.cancelled:
            self.tell(m.EXPIRED, request.channel)
            self._note(request.channel, DeadlineExceeded("the caller's time ran out"))
            request.cancel()

    def _note(self, channel: int, error: BaseException) -> None:
        """Put the request's first error on its span."""
        if (record := self._records.get(channel)) and record.error is None:
            record.error = error

    def _close_if_idle(self) -> None:
        """Called while draining, whenever a request ends."""
        raise NotImplementedError


async def _await(responder: Responder, request: RequestContext, pending: Awaitable[Any]) -> Any:
    responder._end_if_over(request)
    return await pending


_AWAITING = Handler(_await)
