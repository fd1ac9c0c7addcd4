"""A batch of small host items whose size has a graph: the shortest way, all on the loop.

It has no task and no thread. Its bytes go into pinned memory, and a copy in, the graph and the
copies out are enqueued. All that can wait is then done while the device works: the graph's weights
are checked, and the rows are made, empty. When the poller calls back, only their bytes are left to
fill in. Whatever is unusual about a batch sends it the general way, through `Batch`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from aiotensor import _device
from aiotensor._batching.calls import BatchedCall, Group, Options, batch_sizes
from aiotensor._batching.capture import Graph
from aiotensor._batching.rows import as_replies, is_one_column, unbind
from aiotensor._codec import has_small_rows
from aiotensor._device import Stream
from aiotensor._errors import DeviceError
from aiotensor._futures.poller import poller_of
from aiotensor._internals.address_space import bytes_of
from aiotensor._state import default_modes

MOST_BYTES = 1 << 20
"""That are copied on the loop, in or out: that takes less time than waking a thread."""


class Staging:
    """Pinned memory for one batch at a time: `MOST_BYTES` in, and as many out."""

    def __init__(self) -> None:
        with default_modes(), _device.backend.capture_safe():
            self.memory = _device.backend.pinned(2 * MOST_BYTES)
        self.view = bytes_of(self.memory)


class _Plan(NamedTuple):
    """What every replay of one graph needs, without asking torch."""

    starts: list[int]
    """Of each input, in the graph's memory."""
    nbytes: int
    row_bytes: list[int]
    """For each output that goes to the host; 0 for the others."""
    fits: bool
    encodes: bool
    """The result is one tensor on the host, whose rows `as_replies` takes."""


_plans: WeakKeyDictionary[Graph, _Plan] = WeakKeyDictionary()


def _plan_of(graph: Graph) -> _Plan:
    starts = [int(each.storage_offset()) * each.itemsize for each in graph.inputs]
    downloads = [
        each.nbytes * down for each, down in zip(graph.outputs, graph.on_host, strict=True)
    ]
    row_bytes = [size // len(graph.inputs[0]) for size in downloads]
    fits = max(graph.memory.nbytes, sum(downloads)) <= MOST_BYTES
    encodes = is_one_column(graph.build) and graph.on_host[0] and has_small_rows(graph.outputs[0])
    return _plans.setdefault(
        graph, _Plan(starts, starts[-1] + graph.inputs[-1].nbytes, row_bytes, fits, encodes)
    )


class Replay:
    """Made by `launch`. The poller keeps it, and so its graph and its staging, until it ends."""

    fired: Callable[[Callable[[], None]], None] | None = None
    """When its work is done, at a later turn of the loop: is given what answers its calls."""
    _replies = False
    """Its rows will only be sent to remote callers, so they are encoded and never made."""

    def __init__(self, graph: Graph, plan: _Plan, spare: list[Staging]) -> None:
        self._graph, self._plan, self._spare = graph, plan, spare
        self._staging = spare.pop() if spare else Staging()
        self._calls: Sequence[BatchedCall] = ()
        self._columns: list[Sequence[Any]] = []
        self._buffers: list[bytearray] = []
        """The memory of the rows on the host, in the order in which their bytes arrive."""

    def enqueue(self, group: Group, packed: list[bytes], count: int, stream: Stream) -> None:
        graph, plan, staging = self._graph, self._plan, self._staging
        for start, data in zip(plan.starts, packed, strict=True):
            staging.view[start : start + len(data)] = data
        copy_bytes, at = _device.backend.copy_bytes, MOST_BYTES
        copy_bytes(graph.memory, 0, staging.memory, 0, plan.nbytes, stream)
        graph.launch(stream)
        for output, size in zip(graph.outputs, plan.row_bytes, strict=True):
            if size:
                copy_bytes(staging.memory, at, output, 0, count * size, stream)
                self._columns.append(())
                at += count * size
            else:
                with group.state.entered(), default_modes():
                    self._columns.append(unbind(output[:count]))

    def prepare_rows(self, calls: Sequence[BatchedCall]) -> None:
        self._replies = self._plan.encodes and all(call._private for call in calls)
        with default_modes():
            for index, size in enumerate(self._plan.row_bytes):
                if size and not self._replies:
                    output = self._graph.outputs[index]
                    dtype, shape = output.dtype, output.shape[1:]
                    self._buffers += (buffers := [bytearray(size) for _ in calls])
                    rows = [torch.frombuffer(buffer, dtype=dtype) for buffer in buffers]
                    self._columns[index] = (
                        rows if len(shape) == 1 else [r.view(shape) for r in rows]
                    )
        self._calls = calls

    def cancelled(self) -> bool:
        """Whether all its callers have gone, so that a kernel which runs on counts as stuck."""
        return bool(self._calls) and all(call.cancelled() for call in self._calls)

    def _event_fired(self, fault: DeviceError | None) -> None:
        if self.fired is not None:
            self.fired(partial(self._answer, fault))

    def _answer(self, fault: DeviceError | None) -> None:
        view, at = self._staging.view, MOST_BYTES
        for buffer in self._buffers:
            start, at = at, at + len(buffer)
            buffer[:] = view[start:at]
        self._spare.append(self._staging)
        try:
            if fault is not None:
                raise fault
            with default_modes():
                if self._replies:
                    end = at + len(self._calls) * self._plan.row_bytes[0]
                    self._columns[0] = as_replies(self._graph.outputs[0], view[at:end])
                rows = self._graph.build(self._columns)
        except Exception as error:
            for call in self._calls:
                call._fail(error)
        else:
            on_host = all(self._plan.row_bytes)
            for call, row in zip(self._calls, rows, strict=True):
                if on_host:
                    call._set_host_result(row)
                else:
                    call._set_finished_result(row)


def launch(
    calls: list[BatchedCall], group: Group, options: Options, spare: list[Staging]
) -> Replay | None:
    """Start a batch this way, if it can be."""
    graphs, layout, executor, device = group.graphs, group.layout, group.executor, group.device
    placement = group.state.placement
    if graphs is None or layout is None or executor is None or device is None or not placement:
        return None
    forms: set[Any] = {call._form for call in calls}
    if group.others.shared or not all([form.small for form in forms]):  # noqa: C419
        return None
    rows, widths, stream = options.filled(len(calls)), layout.widths(forms), placement[1][device]
    if not graphs.lock.acquire(blocking=False):
        return None
    try:
        if (found := graphs.find((group.kind, rows, widths))) is None:
            return None
        plan = _plans.get(found[0]) or _plan_of(found[0])
        if not (plan.fits and executor.lend_turn(stream)):
            return None
        items = [call._item for call in calls]
        packed = layout.pack(items + items[:1] * (rows - len(items)), widths)
        replay = Replay(found[0], plan, spare)
        graphs.order(stream)
        replay.enqueue(group, packed, len(calls), stream)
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
