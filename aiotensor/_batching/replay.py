"""A batch of host items whose size has a graph: the shortest way, all on the loop.

It has no task and no thread. Small items are packed into pinned memory, and large ones are there
already. The copies in, the graph and the copies out are enqueued. All that can wait is then done
while the device works: the graph's weights are checked, and the rows are made, empty. When the
poller calls back, only their bytes are left to fill in. Whatever is unusual about a batch sends it
the general way, through `Batch`.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from io import BytesIO
from itertools import repeat
from math import inf
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from aiotensor import _device
from aiotensor._batching.calls import (
    BatchedCall,
    Group,
    Options,
    answer,
    batch_sizes,
    form_of,
    still_wanted,
)
from aiotensor._batching.capture import Graph
from aiotensor._batching.collate import Layout, is_small, pack
from aiotensor._batching.rows import as_replies, is_one_column, unbind
from aiotensor._batching.spare import is_pinned_copy
from aiotensor._device import Stream
from aiotensor._errors import DeviceError
from aiotensor._futures.poller import poller_of
from aiotensor._internals.address_space import bytes_of
from aiotensor._state import default_modes

MOST_BYTES = 1 << 20
"""That are copied on the loop, in or out: that takes less time than waking a thread."""

_item, _is_private, _size = attrgetter("_item"), attrgetter("_private"), itemgetter(1)


class Staging:
    """Pinned memory for one batch at a time: `MOST_BYTES` in, and as many out."""

    def __init__(self) -> None:
        with default_modes(), _device.backend.capture_safe():
            self.memory = _device.backend.pinned(2 * MOST_BYTES)
        self.view = bytes_of(self.memory)


class Replay:
    """Made by `launch`. The poller keeps it, and so all the memory that it uses, until it ends."""

    fired: Callable[[Iterator[bool]], None] | None = None
    """When its work is done, at a later turn of the loop: is given its `_answers`."""
    _calls: Sequence[BatchedCall] = ()
    _replies = False
    """Its rows will only be sent to remote callers, so they are encoded and never made."""
    _sources: object = None
    """What its uploads read, beside its staging."""

    def __init__(self, graph: Graph, spare: list[Staging]) -> None:
        self._graph, self._spare = graph, spare
        self._staging = spare.pop() if spare else Staging()
        self._columns: list[Sequence[Any]] = []
        self._buffers: list[bytearray] = []
        """The memory of the rows on the host, in the order in which their bytes arrive."""

    def upload_small(self, layout: Layout, items: list[Any], stream: Stream) -> None:
        graph, staging, end = self._graph, self._staging, 0
        for entries, column, (start, size) in zip(zip(*items), layout.columns, graph.places):  # noqa: B905
            pack(entries, column.filler, size, staging.view, start)
            end = start + size * len(entries)
        _device.backend.copy_bytes(graph.memory, 0, staging.memory, 0, end, stream)

    def upload_large(self, layout: Layout, items: list[Any], stream: Stream) -> None:
        """They gather on the device, by a stream of their own, while the batch before runs."""
        backend, graph, staging, at = _device.backend, self._graph, self._staging, 0
        nbytes, side = graph.memory.nbytes, backend.copy_stream(stream[1])
        with default_modes(), backend.capture_safe(), backend.placed(side):
            gathered = backend.empty(nbytes, stream[1])
        self._sources = items, gathered
        try:
            for entries, column, (start, size) in zip(zip(*items), layout.columns, graph.places):  # noqa: B905
                if type(entries[0]) is bytes:
                    pack(entries, column.filler, size, staging.view, at)
                    first, at = at, at + size * len(entries)
                    backend.copy_bytes(gathered, start, staging.memory, first, at, side)
                else:
                    for row, entry in enumerate(entries):
                        backend.copy_bytes(gathered, start + row * size, entry, 0, size, side)
        finally:
            backend.order(stream, side)
        backend.copy_bytes(graph.memory, 0, gathered, 0, nbytes, stream)

    def enqueue(self, group: Group, count: int, stream: Stream) -> None:
        graph, at = self._graph, MOST_BYTES
        graph.launch(stream)
        for output, size in zip(graph.outputs, graph.row_bytes):  # noqa: B905
            if size:
                _device.backend.copy_bytes(
                    self._staging.memory, at, output, 0, count * size, stream
                )
                self._columns.append(())
                at += count * size
            else:
                with group.state.entered(), default_modes():
                    self._columns.append(unbind(output[:count]))

    def prepare_rows(self, calls: Sequence[BatchedCall]) -> None:
        graph = self._graph
        self._replies = all(map(_is_private, calls)) and graph.encodes
        with default_modes():
            for index, size in enumerate(() if self._replies else graph.row_bytes):
                if size:
                    output = graph.outputs[index]
                    self._buffers += (buffers := [*map(bytearray, repeat(size, len(calls)))])
                    rows = map(partial(torch.frombuffer, dtype=output.dtype), buffers)
                    if output.dim() != 2:
                        rows = map(Tensor.view, rows, repeat(output.shape[1:]))
                    self._columns[index] = [*rows]
        self._calls = calls
        self._arrived = self._staging.view[MOST_BYTES:][: len(calls) * sum(graph.row_bytes)]

    def cancelled(self) -> bool:
        """Whether all its callers have gone, so that a kernel which runs on counts as stuck."""
        return bool(self._calls) and all(call.cancelled() for call in self._calls)

    def _event_fired(self, fault: DeviceError | None) -> None:
        if self.fired is not None:
            self.fired(self._answers(fault))

    def _answers(self, fault: DeviceError | None) -> Iterator[bool]:
        """Each step answers as many calls as one turn of the loop should."""
        graph, calls, columns = self._graph, self._calls, self._columns
        try:
            if fault is not None:
                raise fault
            if self._replies:
                columns[0] = as_replies(graph.outputs[0], self._arrived)
            else:
                deque(map(BytesIO(self._arrived).readinto, self._buffers), 0)
            if is_one_column(graph.build):
                rows = columns[0]
            else:
                with default_modes():
                    rows = graph.build(columns)
        except Exception as error:
            for call in calls:
                call._fail(error)
            return
        finally:
            self._spare.append(self._staging)
        for _ in answer(calls, rows, not all(graph.row_bytes), sum(map(_size, graph.places))):
            yield True


def _packed_bytes(graph: Graph, layout: Layout, items: list[Any]) -> float:
    """Of the small tensors of some items. Infinite unless the others are ready to be uploaded."""
    total = 0
    for entries, column, (_, size) in zip(zip(*items), layout.columns, graph.places):  # noqa: B905
        if all(type(entry) is bytes for entry in entries):
            total += size * len(graph.inputs[0])
        elif column.filler or not all(map(is_pinned_copy, entries)):
            return inf
    return total


def launch(
    calls: list[BatchedCall], group: Group, options: Options, spare: list[Staging]
) -> Replay | None:
    """Start a batch this way, if it can be."""
    graphs, layout, executor, device = group.graphs, group.layout, group.executor, group.device
    placement = group.state.placement
    if graphs is None or layout is None or executor is None or device is None or not placement:
        return None
    if group.others.shared or not layout.on_host:
        return None
    for call in calls:
        call._place = None
    if not (calls := still_wanted(calls)):
        return None
    forms: set[Any] = {*map(form_of, calls)}
    items, small = [*map(_item, calls)], all(map(is_small, forms))
    rows, stream = options.filled(len(calls)), placement[1][device]
    if not graphs.lock.acquire(False):
        return None
    try:
        if (found := graphs.find((group.kind, rows, layout.widths(forms)))) is None:
            return None
        graph = found[0]
        packed = graph.memory.nbytes if small else _packed_bytes(graph, layout, items)
        if max(packed, rows * sum(graph.row_bytes)) > MOST_BYTES or not executor.lend_turn(stream):
            return None
        replay = Replay(graph, spare)
        graphs.order(stream)
        try:
            upload = replay.upload_small if small else replay.upload_large
            upload(layout, items + items[:1] * (rows - len(items)), stream)
            replay.enqueue(group, len(calls), stream)
        finally:
            poller_of(calls[0].get_loop()).watch(stream, _device.backend.record(stream), replay)
        # A graph writes only to its pool, so a stale one has done no harm.
        if not graphs.are_current(group.blocking):
            return None
        replay.prepare_rows(calls)
    except Exception:  # The general way meets it again, and says why.
        return None
    finally:
        graphs.lock.release()
    batch_sizes[len(calls)] += 1
    return replay
