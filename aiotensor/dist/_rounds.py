"""One round of an object collective: bytes through a group, on the device that its backend needs.

Gloo takes host memory, NCCL a GPU's, and XLA tensors of its own. There is a channel for each, with
one promise: when `issue` returns, the round has its place in the group's order.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from aiotensor import _device
from aiotensor._buffers.memory import size_class
from aiotensor._futures.work import DeviceWork
from aiotensor._internals.address_space import bytes_of
from aiotensor._state import State
from aiotensor.dist._ordering import queue_of
from aiotensor.dist._payload import host_bytes
from aiotensor.dist._waiting import (
    LARGEST_POLLED,
    BlockingThread,
    back_on,
    over,
    soon_over,
    suspend,
)

_SHORT = 64 << 10
"""Bytes. A choice: below it, waiting for a copy to the host costs more than one more copy does."""


class Pattern(NamedTuple):
    """This rank's part in a round."""

    call: Callable[[list[Tensor], list[Tensor]], Any]
    sources: Sequence[int]
    """The group rank that each output comes from."""
    inputs: int = 1
    root: int | None = None
    """The group rank that sends, if only one does."""
    shares: int = 1
    """How many inputs that rank has: one for all ranks, or one for each."""


class Round(NamedTuple):
    """A collective of equal runs of bytes. Inputs are complete, and padded here to `size`."""

    pattern: Pattern
    inputs: Sequence[Tensor]
    size: int
    for_host: bool = True
    """Whether the outputs are to be read on the host. If they are short, they arrive there."""
    kind: Hashable = None
    """Rounds that have the same one differ only in their bytes."""


Loop: TypeAlias = asyncio.AbstractEventLoop | None
Arrival: TypeAlias = Callable[[Loop], Awaitable[list[Tensor]]]
"""Waits for a round that has been issued, and gives its complete outputs.

It may rely on a loop only if it is given one: the holder of the queue must outlast a blocked loop.
"""


def as_tensor(data: memoryview | bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _on_host(nbytes: int) -> Tensor:
    return as_tensor(host_bytes(nbytes))


def to_host(runs: list[Tensor]) -> list[Tensor]:
    """Blocks, once for each run."""
    with _device.backend.capture_safe():
        return [_on_host(len(run)).copy_(run) for run in runs]


def _padded(source: Tensor, target: Tensor) -> Tensor:
    if len(source) == len(target):
        return target.copy_(source)
    target[: len(source)].copy_(source)
    target[len(source) :].zero_()
    return target


def _host_inputs(inputs: Sequence[Tensor], size: int) -> list[Tensor]:
    return [
        source if source.is_cpu and len(source) == size else _padded(source, _on_host(size))
        for source in inputs
    ]


class Channel:
    """Host memory. `state` has default modes."""

    def __init__(self, state: State) -> None:
        self._state = state

    async def issue(self, round: Round) -> Arrival:
        """The caller holds the queue, and is on a worker thread unless the round is small."""
        work, outputs = self._state.call(self._start, round)

        async def arrive(loop: Loop) -> list[Tensor]:
            if loop is None or round.size > LARGEST_POLLED:
                await over(work)
            else:
                await suspend(partial(soon_over, work, loop))
            return outputs

        return arrive

    def _start(self, round: Round) -> tuple[Any, list[Tensor]]:
        outputs = [_on_host(round.size) for _ in round.pattern.sources]
        return round.pattern.call(_host_inputs(round.inputs, round.size), outputs), outputs


class _Buffers(NamedTuple):
    """The memory of a short round on a device. Its inputs and outputs each have a pinned twin."""

    staged: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    arrived: list[Tensor]


class DeviceChannel(Channel):
    """One of our devices. A worker thread waits, and issues whatever may block.

    NCCL blocks when it first meets a peer or an algorithm, and an allocation may block behind a
    kernel that waits for a peer. A round that finds the buffers of one like it does neither.
    """

    def __init__(self, state: State, thread: BlockingThread, group: Any, device: int) -> None:
        super().__init__(state)
        self._thread = thread
        self._group, self._queue, self._index = group, queue_of(group), device

    async def issue(self, round: Round) -> Arrival:
        backend = _device.backend
        key = round.kind, self._index, backend
        spare = self._queue.spare.pop(key, None)
        if spare is None:
            await self._thread.enter()
        stream = self._queue.stream(self._index)
        state = self._state.on(stream)
        with state.entered(), backend.capture_safe():
            # A short round's copies are queued with its kernel, so that one wait covers them all.
            if short := round.for_host and round.size < _SHORT:
                staged, inputs, outputs, arrived = buffers = spare or self._allocate(round)
                for source, stage, target in zip(round.inputs, staged, inputs, strict=True):
                    target.copy_(_padded(source, stage), non_blocking=True)
            else:
                inputs = [self._move(source, round.size) for source in round.inputs]
                arrived = outputs = self._empty(round.size, round.pattern.sources)
            work = round.pattern.call(inputs, outputs)
            kernel = DeviceWork.of(work, self._group, self._queue.failures)
            if kernel is None:
                work.wait()
            else:
                work.block_current_stream()
            if short:
                for copy, output in zip(arrived, outputs, strict=True):
                    copy.copy_(output, non_blocking=True)
            ended, held = backend.record(stream), [*inputs, *outputs]

        async def arrive(loop: Loop) -> list[Tensor]:
            await self._thread.enter()
            with state.entered(), backend.capture_safe():
                if kernel is not None:
                    kernel.enforce_timeout()
                backend.synchronize(ended)
                if kernel is not None:
                    kernel.check()
                held.clear()
                if not (short and round.kind and kernel):
                    return arrived
                copies = [as_tensor(bytearray(bytes_of(each))) for each in arrived]
            self._queue.spare[key] = buffers
            return copies

        return arrive

    def _empty(self, size: int, each: Sequence[object]) -> list[Tensor]:
        return [_device.backend.empty(size, self._index) for _ in each]

    def _allocate(self, round: Round) -> _Buffers:
        inputs = self._empty(round.size, round.inputs)
        outputs = self._empty(round.size, round.pattern.sources)
        staged, arrived = (
            [_device.backend.pinned(round.size) for _ in each] for each in (inputs, outputs)
        )
        return _Buffers(staged, inputs, outputs, arrived)

    def _move(self, source: Tensor, size: int) -> Tensor:
        backend = _device.backend
        if len(source) == size and backend.device_of(source) == self._index:
            return source
        return _padded(source, backend.empty(size, self._index))


class ForeignChannel(Channel):
    """A device that no backend of ours drives, such as XLA's.

    Its replicas may be threads, so only the caller's thread may trace for it. It may be lazy, so
    every rank, a source too, traces the same graph and reads the result back.
    """

    def __init__(
        self,
        state: State,
        thread: BlockingThread,
        loop: asyncio.AbstractEventLoop,
        group: Any,
        kind: str,
    ) -> None:
        super().__init__(state)
        self._thread, self._loop, self._group, self._kind = thread, loop, group, kind

    async def issue(self, round: Round) -> Arrival:
        await back_on(self._loop)
        work, traced = self._state.call(self._start, round)
        await over(work)
        await back_on(self._loop)
        result = self._state.call(torch.cat, traced)
        await self._thread.enter()
        with self._state.entered():
            runs = list(result.cpu().split(size_class(round.size)))
        if round.pattern.shares > 1:
            runs = [runs[self._group.rank()]]

        async def arrive(loop: Loop) -> list[Tensor]:
            return runs[: len(round.pattern.sources)]

        return arrive

    def _start(self, round: Round) -> tuple[Any, list[Tensor]]:
        pattern, group = round.pattern, self._group
        size = size_class(round.size)  # Each new size is compiled.
        if round.inputs:
            sent = torch.cat(_host_inputs(round.inputs, size)).to(self._kind)
        else:
            sent = _on_host(size * pattern.shares).zero_().to(self._kind)
        if pattern.root is not None:
            return dist.broadcast(sent, None, group, True, pattern.root), [sent]
        outputs = [torch.zeros_like(sent) for _ in range(group.size())]
        return dist.all_gather(outputs, sent, group, async_op=True), outputs
