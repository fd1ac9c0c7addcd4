"""A request that is in flight, as its maker sees it."""

from math import inf
from typing import TYPE_CHECKING, Any, NoReturn

from aiotensor._errors import DeadlineExceeded, RemoteError
from aiotensor._futures.future import Future
from aiotensor._rpc.messages import Body, Buffers

if TYPE_CHECKING:
    from aiotensor._rpc.caller import Caller


class Call(Future[Any]):
    """A request's outcome. Cancelling it cancels the handler, which may already have run."""

    _caller: "Caller | None" = None
    _channel = 0
    _name = ""
    _timeout = inf
    deadline = inf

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
