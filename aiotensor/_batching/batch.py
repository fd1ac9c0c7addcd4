"""One batch: from its callers' items, through one run or several, to each caller's row.

Every run sees its inputs as they were at the calls, and no item whose caller has gone. The rows are
cut before the function can write to its result again.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context
from functools import partial
from math import prod
from operator import attrgetter
from typing import Any

import numpy
import torch

from aiotensor import _device
from aiotensor._batching.batch_order import BatchOrder
from aiotensor._batching.calls import (
    BatchedCall,
    Group,
    Options,
    answer,
    batch_sizes,
    copy_others,
    still_wanted,
)
from aiotensor._batching.collate import Layout, flatten
from aiotensor._batching.generators import Generation
from aiotensor._batching.isolation import OUT_OF_MEMORY, Isolation
from aiotensor._batching.output_guard import OutputGuard
from aiotensor._batching.replay import MOST_BYTES
from aiotensor._batching.rows import BadResult, Columns, Rows
from aiotensor._buffers.transfer import move, upload_at_once
from aiotensor._errors import AiotensorError, DeviceError
from aiotensor._futures.device_value import record_value
from aiotensor._futures.freshness import is_fresh
from aiotensor._futures.future import Future, ready, wrap
from aiotensor._futures.interop import is_pending
from aiotensor._futures.snapshots import AT_A_RUN, digest, snapshot
from aiotensor._futures.threads import JobFuture, background, submit
from aiotensor._futures.tracebacks import drop_frames
from aiotensor._futures.waiters import downstream
from aiotensor._internals.extents import require_elements
from aiotensor._state import default_modes, start_task
from aiotensor._telemetry.otel import API, modules, recorder
from aiotensor._tree import ATOMS, Tree

_MOST_MISSES = 8
"""A digest that gives up may have taken milliseconds. After so many, no more are tried."""


class _Stale(BaseException):
    """A caller went while the batch waited for its thread. No wrapper takes this for a failure."""


class Shared:
    """What the batches of one queue have in common."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.streams = 0
        """Those of a generator that are under way."""
        self.worked: Layout | None = None
        """Of the last batch that succeeded."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._orders: dict[int, BatchOrder] = {}
        self._guards: dict[asyncio.AbstractEventLoop, OutputGuard] = {}

    def order(self, priority: int) -> BatchOrder:
        return self._orders.get(priority) or self._orders.setdefault(priority, BatchOrder())

    def is_in_order(self) -> bool:
        """Whether a batch that starts now would overtake none."""
        return not any(order.behind for order in self._orders.values())

    def guard(self) -> OutputGuard:
        loop = asyncio.get_running_loop()
        return self._guards.get(loop) or self._guards.setdefault(loop, OutputGuard())

    def keep(self, task: asyncio.Task[None], streams: int = 0) -> None:
        """A loop holds its tasks only weakly."""

        def ended(_: object) -> None:
            self._tasks.remove(task)
            self.streams -= streams

        self._tasks.add(task)
        self.streams += streams
        task.add_done_callback(ended)

    def leave_loop(self) -> None:
        self._orders.clear()
        if not self.streams:
            self._guards.clear()


class Batch:
    """The runs of some calls that started together. It is cancelled when all of them are."""

    _task: asyncio.Task[None]
    _number: int

    def __init__(
        self, shared: Shared, fn: Callable[..., Any], group: Group, calls: list[BatchedCall]
    ) -> None:
        self._shared, self._options, self._fn, self._group = shared, shared.options, fn, group
        self._calls, self._wanted = calls, len(calls)
        self._guard, self._order = shared.guard(), shared.order(group.priority)
        self._error: Exception | None = None
        """Of the last run."""
        self._digests: dict[object, int | None] = {}
        """Of the objects that the first run shared with each call, and with the whole group."""
        self._too_large: list[tuple[int, float]] = []
        """For each run that ran out of memory: its items, and the cost of the dearest."""
        self._uncounted = 0
        """The size of the present run, until it has really started."""

    def start(self, variables: Context, ended: Callable[[bool], None]) -> None:
        """Run in a task with these variables. `ended` is told if a stranger cancelled that."""

        def end(task: asyncio.Task[None]) -> None:
            interrupted = bool(self._wanted and task.cancelled() and task.cancelling())
            self._order.leave(self._number)
            for call in self._calls:
                call._place = None
                call.cancel()
            ended(interrupted)

        for call in self._calls:
            call._place = self
        self._number, loop = self._order.join(), self._calls[0].get_loop()
        self._task = start_task(self._run(), self._group.state, loop=loop, context=variables)
        self._shared.keep(self._task)
        self._task.add_done_callback(end, context=variables)

    def withdraw(self, call: BatchedCall) -> None:
        self._wanted -= 1
        if not self._wanted:
            self._task.cancel()

    async def _run(self) -> None:
        if self._options.isolate:
            await Isolation(self._attempt, _fail, attrgetter("_client")).run(self._calls)
        elif (error := await self._attempt(self._calls)) is not None:
            _fail(self._calls, error)
        if self._too_large:
            self._options.lower(*min(self._too_large, key=prod))

    async def _attempt(self, calls: Sequence[BatchedCall]) -> Exception | None:
        layout, rounded = self._group.layout, True
        while calls := self._runnable(calls):
            forms: set[Any] = {call._form for call in calls}
            widths = layout.widths(forms, rounded) if layout else ()
            try:
                await self._answer(calls, widths)
            except _Stale:
                continue
            except Exception as error:
                self._note(error, calls)
                if len(calls) == 1 and rounded and self._may_be_too_long(forms, widths):
                    rounded = False
                    continue
                if len(calls) == 1:  # It ran on its item itself.
                    calls[0]._fail(self._explained())
                return self._error
            finally:
                self._guard.release()
            if layout is not None:
                self._shared.worked = layout
                layout.accepted.add(widths)
                if not rounded:
                    layout.limit_to(widths)
            break
        return None

    def _note(self, error: Exception, calls: Sequence[BatchedCall]) -> None:
        self._error = _true_cause(error)
        drop_frames(self._error)  # The next run may need their memory.
        if isinstance(error, OUT_OF_MEMORY):
            self._too_large.append((len(calls), max(call._cost for call in calls) or 1))
            if self._group.graphs is not None:
                self._group.graphs.drop()  # And that of the graphs.

    def _may_be_too_long(self, forms: set[Any], widths: tuple[int, ...]) -> bool:
        """Whether a lone item may have failed for its padding: a model may end at any length."""
        layout, fatal = self._group.layout, isinstance(self._error, BadResult | DeviceError)
        if layout is None or fatal or not self._options.isolate or widths in layout.accepted:
            return False
        return widths != layout.widths(forms, rounded=False)

    def _explained(self) -> Exception:
        """The last error, which was a lone item's, with how that item differs from good ones."""
        error, layout, worked = self._error, self._group.layout, self._shared.worked
        assert error is not None
        if layout and worked and layout is not worked and self._options.pad is not None:
            note = (
                f"This call ran alone, with {layout.describe()}. Others have {worked.describe()}."
            )
            with suppress(Exception):  # It may be frozen.
                if note not in getattr(error, "__notes__", ()):
                    error.add_note(note)
        return error

    def _runnable(self, calls: Sequence[BatchedCall]) -> list[BatchedCall]:
        """Fail those that have expired, and those whose inputs are no longer as they arrived."""
        group, calls = self._group, still_wanted(calls)
        if self._error is not None:
            intact = self._is_intact(group, group.borrowed.values)
            _fail((c for c in calls if not (intact and self._is_intact(c, c._shared))), self._error)
        else:
            checks = [(call._borrowed, [call]) for call in calls if call._borrowed is not None]
            for borrowed, owners in [*checks, (group.borrowed, calls)]:
                try:
                    borrowed.check(self._options.name)
                except AiotensorError as error:
                    _fail(owners, error)
        return [call for call in calls if not call.done()]

    def _is_intact(self, owner: object, shared: Sequence[Any]) -> bool:
        then = self._digests.get(owner)
        if shared and then is None:
            self._options.warn_once(
                "retry",
                f"failed, and a call was not tried again: it has a {type(shared[0]).__name__} that "
                "is too large or too opaque to tell whether the function changed it",
            )
        return not shared or (then is not None and then == digest(shared, AT_A_RUN))

    def _note_inputs(self, calls: Sequence[BatchedCall]) -> None:
        # Any other object beside the item is common to the calls, as it would be to calls in a row.
        shared: list[tuple[object, Sequence[Any]]] = [(self._group, self._group.borrowed.values)]
        shared += [(call, call._shared) for call in calls if call._shared]
        misses = 0
        for owner, objects in shared:
            if objects and misses < _MOST_MISSES:
                self._digests[owner] = digest(objects, AT_A_RUN)
                misses += self._digests[owner] is None

    async def _answer(self, calls: Sequence[BatchedCall], widths: tuple[int, ...]) -> None:
        self._uncounted = len(calls)
        with self._recorded(calls):
            result = await self._compute(calls, widths)
            rows = await result
        if rows.shares_objects:
            self._guard.hold()
        if rows.pinned_bytes > MOST_BYTES:
            await background(rows.copy_pinned)
        else:
            rows.copy_pinned()
        links = downstream(calls)[1] + 1 if rows.shares_objects else 0
        on_device = bool(result.devices)
        self._options.rows_on_host = not on_device
        layout = self._group.layout
        item_bytes = layout.host_bytes(1, widths) if layout else 0
        for left in answer(calls, rows.finish(), on_device, item_bytes):
            if left:
                await asyncio.sleep(0)
        for _ in range(links):  # Those objects stay as they are until the callers have seen them.
            await asyncio.sleep(0)

    def _count(self) -> None:
        """The present run has started. Any thread may say so."""
        size, self._uncounted = self._uncounted, 0
        if size:
            batch_sizes[size] += 1

    def _recorded(self, calls: Sequence[BatchedCall]) -> AbstractContextManager[None]:
        if API in modules and (recording := recorder()):
            return recording.batch(self._options.name, [call._span for call in calls])
        return nullcontext()

    async def _compute(self, calls: Sequence[BatchedCall], widths: tuple[int, ...]) -> Future[Rows]:
        """Cut the rows before the function's next run can overwrite an output that it reuses."""
        options, group, order, number = self._options, self._group, self._order, self._number
        for call in calls:
            if call._work is not None:
                call._work.hand_over(wait=True)
        count = len(calls) if group.graphs is None else options.filled(len(calls))
        batch = await self._stage(calls, count, widths)
        await order.wait(number)
        if group.executor is None:
            await self._guard.released()
        args, kwargs = copy_others(*group.others.value).value
        if self._error is None and options.isolate and (len(calls) > 1 or widths):
            self._note_inputs(calls)
        own = [each for call in calls for each in call._shared]
        replies = all(call._private for call in calls)

        def check(_: object) -> None:
            """On the function's thread, just before it would start."""
            try:
                for call in calls:
                    if (before_start := call._before_start) is not None:
                        before_start(call)
                if order.may_start(number) and not any(map(BatchedCall.done, calls)):
                    self._count()
                    return
            except AiotensorError:
                pass
            order.behind.add(number)
            raise _Stale

        def cut(box: list[Any], fresh: bool) -> Rows:
            with default_modes():
                return Rows(box.pop(), count, options.name, fresh, own, replies)

        def cut_in_turn(box: list[Any], fresh: bool) -> bool:
            box.append(rows := cut(box, fresh))
            if rows.borrows():
                for event in record_value(None, True, None).events.values():
                    _device.backend.synchronize(event)
                rows.copy_pinned()
            return not rows.shares_objects

        if any(map(BatchedCall.done, calls)):  # It went while the batch was staged.
            raise _Stale
        order.queued(number)
        if group.executor is not None:
            if replayed := self._replay_now(batch, count, widths):
                self._count()
                return ready(cut([replayed], True))
            run = partial(self._call, group.blocking, batch, count, widths, args, kwargs)
            offloaded: Future[Rows] = submit(group.executor, run, cut_in_turn)
            offloaded._before_start = check
            return offloaded

        # A wrapper will have run when its job starts. It can run again only on copies.
        copies = len(calls) > 1 or group.layout or type(calls[0]._item.value) in ATOMS
        repeatable, staged = copies and not (own or group.borrowed.values), id(batch)

        def check_before_start(future: object) -> None:
            if repeatable and isinstance(future, JobFuture) and staged in future._arguments:
                future._before_start = check
            else:
                self._count()

        try:
            box = [self._call(self._fn, batch, count, widths, args, kwargs)]
            del batch
            if options.generates:
                self._count()
                return ready(await self._generate(box.pop(), calls))
            if inspect.iscoroutine(box[0]):
                box[0] = await self._guard.stepped(box[0], check_before_start)
            if is_pending(box[0]):
                check_before_start(source := wrap(box.pop()))
                box.append(await source.ordered())
                rows = cut(box, isinstance(source, JobFuture) and source._fresh)
            else:
                rows = cut(box, is_fresh(box))
        except Exception:
            self._count()
            raise
        self._count()
        if rows.borrows() or rows.shares_objects:
            self._guard.hold()
        return ready(rows)

    def _replay_now(self, batch: Any, count: int, widths: tuple[int, ...]) -> Columns | None:
        """The result from a graph, on the loop, if the function's thread has nothing before it."""
        group = self._group
        if group.graphs is None or group.executor is None or group.device is None or not widths:
            return None
        if not group.graphs.lock.acquire(blocking=False):
            return None
        try:
            if not group.executor.lend_turn(_device.backend.current_stream(group.device)):
                return None
            flatten(batch, inputs := list[Any]())
            size = group.kind, count, widths
            replayed = group.graphs.replay(group.blocking, size, inputs, count, group.others.shared)
        finally:
            group.graphs.lock.release()
        return replayed

    def _call(
        self,
        fn: Callable[..., Any],
        batch: Any,
        count: int,
        widths: tuple[int, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Call the function where it runs. `collate` runs there too, since it may be slow."""
        collate, graphs = self._options.collate, self._group.graphs
        if collate is not None:
            batch = collate(batch)
            if (device := self._destination()) is not None:
                batch = _moved(batch, device)
        if graphs is None:
            return fn(batch, *args, **kwargs)
        size, shared = (self._group.kind, count, widths), self._group.others.shared
        return graphs.run(fn, lambda batch: fn(batch, *args, **kwargs), size, batch, shared)

    async def _generate(self, generator: Any, calls: Sequence[BatchedCall]) -> Rows:
        generation = Generation(generator, len(calls), self._options.name, self._guard)
        self._shared.keep(generation.task, len(calls))
        feeds = await generation.begun()
        for call, feed in zip(calls, feeds, strict=True):
            call.add_done_callback(feed.close_if_unclaimed)
        return Rows(Columns([], lambda _: feeds), len(calls), self._options.name)

    def _destination(self) -> torch.device | None:
        backend, index = _device.backend, self._group.device
        if index is None and self._options.device is not None:
            index = backend.index(self._options.device)
            return torch.device("cpu") if index is None else backend.device(index)
        return None if index is None else backend.device(index)

    async def _stage(self, calls: Sequence[BatchedCall], count: int, widths: Sequence[int]) -> Any:
        """The function's batch, or `collate`'s list. Filler rows are copies of the first."""
        rows, layout = [*calls, *[calls[0]] * (count - len(calls))], self._group.layout
        merge: Callable[[], Any]
        if layout is not None:
            nbytes = layout.host_bytes(count, widths)
            merge = partial(layout.stack, [call._item for call in rows], widths)
        elif len(calls) > 1 and (self._options.isolate or count > len(calls)):
            nbytes = sum(map(_host_bytes, calls))
            merge = partial(_copies, rows, [call._item.value for call in rows])
        else:
            nbytes, merge = 0, [call._item.value for call in rows].copy
        if nbytes > MOST_BYTES:
            batch = await background(merge)
        else:
            with default_modes():
                batch = merge()
        if self._options.collate is not None or (device := self._destination()) is None:
            return batch
        return await move(batch, device, private=layout is not None).ordered()


def _moved(batch: Any, device: torch.device) -> Any:
    tree, index = Tree(batch), _device.backend.index(device)
    for leaf in tree.leaves:
        require_elements(leaf)
    with default_modes():
        return tree.rebuild(
            {
                id(each): each.to(device) if index is None else upload_at_once(each, index)
                for each in tree.leaves
                if each.device != device
            }
        )


def _copies(calls: list[BatchedCall], items: list[Any]) -> list[Any]:
    """Copies of items. One that is private was not looked into at its call, and is now."""
    if ATOMS.issuperset(map(type, items)):
        return items
    copies = []
    for call, item in zip(calls, items, strict=True):
        copied = snapshot(item, records=call._private)
        if call._private:
            call._shared = copied.shared
        copies.append(copied.value)
    return copies


def _host_bytes(call: BatchedCall) -> int:
    item = call._item.value
    return int(item.nbytes if type(item) is numpy.ndarray else call._item.nbytes)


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
