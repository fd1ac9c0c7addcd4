"""A request that is in flight, as its maker sees it."""

import asyncio
from contextvars import Context
from math import inf
from typing import TYPE_CHECKING, Any, NoReturn

from aiotensor._errors import DeadlineExceeded, RemoteError
from aiotensor._futures.future import Future
from aiotensor._rpc.messages import Body, Buffers

if TYPE_CHECKING:
    from aiotensor._rpc.caller import Caller
    from aiotensor._telemetry.spans import Recorder


class Call(Future[Any]):
    """A request's outcome. Cancelling it cancels the handler, which may already have run."""

    _caller: "Caller | None" = None
    _channel = 0
    _name = ""
    _timeout = inf
    _trace: dict[str, str] | None = None
    _producers_references = 1  # Its connection's.
    deadline = inf
    stopped = False
    """It is a stream that its reader has given up."""

    def _record(self, recorder: "Recorder", fn: object) -> None:
        """Before it is sent: give this request a span, which ends with it."""
        name = fn if isinstance(fn, str) else getattr(fn, "__name__", "a function")
        record, self._trace = recorder.calling(name)

        def end(call: Any) -> None:
            record.name = call._name or name
            record.end(call._failure())

        # Unlike this class's own method, this makes nobody a consumer of the value.
        asyncio.Future.add_done_callback(self, end, context=Context())

    def _failure(self) -> BaseException | None:
        # `exception()` would count as seeing the error, which then would never be logged.
        return asyncio.CancelledError() if self.cancelled() else self._exception

    def cancel(self, msg: Any = None) -> bool:
        if self._caller is not None:
            self._caller.abandon(self._channel)
        return super().cancel(msg)

    def interrupt(self) -> None:
        """The request on whose behalf this one was made is cancelled."""
        self.cancel()

    def _expire(self, error: DeadlineExceeded) -> None:
        assert self._caller is not None
        self._caller.abandon(self._channel, error)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a call's future has no attribute {name!r}: await it first")

    def _wind_down(self) -> None:
        """The peer is being closed. A call is waited for."""

    def _streamed(self, kind: int, meta: bytes, body: Body, buffers: Buffers) -> None:
        raise RemoteError(f"the callee answered {self._name!r} with a message of kind {kind}")
