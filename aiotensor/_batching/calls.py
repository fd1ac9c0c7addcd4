"""What waits for a batch: a call, the group that it is in, and the function's options."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from itertools import chain, filterfalse, islice, zip_longest
from math import inf
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple, Protocol

from aiotensor._batching.collate import Form, Layout, round_up
from aiotensor._batching.graphs import Graphs
from aiotensor._errors import AiotensorError
from aiotensor._futures.device_value import DeviceValue
from aiotensor._futures.executors import SerialExecutor
from aiotensor._futures.future import Future
from aiotensor._futures.snapshots import Borrowed, Snapshot, snapshot
from aiotensor._futures.spin import Backoff
from aiotensor._futures.threads import executor_owner, serves_many
from aiotensor._futures.triage import Requester, priority
from aiotensor._futures.waiters import downstream
from aiotensor._state import State, hooked_loops

_LOWERED_FOR = 10.0
"""Seconds. Long beside a batch, so that trying the full size again costs next to nothing."""
_MOST_WARNINGS = 32
"""For one function. A cause may quote an error, and callers may provoke any number of those."""
_WOKEN, _WOKEN_BYTES = 32, 2 << 20
"""To take so many calls, or to copy so many bytes of items, takes about half a millisecond."""

_Base: Any = asyncio.Future

batch_sizes: Counter[int] = Counter()
"""How many batches of each size this process has run."""


@dataclass
class Options:
    """The arguments of `batched`, and what all of the function's batches have learned."""

    name: str
    generates: bool
    max_size: int
    max_wait: float
    max_queue: int
    device: Any
    pad: Any
    collate: Callable[[list[Any]], Any] | None
    cost: Callable[[Any], float] | None
    max_cost: float | None
    graphs: bool
    isolate: bool
    rows_on_host: bool = False
    """Of the last batch."""
    warned: set[str] = field(default_factory=set)
    size: int = field(init=False)
    budget: float = field(init=False)
    """The most items in a batch that starts now, and the most that it may cost."""
    lowered_until = 0.0
    """After running out of memory, by `monotonic`."""

    def __post_init__(self) -> None:
        self.restore()

    def restore(self) -> None:
        """Undo `lower`, if its time is up."""
        if monotonic() >= self.lowered_until:
            self.size, self.budget, self.lowered_until = self.max_size, self.max_cost or inf, 0.0

    def lower(self, count: int, cost: float) -> None:
        """The least batch that has run out of memory had so many items, of up to this cost."""
        half = -(-count // 2)
        if count == 1 or half * cost >= self.budget or (cost == 1 and half >= self.size):
            return  # It is the item's own fault, or no news.
        limit = f"have at most {half} items" if cost == 1 else f"cost at most {half * cost:g}"
        text = "%s ran out of memory: for %g s its batches %s"
        logging.getLogger("aiotensor").warning(text, self.name, _LOWERED_FOR, limit)
        self.size, self.budget = (half, self.budget) if cost == 1 else (self.size, half * cost)
        self.lowered_until = monotonic() + _LOWERED_FOR

    def filled(self, count: int) -> int:
        """The rows of a graph for `count` items: 1, 2, 4, and then as lengths are rounded."""
        rows = count if count <= 2 else 4 if count <= 4 else round_up(count)
        return max(min(rows, self.size), count)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self.warned and len(self.warned) < _MOST_WARNINGS:
            self.warned.add(topic)
            logging.getLogger("aiotensor").warning("%s %s", self.name, text)

    def warn_eager(self, cause: str) -> None:
        """The start of a cause stands for it: the rest may have sizes in it."""
        self.warn_once(cause[:40], f"runs with no CUDA graph: {cause}")


class Place(Protocol):
    """Where a call is: in a queue, or in a batch."""

    def withdraw(self, call: BatchedCall) -> None: ...


class BatchedCall(Future[Any]):
    """One caller's item, and its row. `Batcher.prepare` fills the slots. Few need the rest."""

    __slots__ = ("_client", "_cost", "_form", "_group", "_item", "_place", "_request")

    _producers_references = 2  # An OrderedDict holds each key twice.
    _item: Any
    """As it was at the call: the entries of a `_form`, or else a `Snapshot`. The function sees only
    copies, until a run that can't be repeated."""
    _form: Form | None
    _group: Group
    _place: Place | None
    _cost: float
    _request: Requester | None
    _client: int
    """Stands for the connection, or the task, that made the call."""
    _since = 0.0
    """When it was made, if anything will ask."""
    _private = False
    """Nobody else has ever held the item."""
    _shared: Sequence[Any] = ()
    """The objects in the item that are not copies."""
    _borrowed: Borrowed | None = None
    _work: DeviceValue | None = None
    """The device work behind the arguments."""
    _span: Any = None
    """The caller's, if it is traced."""

    __init__ = _Base.__init__  # It is always made on its running loop.

    def cancel(self, msg: Any | None = None) -> bool:
        cancelled = super().cancel(msg)
        if cancelled and self._place is not None:
            self._place.withdraw(self)
        return cancelled


class HostCall(BatchedCall):
    """A local call, in a runtime, of a function whose last rows were on the host.

    Its awaiter's streams need no restoring, and its row no handing over. So asyncio's C code does
    the awaiting, which is a tenth of what a call costs.
    """

    __slots__ = ()
    __await__ = __iter__ = _Base.__await__
    result, add_done_callback = _Base.result, _Base.add_done_callback

    def _set_finished_result(self, result: Any) -> None:
        """The row is on a device after all. Nothing has noted the streams of those who wait."""
        if hooks := hooked_loops.get(self.get_loop()):
            waiters = [each for each in downstream([self])[0] if isinstance(each, asyncio.Task)]
            placements = [hooks.switcher.state_of(task).placement for task in waiters]
            self._consumers = {stream for each in placements if each for stream in each[1]}
        self.__class__ = BatchedCall
        self._set_finished_result(result)


form_of, _is_behind = attrgetter("_form"), attrgetter("behind")


def answer(
    calls: Sequence[BatchedCall], rows: Iterable[Any], on_device: bool, item_bytes: int
) -> Iterator[int]:
    """Give each call its row or its error, and leave the filler rows. Yields how many are left.

    Each step answers as many as one turn of the loop should, since they hold it if they call again.
    """
    most = min(_WOKEN, _WOKEN_BYTES // (item_bytes or 1)) or 1
    pairs = zip(calls, rows, strict=False)
    for left in range(len(calls), 0, -most):
        for call, row in islice(pairs, most):
            if isinstance(row, Exception):
                call._fail(row)
            elif on_device:
                call._set_finished_result(row)
            else:
                call._set_host_result(row)
        yield max(left - most, 0)


def release(calls: Iterable[Any]) -> None:
    """Let go of all that calls needed before they ran: their callers may keep them for long."""
    for call in calls:
        if call._request or call._work or call._shared or call._before_start:
            call._request = call._borrowed = call._work = call._before_start = None
            call._shared = ()
        call._item = call._group = call._place = None


def still_wanted(calls: Sequence[BatchedCall]) -> list[BatchedCall]:
    """Those that may start now. One that has expired fails."""
    for call in calls:
        if call._before_start is not None and not call.done():
            try:
                call._before_start(call)
            except AiotensorError as error:
                call._fail(error)
    return [*filterfalse(_Base.done, calls)]


def copy_others(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Snapshot:
    """The arguments beside the item. Their arrays may be large, and are only borrowed."""
    if not (args or kwargs):
        return Snapshot(((), {}), [])
    return snapshot((args, kwargs), arrays=False, records=True)


class Returns:
    """Waiting for callers that come straight back, as decode steps do.

    Without that, those who arrive during a batch start the moment it ends, just ahead of its own
    callers, and the two halves take turns for ever. A wait that catches few counts as a miss, so
    traffic that arrives on its own schedule seldom pays for one.
    """

    _SHARE, _LONGEST = 0.5, 0.01
    """A wait lasts this share of the last batch's time, but so many seconds at most."""
    _TURNS = 6
    """And at least so many turns of the loop, which a result needs through `gather` and a task."""

    def __init__(self) -> None:
        self.arrivals = 0
        self._expected = self._from = self._turns = 0
        self._until = 0.0
        self._waiting = False
        self._backoff = Backoff()

    def expect(self, count: int, seconds: float) -> None:
        """A batch that took so long has answered `count` callers."""
        if not self._waiting:
            self._from = self._expected = self.arrivals
        self._expected = max(self._expected, self.arrivals) + count
        self._until = monotonic() + min(self._SHARE * seconds, self._LONGEST)
        self._turns = self._TURNS

    def delay(self) -> float | None:
        """For a batch that could start, but is not full: None, or how long it may yet wait."""
        if self.arrivals < self._expected:
            left = self._until - monotonic()
            if not self._waiting and left > -self._LONGEST:
                self._waiting = not self._backoff.skips()
            if self._waiting and (left > 0 or self._turns > 0):
                self._turns -= 1
                return left if self._turns < 0 else 0.0
        if self._waiting and 2 * (self.arrivals - self._from) < self._expected - self._from:
            self._backoff.missed()
        elif self._waiting:
            self._backoff.caught()
        self._expected, self._waiting = 0, False
        return None


class GroupKey(NamedTuple):
    """What calls must have in common to share a batch."""

    priority: int
    layout: Layout | None
    others: Hashable
    """Stands for the other arguments."""
    modes: Hashable
    device: int | None


class Alone:
    """As a key's `others`: equal to nothing else."""


class Group:
    """Calls that may share a batch. Connections take turns, so one's flood delays no other much."""

    running = _seen = 0
    due = False
    alarm: asyncio.TimerHandle | None = None
    device: int | None = None
    """Where its batches are copied for a graph."""
    graphs: Graphs | None = None
    offloaded: Callable[..., Any] | None = None
    """The function, if its batches are jobs on its thread."""
    executor: SerialExecutor | None = None
    blocking: Callable[..., Any]
    """With an `executor`: the function that runs there."""

    def __init__(self, key: GroupKey, state: State, others: Snapshot, returns: Returns) -> None:
        self.key, self.priority, self.layout, self.state = key, key.priority, key.layout, state
        self.kind = key[1:]
        """All that a graph depends on, beside its size."""
        self.variables = Context()
        """A batch belongs to no one caller: it has neither their variables nor their deadlines."""
        self.variables.run(executor_owner.set, executor_owner.get())
        self.variables.run(serves_many.set, True)
        self.variables.run(priority.set, key.priority)
        self.others = others
        """The other positional arguments and the keyword arguments: equal in all calls."""
        self.borrowed = Borrowed(others.shared)
        self.returns, self.count = returns, 0
        self._lanes: OrderedDict[Any, OrderedDict[BatchedCall, None]] = OrderedDict()
        """The waiting calls of each connection, and those of local callers."""

    def add(self, call: BatchedCall, source: object) -> None:
        """`source` is the call's connection, or None."""
        if (lane := self._lanes.get(source)) is None:
            lane = self._lanes[source] = OrderedDict()
        lane[call] = None
        self.count += 1
        self.returns.arrivals += 1

    def is_filling(self) -> bool:
        """Whether it has grown since this was last asked, and a connection in it has more."""
        seen, self._seen = self._seen, max(self._seen, self.count)
        return seen < self.count and any(map(_is_behind, filter(None, self._lanes)))

    def first(self, count: int) -> list[BatchedCall]:
        """Up to `count` calls, in the order of their turns."""
        if len(self._lanes) == 1:
            return [*islice(next(iter(self._lanes.values())), count)]
        lanes = [islice(lane, count) for lane in islice(self._lanes.values(), count)]
        return [*islice(filter(None, chain.from_iterable(zip_longest(*lanes))), count)]

    def remove(self, calls: Sequence[BatchedCall], served: bool = False) -> None:
        """A connection whose first call is `served` goes to the back."""
        lanes = self._lanes
        self.count -= len(calls)
        if served:
            self._seen = 0
        if not self.count:
            lanes.clear()
            return
        if len(lanes) == 1:
            deque(map(next(iter(lanes.values())).pop, calls), 0)
            return
        for call in calls:
            lane = lanes[source := call._request and call._request.callee]
            if served and next(iter(lane)) is call:
                lanes.move_to_end(source)
            del lane[call]
            if not lane:
                del lanes[source]
