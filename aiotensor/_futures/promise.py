"""The producer's half of a future: being set, becoming done, failing and being cancelled.

    pending --set_result--> set --its events fire--> done
    pending or set --an error or a cancellation--> done

asyncio knows only *pending* and *done*, and its callbacks run at *done*. What must act at *set*,
such as `then`, is a *listener*. All state changes happen on the loop's thread, and cancellation
flows to *dependents*: a future's children, and the source that it follows.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import torch

from aiotensor import _device
from aiotensor._device import HostBackend, Stream
from aiotensor._errors import DeviceError
from aiotensor._futures.device_value import (
    NOTHING,
    NOWHERE,
    DeviceValue,
    finished_value,
    record_value,
)
from aiotensor._futures.entry import in_turn, on_loop, running_loop
from aiotensor._futures.poller import poller_of
from aiotensor._futures.tracebacks import drop_frames
from aiotensor._internals.asyncio_objects import callbacks_of, failed, hide_own_frames, is_shields

T = TypeVar("T")

_Base: Any = asyncio.Future
_get_running_loop = asyncio._get_running_loop
_ONE_DEVICE = str, int, torch.device
_init, _set_result = _Base.__init__, _Base.set_result


def cancel_message(cancelled: Any) -> Any:
    """The `msg` with which a future was cancelled."""
    try:
        cancelled.result()
    except BaseException as error:
        return error.args[0] if error.args else None


class Promise(asyncio.Future[T]):
    """The base of `Future`.

    Users call `set_result`, `set_exception` and `cancel`. The rest is for aiotensor's own
    producers, on the loop's thread.

    Every field has its default in the class, so a future that gets a host value and has no listener
    holds nothing but asyncio's state. A subclass that is always made on its running loop may take
    asyncio's `__init__` for its own.
    """

    _device_value: DeviceValue | None = None
    """The value and its events, from *set* on. A host value may have none: see `_held`."""
    _before_start: Callable[[Any], None] | None = None
    """Queued work calls this with its future, on any thread, just before it would start. If that
    raises, the work fails with the error in place of starting."""
    _read: Callable[[Any], Any] | None = None
    """Stands between a value that its function may overwrite and each reader."""
    _producers_references = 0
    """How many references to this pending future are held by whatever will set it."""
    _was_shielded = False
    _allowed: list[int | None] | None = None
    """The devices that it was declared for. None among them is the CPU."""
    _claimed = False
    """`set_result` or `set_exception` was called, and may still be on its way to the loop."""
    _unfired = 1
    """How many of its events are pending, from *set* on."""
    _handed_on = False
    """Work was ordered after its events, and will report their fault."""
    _maker: int | None = None
    """The thread that made it, if its loop was not running there."""
    _listeners: dict[Callable[[Any], object], None] | None = None
    _consumers: Iterable[Stream] | None = None
    """The streams of those who added a callback before *set*."""
    _dependents: dict[Any, None] | None = None
    """What cancellation reaches: children, and the source that this future follows."""

    def __init__(
        self,
        devices: Iterable[torch.device | str | int] | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        running = _get_running_loop()
        if loop is None or loop is running:
            loop = running or running_loop("a future")
            _init(self)
        else:
            self._maker = threading.get_ident()
            _init(self, loop=loop)
        if loop.get_debug():
            hide_own_frames(self)
        if devices is not None:
            if type(devices) is not list and isinstance(devices, _ONE_DEVICE):
                devices = [devices]
            self._allowed = [_device.backend.index(device) for device in devices]

    def set_result(self, result: T, *, covers_stream: bool = False) -> None:
        """Set the value, recording an event on this thread's stream of each device it uses.

        `covers_stream` records the current stream even if the value shows no tensor on it. A value
        on an undeclared device fails the future. After a cancellation the value is dropped.
        """
        on_its_loop = _get_running_loop() is self._loop
        if self._claimed or self._device_value is not None or self.done():
            self._claim()
        elif on_its_loop and type(_device.backend) is HostBackend:
            _set_result(self, result)
            if self._listeners:
                self._tell_listeners()
            return
        self._claimed = True
        try:
            device_value = record_value(result, covers_stream, self._allowed)
        except Exception as error:
            on_loop(self._loop, self._fail, error)
        else:
            if on_its_loop or (self._is_before_its_loop() and not device_value.events):
                self._publish(device_value)
            else:
                on_loop(self._loop, self._publish, device_value)

    def _is_before_its_loop(self) -> bool:
        """Whether its maker is setting it while the loop is stopped, as asyncio allows."""
        return self._maker == threading.get_ident() and not self._loop.is_running()

    def _set_host_result(self, result: T) -> None:
        """Like `set_result`, on the loop's thread, for a value with no device memory or work."""
        if not self.done():
            _set_result(self, result)
            if self._listeners:
                self._tell_listeners()

    def _held(self) -> DeviceValue:
        """The value and its events. The future must have been set."""
        if self._device_value is not None:
            return self._device_value
        if not self.done() or self.cancelled() or failed(self):
            raise asyncio.InvalidStateError("the future has no value: await it, or its ordered()")
        return DeviceValue(_Base.result(self), None, NOWHERE, NOTHING, NOTHING)

    def _set_finished_result(self, result: T) -> None:
        """Like `set_result`, on the loop's thread, for a value whose device work is done."""
        self._publish(finished_value(result))

    def set_exception(self, exception: type | BaseException) -> None:
        """Fail the future. A `CancelledError` cancels it."""
        error = exception() if isinstance(exception, type) else exception
        if not isinstance(error, BaseException):
            raise TypeError(f"set_exception takes an exception, not {type(error).__name__}")
        self._claim()
        drop_frames(error)  # Now: this thread's next job may need the memory.
        if self._is_before_its_loop():
            self._fail(error)
        else:
            on_loop(self._loop, self._fail, error)

    def _claim(self) -> None:
        if (
            self._claimed or self._device_value is not None or self.done()
        ) and not self.cancelled():
            raise asyncio.InvalidStateError("the future is already set")
        self._claimed = True

    def _publish(self, device_value: DeviceValue) -> None:
        """Be set now, and done once the events of `device_value` have fired."""
        if self._device_value is not None:
            return
        self._device_value = device_value
        if self._consumers and device_value.arrays:
            try:
                device_value.keep_for(self._consumers)
            except Exception as error:  # The events are still watched, which holds the memory.
                self._fail(error)
        if events := device_value.events:
            if len(events) > 1:
                self._unfired = len(events)
            poller = poller_of(self._loop)
            for stream in events:
                poller.watch(stream, events[stream], self, device_value.since)
        else:
            self._event_fired(None)
        if self._listeners:
            self._tell_listeners()

    def _event_fired(self, fault: DeviceError | None) -> None:
        if fault is not None:
            self._unfired -= 1
            self._fail(fault)
            if self._handed_on and not self.cancelled():
                self.exception()  # Seen: the work that was ordered after it fails as well.
        elif self._unfired > 1:
            self._unfired -= 1
        elif self.done():
            self._device_value = None
        else:
            device_value: Any = self._device_value
            device_value.events = NOTHING
            if self._dependents:
                self._dependents = None
            _set_result(self, device_value.value)

    def _fail(self, error: BaseException) -> None:
        """Like `set_exception`, but also after *set*, and ignored once done."""
        if isinstance(error, asyncio.CancelledError):
            self.cancel(*error.args[:1])
        elif not self.done():
            if isinstance(error, StopIteration):  # asyncio refuses it, as coroutines do.
                cause, error = error, RuntimeError("the function raised StopIteration")
                error.__cause__ = cause
            self._dependents = None
            drop_frames(error)
            _Base.set_exception(self, error)
            self._tell_listeners()

    def _inherit_failure(self, source: "Promise[Any]") -> bool:
        """Fail or be cancelled as `source` was, if it was."""
        if source.cancelled():
            self.cancel(cancel_message(source))
        elif source.done() and (error := source.exception()) is not None:
            self._fail(error)
        else:
            source._handed_on = True
            return False
        return True

    def cancel(self, msg: Any | None = None) -> bool:
        if not _Base.cancel(self, msg):
            return False
        dependents, self._dependents = self._dependents, None
        for dependent in dependents or ():
            in_turn(dependent.cancel, msg)
        self._tell_listeners()
        return True

    @property
    def _shielded(self) -> bool:
        """Whether `asyncio.shield` was given it, so that its maker's cancellation spares it."""
        return self._was_shielded or any(map(is_shields, callbacks_of(self)))

    def remove_done_callback(self, fn: Callable[[Any], object], /) -> int:
        if is_shields(fn):  # A shield that is cancelled takes its callback back.
            self._was_shielded = True
        return super().remove_done_callback(fn)

    def _pass_cancel_to(self, other: Any) -> None:
        """Call `other.cancel(msg)` if this future is, or gets, cancelled."""
        if self.cancelled():
            in_turn(other.cancel, cancel_message(self))
        elif self._dependents is not None:
            self._dependents[other] = None
        elif not self.done():
            self._dependents = {other: None}

    def _when_set(self, listener: Callable[[Self], object]) -> None:
        """Call `listener` once the future is set, has failed or is cancelled."""
        if self._device_value is not None or self.done():
            in_turn(listener, self)
        elif self._listeners is None:
            self._listeners = {listener: None}
        else:
            self._listeners[listener] = None

    def _forget(self, dependent: object, listener: Callable[[Self], object]) -> None:
        (self._dependents or {}).pop(dependent, None)
        (self._listeners or {}).pop(listener, None)

    def _tell_listeners(self) -> None:
        listeners, self._listeners = self._listeners, None
        for listener in listeners or ():
            in_turn(listener, self)
