"""Collectives of Python values, on any backend.

Backends move only tensors whose size every rank knows. So the first round carries a frame of fixed
size for each value, which holds a small value whole, or the reason why there is none. Larger values
need one more round for their host bytes, and one for their device bytes. Every rank reads from its
frames which of those follow, so all issue the same rounds, even if one has failed to encode.

Values are captured at the call; cancelling never withdraws a collective.
"""

import struct
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from aiotensor import _device
from aiotensor._codec import Codec
from aiotensor._codec.wire import printable
from aiotensor._errors import CodecError
from aiotensor._futures.entry import on_loop
from aiotensor._futures.future import Future
from aiotensor._internals.address_space import bytes_of
from aiotensor._rpc.loans import HandleCodec
from aiotensor._state import State, capture, default_modes
from aiotensor._transport.device_copies import ReceiveDevice
from aiotensor._transport.handshake import VERSION
from aiotensor.dist._ordering import device_for, find_group, queue_of, rank_in
from aiotensor.dist._payload import Payload, ReceivedPayload
from aiotensor.dist._ranks import joined
from aiotensor.dist._rounds import (
    Arrival,
    Channel,
    DeviceChannel,
    ForeignChannel,
    Pattern,
    Round,
    as_tensor,
    to_host,
)
from aiotensor.dist._waiting import BlockingThread, Driver, back_on

T = TypeVar("T")

_Plan: TypeAlias = tuple[Pattern, Pattern, Callable[[], Sequence[Any]], Callable[[list[Any]], Any]]
"""The two rounds' patterns, what this rank sends, and what it makes of the values it gets."""

_MAX_BYTES = 1 << 40
"""Beyond any real value: a larger size in a frame shows that the frame is something else."""

_FRAME = 2048
"""Bytes in the first round. A choice: settings and metrics fit, and latency rules the cost."""
_MAGIC = b"aiot"
_HEAD = struct.Struct("<4sH?xQQ")  # magic, version, failed, longest host and device bytes
_ROOM = _FRAME - _HEAD.size
_LIGHT = 128 << 10
"""So few host bytes are handled on any thread, in less time than waking a worker takes."""
_NO_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")


def broadcast_object(
    obj: T,
    src: int,
    *,
    group: ProcessGroup | None = None,
    allow: Iterable[type] = (),
    trusted: bool = False,
) -> Future[T]:
    """`src`'s value, on every rank. `src` gets its own object back; the others' is ignored."""

    def plan(group: Any) -> _Plan:
        root = rank_in(group, src)

        def call(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return dist.broadcast((inputs or outputs)[0], src, group, async_op=True)

        if root == group.rank():
            return (pattern := Pattern(call, (), 1, root)), pattern, lambda: [obj], lambda _: obj
        return (pattern := Pattern(call, (root,), 0, root)), pattern, list, _only

    return _start("broadcast_object", plan, group, allow, trusted)


def all_gather_object(
    obj: T,
    *,
    group: ProcessGroup | None = None,
    allow: Iterable[type] = (),
    trusted: bool = False,
) -> Future[list[T]]:
    """Every rank's value, in rank order, on every rank."""

    def plan(group: Any) -> _Plan:
        return (pattern := _to_all(group)), pattern, lambda: [obj], list

    return _start("all_gather_object", plan, group, allow, trusted)


def gather_object(
    obj: T,
    dst: int,
    *,
    group: ProcessGroup | None = None,
    allow: Iterable[type] = (),
    trusted: bool = False,
) -> Future[list[T] | None]:
    """Every rank's value, in rank order, on `dst`; None on the others."""

    def plan(group: Any) -> _Plan:
        def call(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return dist.gather(inputs[0], outputs or None, dst, group, async_op=True)

        sources = range(group.size() if rank_in(group, dst) == group.rank() else 0)
        # Every rank must see every frame, to learn the sizes and the failures.
        return _to_all(group), Pattern(call, sources), lambda: [obj], lambda got: got or None

    return _start("gather_object", plan, group, allow, trusted)


def scatter_object(
    objs: Sequence[T] | None,
    src: int,
    *,
    group: ProcessGroup | None = None,
    allow: Iterable[type] = (),
    trusted: bool = False,
) -> Future[T]:
    """On each rank, its entry of `src`'s `objs`. The others' `objs` is ignored."""

    def plan(group: Any) -> _Plan:
        root, size = rank_in(group, src), group.size()

        def call(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return dist.scatter(outputs[0], inputs or None, src, group, async_op=True)

        def values() -> Sequence[T]:
            if not isinstance(objs, Sequence) or len(objs) != size:
                raise ValueError(f"scatter_object takes a list of {size} values, one for each rank")
            return objs

        sends = root == group.rank()
        pattern = Pattern(call, (root,), size if sends else 0, root, shares=size)
        return pattern, pattern, values if sends else list, _only

    return _start("scatter_object", plan, group, allow, trusted)


def _only(values: list[T]) -> T:
    return values[0]


def _to_all(group: Any) -> Pattern:
    def call(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
        return dist.all_gather(outputs, inputs[0], group, async_op=True)

    return Pattern(call, range(group.size()))


def _start(
    name: str, plan: Callable[[Any], _Plan], group: Any, allow: Iterable[type], trusted: bool
) -> Future[Any]:
    future: Future[Any] = Future()
    group = find_group(group)
    if group is None:
        warnings.warn(f"{name} was called on a rank that is not in the group", stacklevel=3)
        future._set_host_result(None)
        return future
    codec = HandleCodec(allow, trusted, max_bytes=_MAX_BYTES)
    codec.realm = joined.get(future.get_loop())
    first, second, values, result = plan(group)
    Driver(_Exchange(name, group, codec, future).run(first, second, values, result), future, name)
    return future


def _frame(failed: bool, sizes: Sequence[int], content: bytes | memoryview) -> Tensor:
    frame = bytearray(_FRAME)
    _HEAD.pack_into(frame, 0, _MAGIC, VERSION, failed, *sizes)
    frame[_HEAD.size : _HEAD.size + len(content)] = content
    return as_tensor(frame)


class _Exchange:
    """The rounds of one call.

    It is made in the caller's state, from which it takes the device that the group needs.
    """

    def __init__(self, name: str, group: Any, codec: Codec, future: Future[Any]) -> None:
        self._name, self._codec, self._future = name, codec, future
        self._group, self._queue = group, queue_of(group)
        self._receive_device = ReceiveDevice(None)
        self._thread = BlockingThread()
        with default_modes():
            self._state = state = capture()
        self._payloads: list[Payload] = []
        self._error: Exception | None = None
        self._foreign: str | None = None
        self._device: int | None = None
        """Where the group takes device bytes, if it does."""
        backends, backend = self._queue.backends, _device.backend
        if backend.type != "cpu" and backends.get(backend.type, "gloo") != "gloo":
            self._device = device_for(group)
        self._channel: Channel = Channel(state)
        if "cpu" not in backends and self._device is not None:
            self._channel = DeviceChannel(state, self._thread, self._group, self._device)
        elif "cpu" not in backends:
            self._foreign = next(iter(backends))
            self._channel = ForeignChannel(
                state, self._thread, future.get_loop(), group, self._foreign
            )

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
            arrive = await self._channel.issue(
                Round(first, sent, _FRAME, kind=(self._name, first.root))
            )
            # The source of a broadcast has nothing to learn from the first round.
            runs_ahead = not first.sources and self._error is None
            frames = [] if runs_ahead else await arrive(None)
            host_size, device_size = self._read(frames or sent, first.sources)
            arrivals = await self._issue_rest(second, host_size, device_size)
        finally:
            self._queue.release()
        loop = self._future.get_loop()
        if runs_ahead:
            await arrive(loop)
        host, device = [await arrive(loop) if arrive else [] for arrive in arrivals]
        self._payloads.clear()
        if self._foreign is None and (device_size or host_size * len(second.sources) > _LIGHT):
            await self._thread.enter()
        elif type(self._channel) is not DeviceChannel:
            await back_on(loop)
        self._deliver(second.sources, frames, host, device, result)

    def _frames(self, pattern: Pattern, values: Callable[[], Sequence[Any]]) -> list[Tensor]:
        try:
            self._payloads = [Payload(self._codec, value, self._foreign) for value in values()]
        except Exception as error:
            self._error = error
            reason = str(error).encode(errors="backslashreplace")[:_ROOM]
            return [_frame(True, (len(reason), 0), reason)] * pattern.inputs
        sizes = [max(column) for column in zip(*(p.sizes for p in self._payloads), strict=True)]
        return [_frame(False, sizes, p.host if sizes[0] <= _ROOM else b"") for p in self._payloads]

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
            await self._thread.enter()
        backend = _device.backend
        if host_size > _ROOM:
            inputs = [as_tensor(payload.host) for payload in self._payloads]
            arrivals[0] = await self._channel.issue(Round(pattern, inputs, host_size))
        if device_size:
            state = self._state
            for payload in self._payloads:
                if payload.device is not None:
                    state = self._copying(backend.device_of(payload.device))
                    with backend.capture_safe():
                        backend.synchronize(payload.packed)
            channel = self._channel if self._foreign else Channel(state)
            if self._device is not None:
                channel = DeviceChannel(state, self._thread, self._group, self._device)
            inputs = [_NO_BYTES if p.device is None else p.device for p in self._payloads]
            arrivals[1] = await channel.issue(Round(pattern, inputs, device_size, for_host=False))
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
        payloads = [
            ReceivedPayload(data, skip, f"the value of rank {source} in {self._name}")
            for source, data in zip(sources, host or frames, strict=False)
        ]
        target = None
        if any(payload.uses_device for payload in payloads):
            target = self._receive_device.device()
        with self._copying(target).entered():
            values = []
            for payload, data in zip(payloads, device or [_NO_BYTES] * len(sources), strict=True):
                if target is not None and payload.uses_device and backend.device_of(data) != target:
                    data = backend.empty(len(data), target).copy_(data)
                values.append(payload.open(self._codec, data, self._foreign))
            if target is not None and device:  # The copies out of it end before it is freed.
                with backend.capture_safe():
                    backend.synchronize(backend.record(backend.current_stream(target)))
            if target is not None:
                self._future.set_result(result(values))
                return
        on_loop(self._future.get_loop(), self._future._set_host_result, result(values))
