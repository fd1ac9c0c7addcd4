"""One batch: from its callers' items, through one run or several, to each caller's row.

Every run sees its inputs as they were at the calls, and no item whose caller has gone. The rows are
cut before the function can write to its result again.
"""

from __future__ import annotations

import asyncio
import inspect
import itertools
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Any

import numpy
import torch

from aiotensor import _device
from aiotensor._batching.isolation import Isolation
from aiotensor._batching.output_guard import OutputGuard
from aiotensor._batching.rows import Rows, listed, stacked
from aiotensor._buffers.transfer import move
from aiotensor._errors import AiotensorError, DeviceError
from aiotensor._futures.device_value import DeviceValue, record_value
from aiotensor._futures.freshness import is_fresh
from aiotensor._futures.future import Future, ready, wrap
from aiotensor._futures.interop import is_pending
from aiotensor._futures.snapshots import AT_A_RUN, Borrowed, Snapshot, digest, snapshot
from aiotensor._futures.threads import JobFuture, background, is_offloaded
from aiotensor._futures.tracebacks import drop_frames
from aiotensor._futures.waiters import downstream
from aiotensor._futures.wrapper import call_directly
from aiotensor._state import State, default_modes
from aiotensor._telemetry.otel import API, modules, recorder
from aiotensor._tree import ATOMS

_COPY_ON_LOOP = 1 << 20
"""Bytes that are copied in less time than waking a thread takes."""

_MOST_MISSES = 8
"""A digest that gives up may have taken milliseconds. After so many, no more are tried."""

batch_sizes: Counter[int] = Counter()
"""How many batches of each size this process has run."""


_LOWERED_FOR = 10.0
"""Seconds. Long beside a batch, so that trying the full size again costs next to nothing."""


@dataclass
class Options:
    """The arguments of `batched`, and what all of the function's batches have learned."""

    name: str
    max_size: int
    max_wait: float
    max_queue: int
    device: Any
    warned_of_no_retry: bool = False
    _lowered: tuple[int, float] = (0, 0.0)

    @property
    def size(self) -> int:
        """The most items in a batch that starts now."""
        size, until = self._lowered
        return size if size and monotonic() < until else self.max_size

    def lower_size(self, size: int) -> None:
        """A batch has run out of memory, and one of `size` has not."""
        if size < self.size:
            text = "%s ran out of memory: for %g s its batches have at most %d items"
            logging.getLogger("aiotensor").warning(text, self.name, _LOWERED_FOR, size)
            self._lowered = size, monotonic() + _LOWERED_FOR


class BatchedCall(Future[Any]):
    """One caller's item, and its row."""

    _producers_references = 2  # An OrderedDict holds each key twice.
    _item: Snapshot
    """As it was at the call. The function sees only copies, until a run that can't be repeated."""
    _flat = False
    """The item is in one of its batcher's buffers."""
    _client = 0
    """Stands for the connection, or the task, that made the call."""
    _private = False
    """Nobody else has ever held the item."""
    _borrowed: Borrowed | None = None
    _work: DeviceValue | None = None
    """The device work behind the arguments."""
    _on_cancel: Callable[[BatchedCall], None] | None = None
    _span: Any = None
    """The caller's, if it is traced."""

    def cancel(self, msg: Any | None = None) -> bool:
        cancelled = super().cancel(msg)
        if cancelled and self._on_cancel is not None:
            self._on_cancel(self)
        return cancelled


@dataclass(eq=False)
class Group:
    """Calls that may share a batch."""

    key: Hashable
    state: State
    executor_owner: object
    shape: torch.Size | None
    """Of each item, if they are tensors."""
    others: Snapshot
    """The other positional arguments and the keyword arguments, which are equal in all calls."""
    borrowed: Borrowed
    waiting: OrderedDict[BatchedCall, float] = field(default_factory=OrderedDict)
    running: int = 0
    alarm: asyncio.TimerHandle | None = None


def copy_others(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Snapshot:
    """The arguments beside the item. Their arrays may be large, and are only borrowed."""
    if not (args or kwargs):
        return Snapshot(((), {}), [])
    return snapshot((args, kwargs), arrays=False, records=True)


class _Stale(BaseException):
    """A caller went while the batch waited for its thread. No wrapper takes this for a failure."""


class BatchOrder:
    """Keeps one function's batches in order, although one is slow to stage or starts over.

    One that starts over goes to the back of its thread's queue. So the younger ones that are
    queued there must start over too, when their turn comes.
    """

    def __init__(self) -> None:
        self.behind: set[int] = set()
        """The numbers of the batches whose function is yet to be called. Any thread may add one."""
        self._too_early: dict[int, bool] = {}
        """For each running batch: whether an older one has been queued behind it."""
        self._numbers = itertools.count()
        self._moved = asyncio.Event()

    def join(self) -> int:
        self.behind.add(number := next(self._numbers))
        self._too_early[number] = False
        return number

    def _is_first(self, number: int) -> bool:
        return min([number, *self.behind]) == number

    def may_start(self, number: int) -> bool:
        """On the worker thread. It reads in the opposite order to that in which `queued` writes."""
        return self._is_first(number) and not self._too_early.get(number)

    async def wait(self, number: int) -> None:
        while not self._is_first(number):
            self._moved.clear()
            await self._moved.wait()

    def queued(self, number: int) -> None:
        """Its function is called now, which may put it in a thread's queue."""
        self._too_early[number] = False
        if number in self.behind:
            self._too_early.update({other: True for other in self._too_early if other > number})
        self.behind.discard(number)
        self._moved.set()

    def leave(self, number: int) -> None:
        del self._too_early[number]
        self.behind.discard(number)
        self._moved.set()


class Batch:
    """The runs of some calls that started together."""

    def __init__(
        self,
        options: Options,
        fn: Callable[..., Any],
        guard: OutputGuard,
        order: BatchOrder,
        group: Group,
    ) -> None:
        self._options, self._fn, self._guard, self._group = options, fn, guard, group
        self._order = order
        self._error: Exception | None = None
        """Of the last run."""
        self._digests: dict[object, int | None] = {}
        """Of the objects that the first run shared with each call, and with the whole group."""

    async def run(self, calls: list[BatchedCall]) -> None:
        isolation = Isolation(self._attempt, _fail, attrgetter("_client"))
        self._number = self._order.join()
        try:
            await isolation.run(calls)
        finally:
            self._order.leave(self._number)
        if isolation.ran_out_of_memory and isolation.largest_success:
            self._options.lower_size(isolation.largest_success)

    async def _attempt(self, calls: Sequence[BatchedCall]) -> Exception | None:
        while calls := self._runnable(calls):
            try:
                await self._answer(calls)
            except _Stale:
                continue
            except Exception as error:
                self._error = _true_cause(error)
                drop_frames(self._error)  # The next run may need their memory.
                if len(calls) == 1:  # It ran on its item itself.
                    calls[0]._fail(self._error)
                return self._error
            finally:
                self._guard.release()
            break
        return None

    def _runnable(self, calls: Sequence[BatchedCall]) -> list[BatchedCall]:
        """Fail those that have expired, and those whose inputs are no longer as they arrived."""
        group = self._group
        for call in calls:
            try:
                if not call.done():
                    if call._before_start is not None:
                        call._before_start(call)
                    if self._error is None and call._borrowed is not None:
                        call._borrowed.check(self._options.name)
            except AiotensorError as error:
                call._fail(error)
        if self._error is not None:
            intact = self._is_intact(group, group.borrowed.values)
            _fail(
                (c for c in calls if not (intact and self._is_intact(c, c._item.shared))),
                self._error,
            )
        elif group.others.shared:
            try:
                group.borrowed.check(self._options.name)
            except AiotensorError as error:
                _fail(calls, error)
        return [call for call in calls if not call.done()]

    def _is_intact(self, owner: object, shared: list[Any]) -> bool:
        then = self._digests.get(owner)
        if shared and then is None and not self._options.warned_of_no_retry:
            self._options.warned_of_no_retry = True
            logging.getLogger("aiotensor").warning(
                "%s failed, and a call was not tried again: it has a %s that is too large or too "
                "opaque to tell whether the function changed it",
                self._options.name,
                type(shared[0]).__name__,
            )
        return not shared or (then is not None and then == digest(shared, AT_A_RUN))

    def _note_inputs(self, calls: Sequence[BatchedCall]) -> None:
        # Any other object beside the item is common to the calls, as it would be to calls in a row.
        shared: list[tuple[object, list[Any]]] = [(self._group, self._group.borrowed.values)]
        shared += [(call, call._item.shared) for call in calls if call._item.shared]
        misses = 0
        for owner, objects in shared:
            if objects and misses < _MOST_MISSES:
                self._digests[owner] = digest(objects, AT_A_RUN)
                misses += self._digests[owner] is None

    async def _answer(self, calls: Sequence[BatchedCall]) -> None:
        with self._recorded(calls):
            result = await self._compute(calls)
            rows = await result
        if rows.shares_objects:
            self._guard.hold()
        large = rows.pinned_bytes > _COPY_ON_LOOP
        values = await background(rows.finish) if large else rows.finish()
        links = downstream(calls)[1] + 1 if rows.shares_objects else 0
        on_device = bool(result.devices)
        for call, row in zip(calls, values, strict=True):
            if isinstance(row, Exception):
                call._fail(row)
            elif on_device:
                call._set_finished_result(row)
            else:
                call._set_host_result(row)
        for _ in range(links):  # Those objects stay as they are until the callers have seen them.
            await asyncio.sleep(0)

    def _recorded(self, calls: Sequence[BatchedCall]) -> AbstractContextManager[None]:
        if API in modules and (recording := recorder()):
            return recording.batch(self._options.name, [call._span for call in calls])
        return nullcontext()

    async def _compute(self, calls: Sequence[BatchedCall]) -> Future[Rows]:
        """Cut the rows before the function's next run can overwrite an output that it reuses."""
        for call in calls:
            if call._work is not None:
                call._work.hand_over(wait=True)
        batch = await self._stage(calls)
        direct, order, number = is_offloaded(self._fn), self._order, self._number
        await order.wait(number)
        if not direct:
            await self._guard.released()
        args, kwargs = copy_others(*self._group.others.value).value
        if len(calls) > 1 and self._error is None:
            self._note_inputs(calls)
        own = [each for call in calls for each in call._item.shared]
        staged, first = id(batch), calls[0]._item.value

        def still_wanted(_: object) -> None:
            try:
                for call in calls:
                    if (before_start := call._before_start) is not None:
                        before_start(call)
                if order.may_start(number) and not any(map(BatchedCall.done, calls)):
                    return
            except AiotensorError:
                pass
            order.behind.add(number)
            raise _Stale

        def check_before_start(future: object) -> None:
            # A wrapper has run by now. It can run again only on inputs that are all copies.
            copies = len(calls) > 1 or self._group.shape is not None or type(first) in ATOMS
            repeatable = direct or (copies and not (own or self._group.borrowed.values))
            if repeatable and isinstance(future, JobFuture) and staged in future._arguments:
                future._before_start = still_wanted

        def cut(box: list[Any], fresh: bool) -> Rows:
            with default_modes():
                return Rows(box.pop(), len(calls), self._options.name, fresh, own)

        def cut_in_turn(box: list[Any], fresh: bool) -> bool:
            box.append(rows := cut(box, fresh))
            if rows.borrows():
                for event in record_value(None, True, None).events.values():
                    _device.backend.synchronize(event)
                rows.finish()
            return not rows.shares_objects

        if any(map(BatchedCall.done, calls)):  # It went while the batch was staged.
            raise _Stale
        order.queued(number)
        batch_sizes[len(calls)] += 1
        if direct:
            offloaded: Future[Rows] = call_directly(self._fn, (batch, *args), kwargs, cut_in_turn)
            check_before_start(offloaded)
            return offloaded
        box = [self._fn(batch, *args, **kwargs)]
        if inspect.iscoroutine(box[0]):
            box[0] = await self._guard.stepped(box[0], check_before_start)
        del batch
        if is_pending(box[0]):
            check_before_start(source := wrap(box.pop()))
            box.append(await source.ordered())
            rows = cut(box, isinstance(source, JobFuture) and source._fresh)
        else:
            rows = cut(box, is_fresh(box))
        if rows.borrows() or rows.shares_objects:
            self._guard.hold()
        return ready(rows)

    async def _stage(self, calls: Sequence[BatchedCall]) -> Any:
        items = [call._item.value for call in calls]
        first, shape = items[0], self._group.shape
        merge: Callable[[], Any]
        if shape is not None:
            on_host = type(first) is torch.Tensor and first.is_cpu and first.layout is torch.strided
            nbytes = first.nbytes * len(items) if on_host else 0
            merge = partial(stacked, items, shape)
        elif len(calls) > 1 and not ATOMS.issuperset(map(type, items)):
            nbytes = sum(map(_host_bytes, calls))
            merge = partial(
                listed, [call._item for call in calls], [call._private for call in calls]
            )
        else:
            nbytes, merge = 0, items.copy
        if nbytes > _COPY_ON_LOOP:
            batch = await background(merge)
        else:
            with default_modes():
                batch = merge()
        device = self._options.device
        if device is None:
            return batch
        return await move(batch, device, private=isinstance(batch, torch.Tensor)).ordered()


def _host_bytes(call: BatchedCall) -> int:
    item = call._item.value
    return item.nbytes if type(item) is numpy.ndarray else call._item.nbytes


def _fail(calls: Iterable[BatchedCall], error: Exception) -> None:
    for call in calls:
        call._fail(error)


def _true_cause(error: Exception) -> Exception:
    """torch reports a device's fault as any other error, and no smaller batch would cure it."""
    try:
        if isinstance(error, RuntimeError):
            _device.backend.check()
    except DeviceError as fault:
        return fault
    return error
