"""A training step through two stages, and dropped replies. Run: python -m benchmarks.training

A step is a forward pass through two worker processes, a loss in the caller, a backward pass, and
both stages' optimizers. Every contender starts from the same weights and takes the same steps, and
their losses are compared. They take turns in rounds, so that they meet the same noise. Each process
computes on one thread.
"""

import asyncio
import ctypes
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn
from torch.distributed import autograd as dist_autograd
from torch.distributed import rpc

import aiotensor as at
from benchmarks.tables import header, row

ROUNDS = 7
DROPPED = 10_000
RATE = 0.01


class Case(NamedTuple):
    name: str
    rows: int
    features: int
    width: int
    """Of the activations between the stages."""
    steps: int
    """In a round."""
    micro_batches: int = 1


CASES = [
    Case("Small activations (8 KiB)", 32, 64, 64, 100),
    Case("Large activations (16 MiB), light stages", 4096, 16, 1024, 3),
    Case("Large activations (4 MiB), heavy stages", 1024, 1024, 1024, 2),
    Case("The same in 4 micro-batches", 1024, 1024, 1024, 2, 4),
]

service = at.Service()


@service.expose
class Stage:
    def __init__(self, index: int, features: int, width: int) -> None:
        torch.manual_seed(index)
        sizes = (width, features) if index else (features, width)
        self.model = nn.Sequential(nn.Linear(*sizes), nn.ReLU(inplace=True))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=RATE)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step_in(self, context: int) -> None:
        """For torch. It takes one message, where `DistributedOptimizer` takes several."""
        for parameter, gradient in dist_autograd.get_gradients(context).items():
            parameter.grad = gradient
        self.step()


def pieces_of(case: Case) -> list[tuple[Tensor, Tensor]]:
    seeded = torch.Generator().manual_seed(0)
    x, wanted = torch.randn(2, case.rows, case.features, generator=seeded)
    return list(zip(x.chunk(case.micro_batches), wanted.chunk(case.micro_batches), strict=True))


def loss_of(case: Case, y: Tensor, wanted: Tensor) -> Tensor:
    return nn.functional.mse_loss(y, wanted) / case.micro_batches


Step = Callable[[], Awaitable[float]]


def in_one_process(case: Case) -> Step:
    stages, pieces = [Stage(index, case.features, case.width) for index in (0, 1)], pieces_of(case)

    async def step() -> float:
        total = 0.0
        for x, wanted in pieces:
            loss = loss_of(case, stages[1].forward(stages[0].forward(x)), wanted)
            loss.backward()
            total += loss.item()
        for stage in stages:
            stage.step()
        return total

    return step


async def with_aiotensor(case: Case, pool: at.Pool) -> Step:
    stages = [
        await at.remote(worker.with_options(grad=True), Stage, index, case.features, case.width)
        for index, worker in enumerate(pool)
    ]
    pieces = pieces_of(case)

    async def micro_batch(x: Tensor, wanted: Tensor) -> float:
        for stage in stages:
            x = await at.rpc_call(stage, "forward", x)
        await at.backward(loss := loss_of(case, x, wanted))
        return loss.item()

    async def step() -> float:
        if len(pieces) == 1:
            total = await micro_batch(*pieces[0])
        else:
            total = sum(await asyncio.gather(*(micro_batch(*piece) for piece in pieces)))
        for call in [at.rpc_call(stage, "step") for stage in stages]:
            await call
        return total

    return step


# torch.distributed.rpc. A stage is a global, since a call through an RRef costs more.

_stage: Stage


def build(index: int, features: int, width: int) -> None:
    global _stage
    _stage = Stage(index, features, width)


def forward(x: Tensor) -> Tensor:
    return _stage.forward(x)


def step_in(context: int) -> None:
    _stage.step_in(context)


def with_torch(case: Case) -> Step:
    workers, pieces = [rpc.get_worker_info(f"rank{rank}") for rank in (1, 2)], pieces_of(case)
    for index, worker in enumerate(workers):
        rpc.rpc_sync(worker, build, (index, case.features, case.width))

    async def step() -> float:
        with dist_autograd.context() as context:
            calls = [rpc.rpc_async(workers[0], forward, (x,)) for x, _ in pieces]
            calls = [rpc.rpc_async(workers[1], forward, (call.wait(),)) for call in calls]
            ends = zip(calls, pieces, strict=True)
            loss = sum(loss_of(case, call.wait(), wanted) for call, (_, wanted) in ends)
            dist_autograd.backward(context, [loss])
            for call in [rpc.rpc_async(worker, step_in, (context,)) for worker in workers]:
                call.wait()
        return float(loss.detach())

    return step


def join(folder: str, rank: int) -> None:
    # By default its sockets are on the host name's interface.
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # The default transport spins on a core in each process. Tensors still go by memory.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/store", _transports=["uv"]
    )
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=3, rpc_backend_options=options)
    if rank:
        rpc.shutdown()


async def compare(case: Case, pool: at.Pool) -> None:
    steps = [await with_aiotensor(case, pool), with_torch(case), in_one_process(case)]
    seconds: list[list[float]] = [[] for _ in steps]
    for _ in range(1 + ROUNDS):
        losses = []
        for step, times in zip(steps, seconds, strict=True):
            began = time.perf_counter()
            losses.append([await step() for _ in range(case.steps)])
            times.append((time.perf_counter() - began) / case.steps)
        torch.testing.assert_close(losses[:2], [losses[2]] * 2, rtol=1e-4, atol=0)
    ours, torchs, alone = (times[1:] for times in seconds)  # The first round warms up.
    faster = [theirs / own for own, theirs in zip(ours, torchs, strict=True)]
    slower = [own / theirs for own, theirs in zip(ours, alone, strict=True)]
    row(
        case.name,
        *(f"{statistics.median(times) * 1e3:.2f} ms" for times in (ours, torchs, alone)),
        f"{statistics.median(faster):.2f}x ({min(faster):.2f}x)",
        f"{statistics.median(slower):.2f} ({max(slower):.2f})",
    )


@service.expose
def memory() -> tuple[int, int]:
    """Kept graphs and private bytes, after glibc has handed back what is free."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    return at.stats()["kept_graphs"], psutil.Process().memory_full_info().uss


async def dropped_replies(pool: at.Pool) -> None:
    worker, x = pool[0], torch.randn(32, 64, requires_grad=True)
    stage = await at.remote(worker.with_options(grad=True), Stage, 0, 64, 64)

    async def measure(when: str) -> None:
        await asyncio.sleep(0.2)  # A reply's end is told at the loop's next turn.
        graphs, callee = await at.rpc_call(worker, "memory")
        row(when, graphs, *(f"{nbytes / 2**20:.1f} MiB" for nbytes in (callee, memory()[1])))

    async def call(count: int) -> list[Any]:
        return [await at.rpc_call(stage, "forward", x) for _ in range(count)]

    header(f"{DROPPED:,} replies with grad=True", "Graphs kept", "Callee", "Caller")
    await call(100)
    await measure("Before")
    for _ in range(DROPPED):
        await call(1)
    await measure("Each dropped at once")
    replies = await call(DROPPED)
    await measure("As many again, all held")
    del replies
    await measure("Those dropped")


async def main() -> None:
    async with at.spawn(2, service, init=partial(torch.set_num_threads, 1)) as pool:
        await dropped_replies(pool)
        header(
            "A step: median (worst)",
            "aiotensor",
            "dist_autograd",
            "One process",
            "Speed beside dist_autograd",
            "Time beside one process",
        )
        for case in CASES:
            await compare(case, pool)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        spawning = multiprocessing.get_context("spawn")
        ranks = [spawning.Process(target=join, args=(folder, rank), daemon=True) for rank in (1, 2)]
        for process in ranks:
            process.start()
        join(folder, 0)
        at.run(main())
        rpc.shutdown()
        for process in ranks:
            process.join()
