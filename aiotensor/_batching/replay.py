"""A batch of small host items whose size has a graph: the shortest way, all on the loop.

It has no task and no thread. Its bytes go into pinned memory, three kinds of work are enqueued (the
copies in, the graph, the copies out), and the poller calls back when the rows can be cut. Whatever
is unusual about a batch sends it the general way, through `Batch`.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aiotensor import _device
from aiotensor._batching.calls import BatchedCall, Group, Options, batch_sizes
from aiotensor._batching.capture import Graph
from aiotensor._batching.rows import unbind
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


class Replay:
    """Made by `launch`. The poller keeps it, and so its graph and its staging, until it ends."""

    def __init__(
        self, calls: list[BatchedCall], graph: Graph, staging: Staging, ended: Callable[[], None]
    ) -> None:
        self._calls, self._graph, self._staging, self._ended = calls, graph, staging, ended
        self._columns: list[Any] = []
        """For each output: its rows, or how to cut them from the staging."""

    def _enqueue(self, group: Group, packed: list[bytes], stream: Stream) -> None:
        graph, staging, count = self._graph, self._staging, len(self._calls)
        copy_bytes, at = _device.backend.copy_bytes, 0
        for static, data in zip(graph.inputs, packed, strict=True):
            staging.view[at : (end := at + len(data))] = data
            copy_bytes(static, 0, staging.memory, at, end, stream)
            at = end
        graph.launch(stream)
        at = MOST_BYTES
        for output, on_host in zip(graph.outputs, graph.on_host, strict=True):
            if on_host:
                size = output.nbytes // len(output)
                copy_bytes(staging.memory, at, output, 0, count * size, stream)
                self._columns.append(partial(_cut, staging.view, at, count, size, output))
                at += count * size
            else:
                with group.state.entered(), default_modes():
                    self._columns.append(unbind(output[:count]))

    def _event_fired(self, fault: DeviceError | None) -> None:
        try:
            if fault is not None:
                raise fault
            with default_modes():
                rows = self._graph.build([c() if callable(c) else c for c in self._columns])
        except Exception as error:
            for call in self._calls:
                call._fail(error)
        else:
            on_host = all(self._graph.on_host)
            settle = BatchedCall._set_host_result if on_host else BatchedCall._set_finished_result
            for call, row in zip(self._calls, rows, strict=True):
                settle(call, row)
        finally:
            self._ended()


def _cut(view: memoryview, at: int, count: int, size: int, like: Tensor) -> Sequence[Tensor]:
    column = torch.frombuffer(view[at : at + count * size], dtype=like.dtype)
    return unbind(column.view(count, *like.shape[1:]))


def launch(
    calls: list[BatchedCall],
    group: Group,
    options: Options,
    spare: list[Staging],
    ended: Callable[[], None],
    loop: asyncio.AbstractEventLoop,
) -> bool:
    """Start a batch this way, if it can be. `ended` is then called, at a later turn of the loop."""
    graphs, layout, executor, device = group.graphs, group.layout, group.executor, group.device
    placement = group.state.placement
    if graphs is None or layout is None or executor is None or device is None or not placement:
        return False
    forms: set[Any] = {call._form for call in calls}
    if group.others.shared or not all(form.small for form in forms):
        return False
    rows, widths, stream = options.filled(len(calls)), layout.widths(forms), placement[1][device]
    if not graphs.lock.acquire(blocking=False):
        return False
    try:
        found = graphs.find((group.key[1:], rows, widths))
        if found is None or not _fits(found[0]) or not executor.lend_turn(stream):
            return False
        items = [call._item for call in calls]
        packed = layout.pack(items + items[:1] * (rows - len(items)), widths)
        staging = spare.pop() if spare else Staging()

        def end() -> None:
            spare.append(staging)
            ended()

        replay = Replay(calls, found[0], staging, end)
        graphs.order(stream)
        replay._enqueue(group, packed, stream)
        event = _device.backend.record(stream)
    except (
        RuntimeError,
        MemoryError,
        DeviceError,
    ):  # The general way meets it again, and says why.
        return False
    finally:
        graphs.lock.release()
    # Asked while the device works. A graph writes only to its pool, so a stale one did no harm.
    if current := graphs.weights.are_reached_by(group.blocking):
        batch_sizes[len(calls)] += 1
    else:
        graphs.drop()
        replay._calls, replay._ended = [], lambda: None
        replay._columns = [()] * len(replay._columns)
    poller_of(loop).watch(stream, event, replay)
    return current


def _fits(graph: Graph) -> bool:
    downloads = [each for each, down in zip(graph.outputs, graph.on_host, strict=True) if down]
    return (
        max(sum(each.nbytes for each in side) for side in (graph.inputs, downloads)) <= MOST_BYTES
    )
