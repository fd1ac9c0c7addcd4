"""`batched` with its defaults, and the servers that an expert would write by hand.

The hand-written ones copy no item at its call, and give rows that are views of one NumPy array.
"""

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import numpy
import torch

import aiotensor as at
from benchmarks.serving.models import BATCH, DEVICE, Workload, on_device

Call = Callable[[Any], Awaitable[Any]]
SIZES = (1, 2, 4, 8, 16, 32, 48, 64)


def ours(work: Workload, graphs: bool) -> Any:
    model = work.model

    @at.batched(BATCH, pad=0 if work.widths else None, graphs=graphs)
    @at.offload
    def forward(batch: Any) -> torch.Tensor:
        return model(on_device(batch)).to("cpu", non_blocking=True)

    return forward


def as_arrays(item: Any) -> Any:
    """A sentence as the hand-written servers take it."""
    return {key: each.numpy() for key, each in item.items()} if isinstance(item, dict) else item


def _fill(tokens: numpy.ndarray, items: list[Any]) -> None:
    """Write sentences into an array of two planes: the ids and the mask."""
    tokens[...] = 0
    ids, mask = tokens
    for row, item in enumerate(items):
        length = len(item["input_ids"])
        ids[row, :length], mask[row, :length] = item["input_ids"], item["attention_mask"]


def _named(tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"input_ids": tokens[0], "attention_mask": tokens[1]}


class Queued:
    """A queue of calls, and a task for each `serve`. Use it on one loop."""

    def __init__(self, lanes: int = 1) -> None:
        self.waiting: deque[tuple[Any, asyncio.Future[Any]]] = deque()
        self.wake, self.loop = asyncio.Event(), asyncio.get_running_loop()
        self.tasks = [asyncio.create_task(self.serve(lane)) for lane in range(lanes)]

    def __call__(self, item: Any) -> Awaitable[Any]:
        if not self.waiting:
            self.wake.set()
        self.waiting.append((item, future := self.loop.create_future()))
        return future

    async def until_called(self) -> None:
        while not self.waiting:
            self.wake.clear()
            await self.wake.wait()

    def take(self) -> tuple[list[Any], list[asyncio.Future[Any]]]:
        calls = [self.waiting.popleft() for _ in range(min(BATCH, len(self.waiting)))]
        return [item for item, _ in calls], [future for _, future in calls]

    async def serve(self, lane: int) -> None:
        raise NotImplementedError


class Eager(Queued):
    """Each lane runs what has gathered, on a stream of its own. With no threads: on the loop."""

    streams: tuple[torch.cuda.Stream, ...] = ()

    def __init__(self, work: Workload, threads: int) -> None:
        self.work, self.threads = work, threads
        Eager.streams = Eager.streams or tuple(torch.cuda.Stream() for _ in range(3))
        super().__init__(threads or 1)

    def run(self, items: list[Any], lane: int) -> numpy.ndarray:
        with torch.cuda.stream(self.streams[lane]):
            if self.work.widths:
                width = -(-max(len(item["input_ids"]) for item in items) // 8) * 8
                tokens = torch.empty(2, len(items), width, dtype=torch.int64, pin_memory=True)
                _fill(tokens.numpy(), items)
                batch = _named(on_device(tokens))
            else:
                shape, dtype = (len(items), *items[0].shape), items[0].dtype
                pinned = torch.empty(shape, dtype=dtype, pin_memory=True)
                batch = on_device(torch.stack(items, out=pinned))
            return self.work.model(batch).cpu().numpy()

    async def serve(self, lane: int) -> None:
        while True:
            await self.until_called()
            items, futures = self.take()
            threaded = self.threads and asyncio.to_thread(self.run, items, lane)
            rows = await threaded if threaded else self.run(items, lane)
            for future, row in zip(futures, rows, strict=True):
                future.set_result(row)
            await asyncio.sleep(0)


def capture_all(work: Workload) -> dict[tuple[int, int], Any]:
    """A graph for each size and width, with its input, its output and two sets of pinned memory."""
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    with torch.cuda.stream(torch.cuda.Stream()):
        for size in reversed(SIZES):
            for width in reversed(work.widths):
                tokens = torch.ones(2, size, width, dtype=torch.int64, device=DEVICE)
                tokens[1, 0, -1] = 0
                work.model(_named(tokens))
                (graph := torch.cuda.CUDAGraph()).capture_begin(pool)
                output = work.model(_named(tokens))
                graph.capture_end()
                pinned = [[x.cpu().pin_memory() for x in (tokens, output)] for _ in range(2)]
                slots = [(up, up.numpy(), down, down.numpy()) for up, down in pinned]
                graphs[size, width] = graph, tokens, output, slots
    torch.cuda.synchronize()
    return graphs


class Graphed(Queued):
    """Replays graphs on the loop, two batches in flight, and polls their events at every turn."""

    def __init__(self, work: Workload, graphs: dict[tuple[int, int], Any]) -> None:
        self.widths, self.graphs = work.widths, graphs
        self.events = torch.cuda.Event(), torch.cuda.Event()
        super().__init__()

    async def serve(self, lane: int) -> None:
        flying: deque[Any] = deque()
        slot, stream = 0, torch.cuda.current_stream()
        while True:
            if not flying:
                await self.until_called()
            if self.waiting and len(flying) < 2:
                items, futures = self.take()
                longest = max(len(item["input_ids"]) for item in items)
                width = self.widths[bisect_left(self.widths, longest)]
                size = SIZES[bisect_left(SIZES, len(items))]
                graph, tokens, output, slots = self.graphs[size, width]
                up, up_array, down, down_array = slots[slot := 1 - slot]
                _fill(up_array, items)
                tokens.copy_(up, non_blocking=True)
                graph.replay()
                down.copy_(output, non_blocking=True)
                self.events[slot].record(stream)
                flying.append((self.events[slot], futures, down_array))
            if flying[0][0].query():
                _, futures, rows = flying.popleft()
                for future, row in zip(futures, rows[: len(futures)].copy(), strict=True):
                    future.set_result(row)
            await asyncio.sleep(0)
