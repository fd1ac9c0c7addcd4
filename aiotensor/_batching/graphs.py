"""The CUDA graphs of one batched function on one device: which sizes have one, and for how long.

A size's first batch runs eagerly on the function's thread, and answers its callers. In the same
turn the size is captured, and the graph's result compared with that one. A size that fails either
step runs eagerly from then on. When `weights` finds that the graphs are stale, all are dropped.

The graphs share one memory pool, inputs and outputs included, so the pool is about as large as the
largest needs. That is safe because a batch's copy in, launch and copy out are enqueued together,
under `lock`, and each batch's stream waits for that of the one before.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from aiotensor import _device
from aiotensor._batching.capture import Graph, Uncapturable, capture
from aiotensor._batching.collate import flatten, unflatten
from aiotensor._batching.rows import Columns, columns_of
from aiotensor._batching.weights import Paths, Storages, Walk
from aiotensor._device import Stream
from aiotensor._device.interface import GraphPool
from aiotensor._errors import DeviceError
from aiotensor._futures.spin import Backoff
from aiotensor._internals.storages import has_compiled_graphs
from aiotensor._state import default_modes
from aiotensor._tree import is_dense

MOST_GRAPHS = 256
"""Batches of up to 256 items of up to 512 tokens come in 156 sizes."""
_TRIES = 3
"""A capture may fail by another thread's doing: a weight written, the device synchronized."""
_PAYS_FROM = 8
"""Replays for each capture, below which capturing is taken to have cost more than it saved."""


class Graphs:
    """`find` and `order` need `lock`. The rest may be called from any thread."""

    def __init__(self, name: str, device: int, warn: Callable[[str], None]) -> None:
        self._name, self._device, self._warn = name, device, warn
        self.lock = threading.Lock()
        self._stream: Stream | None = None
        """Of the last launch."""
        self._captures = self._replays = self._misses = 0
        self._names: set[str] = set()
        """Those that the last walk found, which saves the next one a pass."""
        self._seen: set[int] = set()
        """The hashes of sizes with objects among their arguments, which may never come again."""
        self.captured_at = 0.0
        """When the last capture ended, by `monotonic`."""
        self._backoff = Backoff(255)
        self._on_freed = partial(_tell_freed, weakref.ref(self))
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._graphs: OrderedDict[Hashable, Graph | None] = OrderedDict()
        """By size, the least recently used first. None for a size that runs eagerly."""
        self._pool: GraphPool | None = None
        self._storages = Storages((), self._on_freed)
        self._paths: Paths | None = None

    def reset(self) -> None:
        """Forget every graph and every failure. A launch that is under way keeps its memory."""
        self._captures = self._replays = 0
        self._backoff.caught()
        self._start_afresh()

    def drop(self, changed: str | None = None) -> None:
        """The graphs are stale, or their memory is needed. If that is frequent, capture less."""
        if self._captures:
            paid = self._replays >= _PAYS_FROM * self._captures
            self._misses = 0 if paid else self._misses + 1
            self._judge(paid)
        if changed and self._misses == _TRIES:
            self._warn(f"{changed} keeps changing, and each change means a new capture")
        self._start_afresh()

    def _judge(self, paid: bool) -> None:
        self._captures = self._replays = 0
        if paid:
            self._backoff.caught()
        else:
            self._backoff.missed()

    def find(self, size: Hashable) -> tuple[Graph, list[Any]] | None:
        """The graph of a size, and what must be held until it has been launched."""
        graphs, storages = self._graphs, self._storages
        if (graph := graphs.get(size)) is None:
            return None
        if (held := storages.hold()) is None:
            self.drop(_MEMORY)
            return None
        graphs.move_to_end(size)
        self._replays += 1
        return graph, held

    def order(self, stream: Stream) -> None:
        """Before a batch's work is enqueued on `stream`."""
        if stream != self._stream:
            if self._stream is not None:
                _device.backend.order(stream, self._stream)
            self._stream = stream

    def are_current(self, fn: Callable[..., Any]) -> bool:
        """Whether `fn` still leads to the weights and settings of the graphs. If not, they go."""
        if changed := self._paths and self._paths.changed(fn):
            self.drop(changed)
        return not changed

    def replay(
        self,
        fn: Callable[..., Any],
        size: Hashable,
        inputs: Sequence[Any],
        count: int,
        shared: list[Any],
    ) -> Columns | None:
        """`count` rows for some device tensors, if their size has a graph. It needs `lock`."""
        if size not in self._graphs or not self.are_current(fn) or not (found := self.find(size)):
            return None
        if changed := found[0].arguments and found[0].arguments.changed(shared):
            self.drop(changed)
            return None
        self.order(_device.backend.current_stream(self._device))
        return found[0].run(inputs, count)

    def run(
        self,
        fn: Callable[..., Any],
        call: Callable[[Any], Any],
        size: tuple[Hashable, int, tuple[int, ...]],
        batch: Any,
        shared: list[Any],
    ) -> Any:
        """In the function's turn, on its thread: the result for a batch that is on the device.

        Args:
            call: Calls `fn` with a batch and its other arguments, whose objects are `shared`.
            size: A group, its rows, and the widths of its layout, if it has one.
        """
        structure = flatten(batch, inputs := list[Any]())
        if not (inputs and all(map(self._is_input, inputs))):
            self._warn("its batch holds more than dense tensors that need no gradient")
            return call(batch)
        shapes: Hashable = structure, *[(each.shape, each.dtype) for each in inputs]
        key, rows = size if size[2] else (size, shapes), size[1]
        with self.lock:
            if replayed := self.replay(fn, key, inputs, rows, shared):
                return replayed
            if key not in self._graphs and self._may_pay(key, shared):

                def run(tensors: list[Tensor]) -> Any:
                    return call(unflatten(structure, iter(tensors)))

                return self._capture(fn, run, key, inputs, rows, shared)
        return call(batch)

    def _may_pay(self, size: Hashable, shared: list[Any]) -> bool:
        if shared and hash(size) not in self._seen:
            if len(self._seen) > MOST_GRAPHS:
                self._seen.clear()
            self._seen.add(hash(size))
            return False
        return not self._backoff.skips()

    def _is_input(self, value: Any) -> bool:
        backend = _device.backend
        on_device = type(value) is backend.tensor_type and backend.device_of(value) == self._device
        return on_device and is_dense(value) and not value.requires_grad and value.numel() > 0

    def _capture(
        self,
        fn: Callable[..., Any],
        run: Callable[[list[Tensor]], Any],
        size: Hashable,
        inputs: list[Tensor],
        rows: int,
        shared: list[Any],
    ) -> Columns:
        """The eager result, having tried to make a graph that gives the same."""
        for tries_left in reversed(range(_TRIES)):
            with default_modes():
                copies = [each.clone() for each in inputs]  # The function may write to them.
            before = [walk.findings() for walk in self._walks(fn, shared)]
            self.are_current(fn)
            graphs, graph, cause = self._graphs, None, ""
            eager = columns_of(run(copies), rows, self._name)
            try:
                graph = self._proven_graph(fn, run, inputs, rows, eager, shared, before)
            except DeviceError:
                raise
            except Exception as error:
                _device.backend.check()
                cause = str(error) if type(error) is Uncapturable else f"{error!r:.300}"
                if isinstance(error, torch.OutOfMemoryError) or (
                    cause == _STALE and not tries_left
                ):
                    self._backoff.missed()  # It may do better later.
                    graphs = OrderedDict()
            if graphs is not self._graphs and graph is not None:
                graph, cause = None, _STALE
            if not tries_left or not any(map(cause.__contains__, _MAY_PASS)):
                break
        if cause:
            self._warn(cause)
        self._captures, self.captured_at = self._captures + 1, monotonic()
        graphs[size] = graph  # If they were dropped meanwhile, this goes with them.
        if len(graphs) > MOST_GRAPHS:
            graphs.popitem(last=False)
            self._judge(self._replays >= _PAYS_FROM * self._captures)
        if not any(self._graphs.values()):
            self._pool = None
        return eager

    def _proven_graph(
        self,
        fn: Callable[..., Any],
        run: Callable[[list[Tensor]], Any],
        inputs: list[Tensor],
        rows: int,
        eager: Columns,
        shared: list[Any],
        before: list[dict[Any, Any]],
    ) -> Graph:
        backend = _device.backend
        if any(getattr(column, "requires_grad", False) for column in eager.values):
            raise Uncapturable("its result needs gradients: run it in torch.inference_mode()")
        if has_compiled_graphs(self._device):
            raise Uncapturable("torch.compile makes CUDA graphs of its own on this thread")
        pool = self._pool = self._pool or backend.graph_pool(self._device)
        graph, trace = capture(pool, run, inputs, rows)
        if (held := self._storages.hold()) is None:
            self.drop(_MEMORY)
        read = {*(held or ()), *trace.read}
        own, others = self._walks(fn, shared)
        paths, weights = own.paths(before[0], read, trace.made)
        graph.arguments, more = others.paths(before[1], read, trace.made)
        if paths is None or graph.arguments is None:
            self._start_afresh()
            raise Uncapturable(_STALE)
        self._paths, self._storages = paths, Storages([*read, *weights, *more], self._on_freed)
        self.order(backend.current_stream(self._device))
        if not graph.agrees(graph.run(inputs, rows), eager):
            raise Uncapturable(_DIFFERS)
        return graph

    def _walks(self, fn: Callable[..., Any], shared: list[Any]) -> tuple[Walk, Walk]:
        own = Walk(fn, fn, self._names)
        self._names = own.names
        return own, Walk(shared, fn, own.names)


def _tell_freed(reference: weakref.ref[Graphs], _: object) -> None:
    """The reference is weak, since a cycle would keep the pool until a collection."""
    if (graphs := reference()) is not None:
        graphs.drop(_MEMORY)


_MEMORY = "a weight's memory"
_DIFFERS = "a replay gave another result than an eager run"
_STALE = "its weights or settings changed while it was captured"
_MAY_PASS = (_DIFFERS, _STALE, "previous error during capture")
