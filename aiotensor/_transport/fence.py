"""Waiting for the transport's own device copies."""

import asyncio

from aiotensor import _device
from aiotensor._errors import DeviceError
from aiotensor._futures.poller import poller_of
from aiotensor._transport.spin import Spinner


class Fence(asyncio.Future[None]):
    """Done when the work now on one stream is. `ready` would wait for the user's other streams."""

    def __init__(self, stream: _device.Stream) -> None:
        event = _device.backend.record(stream)
        super().__init__()
        poller_of(self.get_loop()).watch(stream, event, self)
        Spinner.of(self.get_loop()).expect_device()

    def _event_fired(self, fault: DeviceError | None) -> None:
        if fault is None:
            self.set_result(None)
        else:
            self.set_exception(fault)
