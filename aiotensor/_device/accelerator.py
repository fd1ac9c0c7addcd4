"""Any accelerator, through `torch.accelerator`."""

import ctypes
import gc
from typing import Any

import torch

from aiotensor._device.base import Backend, Event, Placement, Stream
from aiotensor._errors import DeviceError


def stream_key(stream: torch.Stream) -> Stream:
    """The backend's name for one of torch's stream objects."""
    return (stream.stream_id, stream.device_index, stream.device_type)


def _never_free_tensors() -> None:
    """Freeing memory that a stream still holds records an event; on a broken device, torch aborts.

    The device's memory is lost anyway, and the process should live to report the fault.
    """
    gc.unfreeze()
    for each in gc.get_objects():
        if issubclass(type(each), torch.Tensor):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))


class AcceleratorBackend(Backend):
    """torch's own streams and events."""

    name = "torch.accelerator"
    signal_types: tuple[type, ...] = (torch.Event, torch.Stream)

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.type = device_type
        self._module: Any = torch.get_device_module(device_type)
        self._objects: dict[Stream, Any] = {}
        self._broken = False

    def device_count(self) -> int:
        return int(self._module.device_count())

    def placement(self) -> Placement:
        if not self._module.is_initialized():
            return None
        return self.current_device(), tuple(map(self.current_stream, range(self.device_count())))

    def place(self, placement: Placement) -> None:
        now = self.placement()
        if now is None or now == placement:
            return
        # Each device's default stream has id 0.
        device, streams = placement or (0, tuple((0, index, kind) for _, index, kind in now[1]))
        for wanted, current in zip(streams, now[1], strict=True):
            if wanted != current:
                self._set_stream(wanted)
                self._became_current(wanted)
        if device != self.current_device():
            self._set_device(device)

    def _set_stream(self, stream: Stream) -> None:
        torch.accelerator.set_stream(self.public_stream(stream))

    def _set_device(self, device: int) -> None:
        torch.accelerator.set_device_index(device)

    def current_device(self) -> int:
        return torch.accelerator.current_device_index()

    def current_stream(self, device: int) -> Stream:
        return stream_key(torch.accelerator.current_stream(device))

    def new_stream(self, device: int) -> Stream:
        # torch deals its streams round-robin by priority. These are not the ones that users and
        # graph captures are dealt by default.
        return stream_key(torch.Stream(self.device(device), priority=-1))

    def public_stream(self, stream: Stream) -> Any:
        known = self._objects.get(stream)
        if known is None:
            known = self._objects[stream] = self._module.Stream(
                stream_id=stream[0], device_index=stream[1], device_type=stream[2]
            )
        return known

    def record(self, stream: Stream) -> Event:
        event = self._module.Event()
        try:
            event.record(self.public_stream(stream))
        except RuntimeError as error:
            raise self.fault(stream[1], error) from error
        return event

    def query(self, event: Event) -> bool:
        try:
            return bool(event.query())
        except RuntimeError as error:
            raise self.fault(event.device.index, error) from error

    def synchronize(self, event: Event) -> None:
        try:
            event.synchronize()
        except RuntimeError as error:
            raise self.fault(event.device.index, error) from error

    def wait(self, stream: Stream, event: Event) -> None:
        try:
            event.wait(self.public_stream(stream))
        except RuntimeError as error:
            raise self.fault(stream[1], error) from error

    def adopt(self, signal: Any) -> tuple[int, Event]:
        if isinstance(signal, torch.Stream):
            if signal.device.type != self.type:
                raise ValueError(f"{signal!r} is not a stream of a {self.type} device")
            return signal.device_index, self.record(stream_key(signal))
        if not self._handle_of(signal):
            raise ValueError(f"{signal!r} was never recorded: call its record() first")
        return signal.device.index, signal

    def _handle_of(self, event: Any) -> int:
        """The driver's handle of one of torch's events, which is 0 until it is recorded."""
        return int(event.event_id)

    def fault(self, device: int, cause: BaseException) -> DeviceError:
        """The error for work that a fault on `device` has lost."""
        if not self._broken:
            try:
                self.public_stream(self.current_stream(device)).query()
            except RuntimeError:
                self._broken = True
                _never_free_tensors()
        reason = str(cause).partition("\n")[0]
        return DeviceError(
            f"{self.type}:{device} faulted ({reason}); restart the process to use it"
        )

    def device_of(self, array: Any) -> int | None:
        if isinstance(array, torch.Tensor) and array.device.type == self.type:
            return array.device.index
        return None

    def keep(self, array: Any, stream: Stream) -> None:
        array.record_stream(self.public_stream(stream))
