"""The queue behind a batched function: which calls run together, and when.

Calls may share a batch only if it can't change their results: like items, equal other arguments,
and the same modes and device. Each such `Group` waits its turn, so none starves. An item is copied
at its call, since the caller may reuse its buffer long before the batch runs.
"""

from __future__ import annotations

import asyncio
import contextvars
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any

import torch

from aiotensor._batching.batch import (
    Batch,
    BatchedCall,
    BatchOrder,
    Group,
    Options,
    batch_sizes,
    copy_others,
)
from aiotensor._batching.batch_key import argument_key, item_key
from aiotensor._batching.output_guard import OutputGuard
from aiotensor._batching.rows import ItemBuffers
from aiotensor._errors import Overloaded
from aiotensor._futures.device_value import record_value
from aiotensor._futures.snapshots import Borrowed, Snapshot, snapshot
from aiotensor._futures.threads import executor_owner, serves_many
from aiotensor._internals.task_steps import running_task
from aiotensor._rpc.context import current_request
from aiotensor._state import capture, default_modes, start_task
from aiotensor._telemetry import metrics
from aiotensor._telemetry.metrics import Registry
from aiotensor._tree import ATOMS

_IN_FLIGHT = 3
"""One batch being staged, one whose kernels are being launched, and one running."""

_batchers: Registry[Batcher] = Registry()


def _metrics() -> dict[str, Any]:
    sizes = dict(sorted(dict(batch_sizes).items()))
    return {
        "batch_queue": sum(batcher._queued for batcher in _batchers.members()),
        "batches": sum(sizes.values()),
        "batched_calls": sum(size * count for size, count in sizes.items()),
        "batch_sizes": sizes,
    }


metrics.sources.append(_metrics)


class Batcher:
    """The queue of one function, or of one object's method, on one loop. It ends when idle."""

    def __init__(
        self,
        options: Options,
        fn: Callable[..., Any],
        loop: asyncio.AbstractEventLoop,
        on_idle: Callable[[], object],
    ) -> None:
        self._options, self._fn, self._loop, self._on_idle = options, fn, loop, on_idle
        self._groups: dict[Hashable, Group] = {}
        self._due: OrderedDict[Group, None] = OrderedDict()
        """The groups that may have a batch to give, in the order of their turns."""
        self._queued = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._dispatching = False
        self._guard = OutputGuard()
        self._order = BatchOrder()
        self._buffers = ItemBuffers()
        _batchers.add(self)

    def add(
        self,
        call: BatchedCall,
        item: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        private: bool,
    ) -> None:
        options, state = self._options, capture()
        self._dispatch_soon()
        if self._queued >= options.max_queue:
            raise Overloaded(f"{self._queued} calls are waiting for {options.name}: retry later")
        request = current_request.get()
        call._client = id(running_task(self._loop) if request is None else request.callee)
        call._private = private
        if private or type(item) in ATOMS:
            call._item = Snapshot(item, [])
        else:
            with default_modes():
                flat = self._buffers.capture(item) if isinstance(item, torch.Tensor) else None
                call._item = snapshot(item) if flat is None else Snapshot(flat, [])
                call._flat = flat is not None
                if call._item.shared:
                    call._borrowed = Borrowed(call._item.shared)
        others = argument_key((args, sorted(kwargs.items()))) if args or kwargs else None
        key = item_key(item), others, state.modes, state.placement and state.placement[0]
        group = self._groups.get(key)
        if group is None:
            kept = copy_others(args, kwargs)
            shape = item.shape if isinstance(item, torch.Tensor) else None
            group = Group(key, state, executor_owner.get(), shape, kept, Borrowed(kept.shared))
        item = call._item.value
        work = record_value((item, args, kwargs) if args or kwargs else item, False, None)
        call._work = work if work.arrays else None
        if not group.waiting:
            self._groups[key] = group
        group.waiting[call] = monotonic() + options.max_wait
        call._on_cancel = lambda call: self._withdraw(group, call)
        self._queued += 1
        self._due[group] = None
        if options.max_wait and len(group.waiting) == 1:
            self._wake_for(group)

    def _withdraw(self, group: Group, call: BatchedCall) -> None:
        del group.waiting[call]
        self._queued -= 1
        self._due[group] = None
        self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        # Not at once: the calls of one turn of the loop belong together.
        if not self._dispatching:
            self._dispatching = True
            self._loop.call_soon(self._dispatch, context=contextvars.Context())

    def _wake_for(self, group: Group) -> None:
        def wake() -> None:
            group.alarm = None
            self._due[group] = None
            self._dispatch_soon()

        if group.alarm is None:
            delay = next(iter(group.waiting.values())) - monotonic()
            group.alarm = self._loop.call_later(delay, wake)

    def _dispatch(self) -> None:
        """A full batch always goes. A smaller one goes only if its group has none running."""
        self._dispatching = False
        size = self._options.size
        while self._due and len(self._tasks) < _IN_FLIGHT:
            group, _ = self._due.popitem(last=False)
            if len(group.waiting) < size:
                if group.running:
                    continue
                if not group.waiting:
                    if group.alarm is not None:
                        group.alarm.cancel()
                    del self._groups[group.key]
                    continue
                if next(iter(group.waiting.values())) > monotonic():
                    self._wake_for(group)
                    continue
            self._start(group, list(itertools.islice(group.waiting, size)))
            self._due[group] = None
        if not self._groups:
            self._on_idle()

    def _start(self, group: Group, calls: list[BatchedCall]) -> None:
        # A batch belongs to no one caller: it has neither their variables nor their deadlines.
        variables = contextvars.Context()
        variables.run(executor_owner.set, group.executor_owner)
        variables.run(serves_many.set, True)
        batch = Batch(self._options, self._fn, self._guard, self._order, group)
        task = start_task(batch.run(calls), group.state, loop=self._loop, context=variables)
        wanted = len(calls)

        def one_fewer(_: BatchedCall) -> None:
            nonlocal wanted
            if not (wanted := wanted - 1):
                task.cancel()

        def ended(_: object) -> None:
            for call in calls:
                if call._flat:
                    self._buffers.give_back(call._item.value)
                del call._item
                call._on_cancel = call._borrowed = call._work = call._before_start = None
                call.cancel()
            self._tasks.remove(task)
            group.running -= 1
            self._due[group] = None
            self._dispatch()

        for call in calls:
            del group.waiting[call]
            call._on_cancel = one_fewer
        self._queued -= len(calls)
        group.running += 1
        self._tasks.add(task)
        task.add_done_callback(ended, context=variables)
