"""Issuing one tensor collective in its turn, and settling its future.

A collective may wait in its group's queue while the caller goes on, and backends mishandle tensors
that are not contiguous. In both cases the backend is given a copy, and the result is copied back.
The future is done only when the data is in the caller's tensors.
"""

import asyncio
import operator
from collections.abc import Callable, Container, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch

from aiotensor import _device
from aiotensor._device.position import footprint_of
from aiotensor._futures.device_value import DeviceValue
from aiotensor._futures.entry import on_loop
from aiotensor._futures.future import Future
from aiotensor._futures.work import DeviceWork, when_over
from aiotensor._internals.extents import require_elements
from aiotensor._internals.storages import storage_id
from aiotensor._state import capture, default_modes
from aiotensor.dist._ordering import IssueQueue, find_group, gate, queue_of
from aiotensor.dist._waiting import (
    LARGEST_POLLED,
    BlockingThread,
    Driver,
    back_on,
    soon_over,
    suspend,
)

Operand: TypeAlias = torch.Tensor | list[torch.Tensor] | None

_WARM_KINDS = 4096
"""Bounds `IssueQueue.warm` where sizes never repeat. Forgetting one costs a hop to a thread."""


def issue(
    name: str,
    call: Callable[..., Any],
    operands: tuple[Operand, ...],
    output: Operand,
    group: Any,
    *,
    root: Hashable = None,
    peer: Hashable = None,
    pairwise: bool = False,
    future: Future[Any] | None = None,
) -> Future[Any]:
    """A future for `output`, once the work from `call(*operands, group=group)` is over."""
    future = Future() if future is None else future
    collective = _Collective(name, call, operands, output, find_group(group), future)
    if collective.group is None:
        call(*operands, group=group)  # torch warns, and does nothing.
        future.set_result(output)
    elif collective.device is None:
        Driver(collective.run_on_host(pairwise), future, name)
    else:
        Driver(collective.run_on_device(collective.device, root, peer), future, name)
    return future


def _tensors_in(operand: Operand, name: str) -> list[torch.Tensor]:
    if operand is None:
        return []
    tensors = list(operand) if isinstance(operand, list) else [operand]
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"{name} takes tensors and lists of them, not a {type(tensor).__name__}; "
                "other values go through broadcast_object and its kin"
            )
        require_elements(tensor)
    return tensors


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is strided memory, on the host or on one of our devices."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, _device.backend.tensor_type)
        and tensor.layout is torch.strided
        and (tensor.is_cpu or _device.backend.device_of(tensor) is not None)
    )


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.untyped_storage().nbytes()


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and neither conjugated nor negated lazily."""
    with default_modes(), _device.backend.capture_safe() if not tensor.is_cpu else nullcontext():
        return tensor.detach().clone(memory_format=torch.contiguous_format)


class _Collective:
    """Holds every tensor until the work is over, whatever becomes of the future."""

    def __init__(
        self,
        name: str,
        call: Callable[..., Any],
        operands: tuple[Operand, ...],
        output: Operand,
        group: Any,
        future: Future[Any],
    ) -> None:
        self.name, self.call, self.group, self.future = name, call, group, future
        self.tensors: list[torch.Tensor] = []
        self.operands: list[Operand] = []
        self.output = output
        self.written: list[torch.Tensor] = []
        for operand in operands:
            tensors = _tensors_in(operand, name)
            self.tensors += tensors
            self.operands.append(tensors if isinstance(operand, list) else operand)
            if operand is output:
                self.written = tensors
        self.device = _device.backend.device_of(self.tensors[0]) if self.tensors else None
        self.nbytes = 0
        self.copies: dict[int, torch.Tensor] = {}
        """By the id of a caller's tensor: what the backend gets in its place."""
        self.borrowed: list[tuple[torch.Tensor, tuple[Any, ...]]] = []
        """If it waits: the tensors that it has yet to read or write, and how they were."""

    def _take(self, queue: IssueQueue) -> bool:
        """Hold the queue if that needs no wait. Otherwise copy what the collective reads.

        What an unfinished collective writes is not copied: this one is to read that one's result.
        """
        self.call, taken = queue.in_order(self.call), queue.take()
        if not taken and gate.get() is None:  # A DDP hook's are issued when it suspends.
            in_place = len(self.operands) == 1
            for tensor in filter(_is_plain, self.tensors):
                writer = queue.writers.get(storage_id(tensor.untyped_storage()))
                is_read = in_place or all(tensor is not each for each in self.written)
                if is_read and (writer is None or writer.has_written()):
                    self.copies[id(tensor)] = _plain_copy(tensor)
        for tensor in filter(_is_plain, self.written):
            queue.writers[storage_id(tensor.untyped_storage())] = self
        return taken

    def has_written(self) -> bool:
        return self.future.done() and not self.future.cancelled()

    def _note_borrowed(self) -> None:
        """Before a wait, in which the caller may resize a tensor or free its storage."""
        uncopied = (each for each in self.tensors if id(each) not in self.copies)
        tensors = filter(_is_plain, (*uncopied, *self.written))
        self.borrowed = [(tensor, _memory_of(tensor)) for tensor in tensors]

    def _require_unmoved(self, but: Container[int] = ()) -> None:
        if any(_memory_of(each) != was for each, was in self.borrowed if id(each) not in but):
            raise RuntimeError(
                f"a tensor of {self.name} was resized or freed before the collective had run: "
                "await it first"
            )

    def _start(self) -> Any:
        if self.borrowed:
            self._require_unmoved(but=self.copies)
        # Gloo takes any strides for contiguous ones, and reads and writes the wrong elements.
        # For a lazily conjugated or negated view, torch hands it a copy, and the result is lost.
        for given in self.tensors:
            tensor = self.copies.get(id(given), given)
            if tensor.layout is not torch.strided:
                continue
            self.nbytes += tensor.nbytes
            if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
                self.copies[id(tensor)] = _plain_copy(tensor)
        operands = map(self._dense, self.operands) if self.copies else self.operands
        return self.call(*operands, group=self.group)

    def _dense(self, operand: Operand) -> Any:
        if isinstance(operand, list):
            return [self._dense(tensor) for tensor in operand]
        return self.copies.get(id(operand), operand)

    def _copy_back(self) -> None:
        self._require_unmoved()
        with default_modes(), torch.inference_mode():
            for tensor in self.written:
                if (copy := self.copies.get(id(tensor))) is not None:
                    tensor.copy_(copy)

    async def run_on_host(self, pairwise: bool) -> None:
        """Also for a device that no backend of ours drives: that belongs to the caller's thread."""
        queue, loop = queue_of(self.group), self.future.get_loop()
        as_caller: Callable[..., Any] = operator.call
        queued = not (pairwise and all(t.is_cpu for t in self.tensors) and queue.pairs_by_tag())
        queue.passed += not queued
        if queued and not self._take(queue):
            self._note_borrowed()
            as_caller = capture().call
            await queue.turn()
        try:
            if self.tensors and not self.tensors[0].is_cpu:
                await back_on(loop)
            work = as_caller(self._start)
        finally:
            if queued:
                queue.release()
        if self.nbytes <= LARGEST_POLLED:
            await suspend(partial(as_caller, soon_over, work, loop))
        else:
            await suspend(partial(as_caller, when_over, work))
        if self.copies:
            self._copy_back()
        on_loop(loop, self.future._set_host_result, self.output)

    async def run_on_device(self, device: int, root: Hashable, peer: Hashable) -> None:
        """On the group's stream, so that the caller's neither waits for it nor delays it later."""
        backend, queue = _device.backend, queue_of(self.group)
        caller = capture()
        self.placement = caller.placement
        taken = self._take(queue)
        try:
            self._note_borrowed()
            inputs = [backend.record(stream) for stream in backend.working_streams(device)]
        except BaseException:
            if taken:
                queue.release()
            raise
        if not taken:
            await queue.turn()
        try:
            stream = queue.stream(device, peer)
            for event in inputs:
                backend.wait(stream, event)
            state = caller.placed(backend.with_streams(caller.placement, device, [stream]))
            # NCCL connects when it first meets a peer or an algorithm, and blocks until all have.
            sizes = [(tensor.dtype, tensor.numel()) for tensor in self.tensors]
            kind = (self.name, device, root, peer, *sizes)
            if kind not in queue.warm:
                await BlockingThread().enter()
            work = state.call(self._start)
            if len(queue.warm) >= _WARM_KINDS:
                queue.warm.clear()
            queue.warm.add(kind)
            if state.call(self._follow_kernel, work, queue, device):
                return
        finally:
            queue.release()
        await suspend(lambda resume: state.call(when_over, work, resume))
        self._copy_back()
        on_loop(self.future.get_loop(), self.future._publish, self._device_value(device))

    def _device_value(self, device: int) -> DeviceValue:
        """The output, once the current stream is past this point."""
        backend = _device.backend
        stream = backend.current_stream(device)
        arrays = {device: self.written} if self.written else {}
        events = {stream: backend.record(stream)}
        return DeviceValue(self.output, self.placement, footprint_of(False, device), arrays, events)

    def _follow_kernel(self, work: Any, queue: IssueQueue, device: int) -> bool:
        """If `work` is a kernel, the future is set now, and done when that has succeeded."""
        kernel = DeviceWork.of(work, self.group, queue.failures)
        if kernel is None:
            return False
        work.block_current_stream()
        if self.copies:
            self._copy_back()
        loop = self.future.get_loop()
        on_loop(loop, self._publish, loop, self._device_value(device), kernel)
        return True

    def _publish(
        self, loop: asyncio.AbstractEventLoop, value: DeviceValue, kernel: DeviceWork
    ) -> None:
        [stream] = value.events
        self.future._publish(value)
        self.future._unfired += 1  # The verdict counts as one more event.
        kernel.watch(loop, stream, self._settle)

    def _settle(self, check: Callable[[], None]) -> None:
        loop = self.future.get_loop()
        try:
            check()
        except Exception as error:
            error.add_note(f"in aiotensor.dist.{self.name}")
            on_loop(loop, self.future._fail, error)
        else:
            on_loop(loop, self.future._event_fired, None)
