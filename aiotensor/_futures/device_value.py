"""A value together with the device work behind it, and the safe way to hand it to a stream.

`record_value` finds a value's tensors, and records an event behind their kernels. `hand_over` is
the one place where a consumer's streams are made to wait for those events, and where the allocator
is told that they use the memory. Without the first a consumer reads too early; without the second
the memory is reused under it. Recording makes no context on a device that has none.
"""

from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any

from torch import Tensor

from aiotensor import _device
from aiotensor._device import Event, HostBackend, Placement, Stream
from aiotensor._device.position import Footprint, footprint_of
from aiotensor._device.side_streams import Taken
from aiotensor._internals.tensor_keys import KEYS, impl_of
from aiotensor._state import State
from aiotensor._tree import find_arrays

NOTHING: dict[Any, Any] = {}
NOWHERE = footprint_of(False)


class DeviceValue:
    """What a future holds from *set* on. Futures may share it: its events fire for all."""

    __slots__ = ("arrays", "events", "footprint", "placement", "since", "value")

    def __init__(
        self,
        value: Any,
        placement: Placement,
        footprint: Footprint,
        arrays: dict[int, list[Any]],
        events: dict[Stream, Event],
        since: float = 0.0,
    ) -> None:
        self.value = value
        self.placement = placement
        self.footprint = footprint
        self.arrays = arrays
        """The value's tensors and arrays, by device."""
        self.events = events
        self.since = since
        """A `perf_counter` time after which each of the events was recorded."""

    def keep_for(self, streams: Iterable[Stream]) -> None:
        """Stop the allocator from reusing the value's memory while `streams` may still use it."""
        keep = _device.backend.record_stream
        for stream in streams:
            for array in self.arrays.get(stream[1], ()):
                keep(array, stream)

    def hand_over(self, wait: bool) -> None:
        """Make the value safe to free on the current streams and, with `wait`, to use on them."""
        events = self.events if wait else NOTHING
        if not (events or self.arrays):
            return
        backend, footprint = _device.backend, self.footprint
        here = backend.here()
        if events:
            streams = here.covering.get(footprint) or backend.find_streams(here, footprint, True)
        else:
            streams = here.own.get(footprint) or backend.find_streams(here, footprint, False)
        for stream in streams:
            for source in events:
                if source != stream:
                    backend.wait(stream, events[source])
            for array in self.arrays.get(stream[1], ()):
                backend.record_stream(array, stream)

    def side_state(self, around: State, taken: Taken, parents: Taken) -> State:
        """Where a callback runs: on the device of *set*, and pooled streams where there is work.

        It has the modes of `around`, and its streams on other devices. The rest is for
        `SideStreams.take`.
        """
        backend, devices = _device.backend, self.footprint.devices
        if around.placement is None or around.backend is not backend:
            around = around.placed(self.placement)
        origin = self.placement or around.placement
        if origin is None and not self.events:
            return around
        current = devices[0] if origin is None else origin[0]
        for device in devices:
            if device != current:
                around = around.on(backend.side_streams(device).take(taken, parents))
        if current in devices or current in backend.active_devices():
            return around.on(backend.side_streams(current).take(taken, parents))
        return around.placed(backend.with_streams(around.placement, current, ()))

    def extended(self, streams: Iterable[Stream]) -> "DeviceValue":
        """This value, and what is now enqueued on `streams`."""
        later = {stream: _device.backend.record(stream) for stream in streams}
        devices = {*self.footprint.devices, *(stream[1] for stream in later)}
        footprint = footprint_of(self.footprint.foreign, *sorted(devices))
        return DeviceValue(self.value, self.placement, footprint, self.arrays, self.events | later)


def _by_device(value: object) -> tuple[dict[int, list[Any]], Footprint, bool]:
    """The arrays of `value` that are on devices, where those are, and whether it has any others."""
    arrays: dict[int, list[Any]] = {}
    on_host = foreign = False
    backend = _device.backend
    for array in find_arrays(value):
        device = backend.device_of(array)
        if device is None:
            on_host = True
            continue
        if array is value and type(value) is Tensor:
            backend.dense_keys.add(KEYS[impl_of(value) >> 3])
        foreign = foreign or not isinstance(array, Tensor)
        if device in arrays:
            arrays[device].append(array)
        else:
            arrays[device] = [array]
    return arrays, footprint_of(foreign, *sorted(arrays)) if arrays else NOWHERE, on_host


def finished_value(value: Any) -> DeviceValue:
    """The `DeviceValue` for a value whose device work is known to be done."""
    arrays, footprint, _ = _by_device(value)
    return DeviceValue(value, _device.backend.here().placement, footprint, arrays, NOTHING)


def record_value(
    value: Any, covers_stream: bool, allowed: Sequence[int | None] | None
) -> DeviceValue:
    """Record an event on the current stream of each device that `value` uses.

    With `covers_stream`, work that the value doesn't show is covered as well: a non-blocking copy
    to the host names no device.
    """
    backend = _device.backend
    if type(value) is Tensor and KEYS[impl_of(value) >> 3] in backend.dense_keys:
        device = value.get_device()
        arrays, footprint = {device: [value]}, footprint_of(False, device)
    elif type(backend) is HostBackend:
        return DeviceValue(value, None, NOWHERE, NOTHING, NOTHING)
    else:
        arrays, footprint, on_host = (
            (NOTHING, NOWHERE, False) if value is None else _by_device(value)
        )
        if covers_stream and (on_host or not arrays):
            footprint = footprint_of(footprint.foreign, *backend.active_devices())
    if allowed is not None:
        for device in arrays:
            if device not in allowed:
                declared = ", ".join(str(backend.device(i)) for i in allowed if i is not None)
                raise ValueError(
                    f"the value has a tensor on {backend.device(device)}, "
                    f"but the future was declared for {declared or 'no device'}"
                )
    here = backend.here()
    streams = (here.covering if covers_stream else here.own).get(footprint)
    if streams is None:
        streams = backend.find_streams(here, footprint, covers_stream)
    if covers_stream and streams and (current := streams[0][1]) not in footprint.devices:
        footprint = footprint_of(footprint.foreign, *sorted((current, *footprint.devices)))
    events, since = {}, perf_counter()
    for stream in streams:
        events[stream] = backend.record(stream)
    return DeviceValue(value, here.placement, footprint, arrays, events, since)


def capture_signal(signal: object) -> DeviceValue:
    """The `DeviceValue` that waits for a user's event or stream."""
    backend = _device.backend
    device, event = backend.adopt(signal)
    events = {(id(event), device, -1): event}
    return DeviceValue(None, backend.placement(), footprint_of(False, device), NOTHING, events)
