"""Waiting for the transport's own device copies. `ready` would wait for other streams too."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from aiotensor import _device
from aiotensor._errors import DeviceError
from aiotensor._futures.poller import poller_of
from aiotensor._futures.spin import Spinner


class Watch:
    """Calls `fired` with a fault or None, in the very turn of the loop that sees `event` fire."""

    __slots__ = ("_fired",)

    def __init__(
        self,
        stream: _device.Stream,
        event: _device.Event,
        fired: Callable[[DeviceError | None], None],
    ) -> None:
        self._fired = fired
        loop = asyncio.get_running_loop()
        poller_of(loop).watch(stream, event, self)
        Spinner.of(loop).expect_device()

    def _event_fired(self, fault: DeviceError | None) -> None:
        try:
            self._fired(fault)
        except BaseException as error:  # A handler's SystemExit: the poller has others to tell.
            asyncio.get_running_loop().call_soon(_raise, error)


def _raise(error: BaseException) -> NoReturn:
    raise error


def fence(stream: _device.Stream, event: _device.Event) -> asyncio.Future[None]:
    """A future that is done when `event` has fired."""
    done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    Watch(
        stream, event, lambda fault: done.set_exception(fault) if fault else done.set_result(None)
    )
    return done
