"""The queue behind a batched function: which calls run together, and when."""

from __future__ import annotations

import asyncio
import contextvars
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Any

import torch

from aiotensor import _device
from aiotensor._errors import DeviceError, Overloaded
from aiotensor._futures.future import Future, ready
from aiotensor._futures.outcome import Outcome, capture_outcome
from aiotensor._futures.threads import around, background, is_offloaded, lane_owner
from aiotensor._futures.transfer import to
from aiotensor._observe import figures
from aiotensor._observe.census import Census
from aiotensor._observe.telemetry import API, modules, recorder
from aiotensor._serving.likeness import argument_key, item_key
from aiotensor._serving.loans import Loans
from aiotensor._serving.rows import BadResult, Rows, merge
from aiotensor._state import State, capture, neutral, start_task

if TYPE_CHECKING:
    from aiotensor._serving.batching import Batched

_IN_FLIGHT = 3
"""One batch being staged, one whose kernels are being launched, and one running."""

_COPY_ON_LOOP = 1 << 20

batch_sizes: Counter[int] = Counter()
"""How many batches of each size this process has run."""

_batchers: Census[Batcher] = Census()


def _figures() -> dict[str, Any]:
    sizes = dict(sorted(dict(batch_sizes).items()))
    return {
        "batch_queue": sum(batcher._queued for batcher in _batchers.members()),
        "batches": sum(sizes.values()),
        "batched_calls": sum(size * count for size, count in sizes.items()),
        "batch_sizes": sizes,
    }


figures.sources.append(_figures)


class BatchedCall(Future[Any]):
    """One caller's item, and its row."""

    item: Any
    others: Any
    """The other positional arguments, and the keyword arguments."""
    work: Outcome | None
    """The device work behind the arguments."""
    on_cancel: Callable[[BatchedCall], None] | None = None
    span: Any = None
    """The caller's, if it is traced."""

    def cancel(self, msg: Any | None = None) -> bool:
        cancelled = super().cancel(msg)
        if cancelled and self.on_cancel is not None:
            self.on_cancel(self)
        return cancelled


@dataclass(eq=False)
class _Group:
    """Calls that may share a batch."""

    key: Hashable
    state: State
    lane_owner: object
    waiting: OrderedDict[BatchedCall, float] = field(default_factory=OrderedDict)
    running: int = 0
    alarm: asyncio.TimerHandle | None = None


class Batcher:
    """The queue of one function, or of one object's method, on one loop. It ends when idle."""

    def __init__(self, batched: Batched, fn: Callable[..., Any], key: tuple[Any, int]) -> None:
        self._batched, self._fn, self._key = batched, fn, key
        self._loop: asyncio.AbstractEventLoop = key[0]
        self._groups: dict[Hashable, _Group] = {}
        self._due: OrderedDict[_Group, None] = OrderedDict()
        """The groups that may have a batch to give, in the order of their turns."""
        self._queued = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._dispatching = False
        self._loans = Loans()
        _batchers.add(self)

    def add(self, call: BatchedCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        batched, state = self._batched, capture()
        self._dispatch_soon()
        if self._queued >= batched.max_queue:
            raise Overloaded(f"{self._queued} calls are waiting for {batched._name}: retry later")
        others = argument_key((args, sorted(kwargs.items()))) if args or kwargs else None
        key = item_key(call.item), others, state.modes, state.placement and state.placement[0]
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _Group(key, state, lane_owner.get())
        call.others = args, kwargs
        group.waiting[call] = monotonic() + batched.max_wait
        call.on_cancel = lambda call: self._withdraw(group, call)
        self._queued += 1
        self._due[group] = None
        if batched.max_wait and len(group.waiting) == 1:
            self._wake_for(group)

    def _withdraw(self, group: _Group, call: BatchedCall) -> None:
        del group.waiting[call]
        self._queued -= 1
        self._due[group] = None
        self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        # Not at once: the calls of one turn of the loop belong together.
        if not self._dispatching:
            self._dispatching = True
            self._loop.call_soon(self._dispatch, context=contextvars.Context())

    def _wake_for(self, group: _Group) -> None:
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
        size = self._batched.max_size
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
            self._batched.batchers.pop(self._key, None)

    def _start(self, group: _Group, calls: list[BatchedCall]) -> None:
        # A batch belongs to no one caller: it has neither their variables nor their deadlines.
        variables = contextvars.Context()
        variables.run(lane_owner.set, group.lane_owner)
        task = start_task(self._run(calls), group.state, loop=self._loop, context=variables)
        wanted = len(calls)

        def one_fewer(_: BatchedCall) -> None:
            nonlocal wanted
            if not (wanted := wanted - 1):
                task.cancel()

        def ended(_: object) -> None:
            for call in calls:
                call.on_cancel = call.item = call.others = call.work = None
                call.cancel()
            self._tasks.remove(task)
            group.running -= 1
            self._due[group] = None
            self._dispatch()

        for call in calls:
            del group.waiting[call]
            call.on_cancel = one_fewer
        self._queued -= len(calls)
        group.running += 1
        self._tasks.add(task)
        task.add_done_callback(ended, context=variables)

    async def _run(self, calls: list[BatchedCall]) -> None:
        """Halve a failing batch until the error is left with the callers that cause it."""
        calls = [call for call in calls if not call.done()]
        if not calls:
            return
        try:
            values, on_device = await self._rows_for(calls)
        except Exception as error:
            if len(calls) == 1 or isinstance(error, BadResult | DeviceError):
                for call in calls:
                    call.fail(error)
                return
        else:
            for call, row in zip(calls, values, strict=True):
                if isinstance(row, Exception):
                    call.fail(row)
                elif on_device:
                    call.set_finished_result(row)
                else:
                    call.set_host_result(row)
            return
        await self._run(calls[: len(calls) // 2])
        await self._run(calls[len(calls) // 2 :])

    async def _rows_for(self, calls: list[BatchedCall]) -> tuple[Sequence[Any], bool]:
        """A row for each call, and whether they hold device memory."""
        try:
            with self._recorded(calls):
                result = await self._compute(calls)
                rows = await result
            large = rows.pinned_bytes > _COPY_ON_LOOP
            return await background(rows.finish) if large else rows.finish(), bool(result.devices)
        finally:
            self._loans.repay()

    def _recorded(self, calls: list[BatchedCall]) -> AbstractContextManager[None]:
        if API in modules and (recording := recorder()):
            return recording.batch(self._batched._name, [call.span for call in calls])
        return nullcontext()

    async def _compute(self, calls: list[BatchedCall]) -> Future[Rows]:
        for call in calls:
            if call.work is not None:
                call.work.hand_over(wait=True)
        batch = await self._stage([call.item for call in calls])
        batch_sizes[len(calls)] += 1

        def split(result: object) -> Rows:
            with neutral():
                return Rows(result, len(calls), self._batched._name)

        def in_its_turn(fn: Any, args: Any, kwargs: Any) -> Rows:
            rows = split(fn(*args, **kwargs))
            if rows.borrows():
                for event in capture_outcome(None, True, None).events.values():
                    _device.backend.synchronize(event)
                rows.finish()
            return rows

        # Either way, the rows are cut before the next batch can overwrite an output that is reused.
        if is_offloaded(self._fn):
            around.set(in_its_turn)
            offloaded: Future[Rows] = self._call(batch, calls)
            return offloaded
        await self._loans.repaid()
        rows = split(await self._loans.value_of(self._call(batch, calls)))
        if rows.borrows():
            self._loans.take()
        return ready(rows)

    def _call(self, batch: Any, calls: list[BatchedCall]) -> Any:
        # A caller that has gone may have changed its arguments since.
        args, kwargs = next((call for call in calls if not call.done()), calls[0]).others
        return self._fn(batch, *args, **kwargs)

    async def _stage(self, items: list[Any]) -> Any:
        first = items[0]
        on_host = type(first) is torch.Tensor and first.is_cpu and first.layout is torch.strided
        if on_host and first.nbytes * len(items) > _COPY_ON_LOOP:
            batch = await background(merge, items)
        else:
            with neutral():
                batch = merge(items)
        device = self._batched.device
        return batch if device is None else await to(batch, device).ordered()
