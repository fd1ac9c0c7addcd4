"""The rounds of one object collective.

The first carries a frame of fixed size for each value, which holds a small value whole, or the
reason why there is none. Larger values need one more round for their host bytes, and one for their
device bytes. Every rank reads from its frames which of those follow, and how long they are.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from aiotensor import _device
from aiotensor._codec import Codec
from aiotensor._codec.wire import printable
from aiotensor._errors import CodecError
from aiotensor._futures.entry import on_loop
from aiotensor._futures.future import Future
from aiotensor._internals.address_space import bytes_of
from aiotensor._state import State, capture, default_modes
from aiotensor._transport.device_copies import ReceiveDevice
from aiotensor._transport.handshake import VERSION
from aiotensor.dist._parcel import Delivery, Parcel
from aiotensor.dist._queue import device_for, queue_of
from aiotensor.dist._steps import Worker, back_on
from aiotensor.dist._wires import Arrival, DeviceWire, ForeignWire, Pattern, Round, Wire, to_host

_FRAME = 2048
_MAGIC = b"aiot"
_HEAD = struct.Struct("<4sH?xQQ")  # magic, version, failed, longest host and device bytes
_ROOM = _FRAME - _HEAD.size
_LIGHT = 128 << 10
"""So few host bytes are handled on any thread, in less time than waking a worker takes."""
_NO_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")


def _tensor(data: memoryview | bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _frame(failed: bool, sizes: Sequence[int], content: bytes | memoryview) -> Tensor:
    frame = bytearray(_FRAME)
    _HEAD.pack_into(frame, 0, _MAGIC, VERSION, failed, *sizes)
    frame[_HEAD.size : _HEAD.size + len(content)] = content
    return _tensor(frame)


class Exchange:
    """Made in the caller's state, from which it takes the device that the group needs."""

    def __init__(self, name: str, group: Any, codec: Codec, future: Future[Any]) -> None:
        self._name, self._codec, self._future = name, codec, future
        self._group, self._queue = group, queue_of(group)
        self._landing = ReceiveDevice(None)
        self._worker = Worker()
        with default_modes():
            self._state = state = capture()
        self._parcels: list[Parcel] = []
        self._error: Exception | None = None
        self._foreign: str | None = None
        self._device: int | None = None
        """Where the group takes device bytes, if it does."""
        backends, backend = self._queue.backends, _device.backend
        if backend.type != "cpu" and backends.get(backend.type, "gloo") != "gloo":
            self._device = device_for(group)
        self._wire: Wire = Wire(state)
        if "cpu" not in backends and self._device is not None:
            self._wire = DeviceWire(state, self._worker, self._group, self._device)
        elif "cpu" not in backends:
            self._foreign = next(iter(backends))
            self._wire = ForeignWire(state, self._worker, future.get_loop(), group, self._foreign)

    async def run(
        self,
        first: Pattern,
        second: Pattern,
        values: Callable[[], Sequence[Any]],
        result: Callable[[list[Any]], Any],
    ) -> None:
        first, second = (p._replace(call=self._queue.in_order(p.call)) for p in (first, second))
        with default_modes():
            sent = self._frames(first, values)
        await self._queue.turn()
        try:
            arrive = await self._wire.issue(Round(first, sent, _FRAME))
            # The source of a broadcast has nothing to learn from the first round.
            runs_ahead = not first.sources and self._error is None
            frames = [] if runs_ahead else await arrive(None)
            if frames and type(self._wire) is DeviceWire:
                frames = self._copying(self._device).call(to_host, frames)
            host_size, device_size = self._read(frames or sent, first.sources)
            arrivals = await self._issue_rest(second, host_size, device_size)
        finally:
            self._queue.release()
        loop = self._future.get_loop()
        if runs_ahead:
            await arrive(loop)
        host, device = [await arrive(loop) if arrive else [] for arrive in arrivals]
        self._parcels.clear()
        if self._foreign is None and (device_size or host_size * len(second.sources) > _LIGHT):
            await self._worker.enter()
        elif type(self._wire) is not DeviceWire:
            await back_on(loop)
        self._deliver(second.sources, frames, host, device, result)

    def _frames(self, pattern: Pattern, values: Callable[[], Sequence[Any]]) -> list[Tensor]:
        try:
            self._parcels = [Parcel(self._codec, value, self._foreign) for value in values()]
        except Exception as error:
            self._error = error
            reason = str(error).encode(errors="backslashreplace")[:_ROOM]
            return [_frame(True, (len(reason), 0), reason)] * pattern.inputs
        sizes = [max(column) for column in zip(*(p.sizes for p in self._parcels), strict=True)]
        return [_frame(False, sizes, p.host if sizes[0] <= _ROOM else b"") for p in self._parcels]

    def _read(self, frames: list[Tensor], sources: Sequence[int]) -> tuple[int, int]:
        """The length of the host and device bytes, or the failure that every rank now raises."""
        if self._error is not None:
            raise self._error
        longest = 0, 0
        for index, frame in enumerate(frames):
            data = bytes_of(frame)
            magic, version, failed, host, device = _HEAD.unpack_from(data)
            if magic != _MAGIC or max(host, device) > self._codec.max_bytes:
                raise CodecError("the ranks did not all call the same collective at this point")
            if version != VERSION:
                raise CodecError(f"another rank speaks protocol {version}, and this one {VERSION}")
            if failed:
                reason = bytes(data[_HEAD.size :][:host]).decode(errors="replace")
                raise CodecError(f"rank {sources[index]} of the group failed: {printable(reason)}")
            longest = max(longest[0], host), max(longest[1], device)
        return longest

    async def _issue_rest(
        self, pattern: Pattern, host_size: int, device_size: int
    ) -> list[Arrival | None]:
        arrivals: list[Arrival | None] = [None, None]
        if host_size <= _ROOM and not device_size:
            return arrivals
        if device_size or host_size * max(pattern.inputs, len(pattern.sources)) > _LIGHT:
            await self._worker.enter()
        backend = _device.backend
        if host_size > _ROOM:
            inputs = [_tensor(parcel.host) for parcel in self._parcels]
            arrivals[0] = await self._wire.issue(Round(pattern, inputs, host_size))
        if device_size:
            state = self._state
            for parcel in self._parcels:
                if parcel.device is not None:
                    state = self._copying(backend.device_of(parcel.device))
                    with backend.capture_safe():
                        backend.synchronize(parcel.packed)
            wire = self._wire if self._foreign else Wire(state)
            if self._device is not None:
                wire = DeviceWire(state, self._worker, self._group, self._device)
            inputs = [_NO_BYTES if p.device is None else p.device for p in self._parcels]
            arrivals[1] = await wire.issue(Round(pattern, inputs, device_size))
        return arrivals

    def _copying(self, device: int | None) -> State:
        """Default modes, with a stream of `device` that no kernel holds."""
        if device is None:
            return self._state
        stream = _device.backend.copy_stream(device)
        return self._state.placed(
            _device.backend.with_streams(self._state.placement, device, [stream])
        )

    def _deliver(
        self,
        sources: Sequence[int],
        frames: list[Tensor],
        host: list[Tensor],
        device: list[Tensor],
        result: Callable[[list[Any]], Any],
    ) -> None:
        backend, skip = _device.backend, 0 if host else _HEAD.size
        if host and not host[0].is_cpu:
            host = self._copying(self._device).call(to_host, host)
        deliveries = [
            Delivery(data, skip, f"the value of rank {source} in {self._name}")
            for source, data in zip(sources, host or frames, strict=False)
        ]
        target = None
        if any(delivery.uses_device for delivery in deliveries):
            target = self._landing.device()
        with self._copying(target).entered():
            values = []
            for delivery, data in zip(
                deliveries, device or [_NO_BYTES] * len(sources), strict=True
            ):
                if (
                    target is not None
                    and delivery.uses_device
                    and backend.device_of(data) != target
                ):
                    data = backend.empty(len(data), target).copy_(data)
                values.append(delivery.open(self._codec, data, self._foreign))
            if target is not None and device:  # The copies out of it end before it is freed.
                with backend.capture_safe():
                    backend.synchronize(backend.record(backend.current_stream(target)))
            if target is not None:
                self._future.set_result(result(values))
                return
        on_loop(self._future.get_loop(), self._future._set_host_result, result(values))
