"""What a runtime adds to a task step, beside bare uvloop. Run: python -m benchmarks.steps

A step is `await asyncio.sleep(0)`, the cheapest there is, so the ratios are the worst case. Each
figure is the best of several rounds of this thread's CPU time; the two sides take turns.
"""

import asyncio
import contextlib
import time
import timeit
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import uvloop

import aiotensor as at
from aiotensor._state import capture, default_modes

Context = Callable[[], AbstractContextManager[Any]]
Workload = Callable[[], Awaitable[int]]

TASKS = 100
STEPS = 20_000
ROUNDS = 15


async def yields(context: Context = contextlib.nullcontext, tasks: int = TASKS) -> int:
    async def task() -> None:
        with context():
            entered = capture().modes
            for _ in range(STEPS // tasks):
                await asyncio.sleep(0)
            assert capture().modes == entered

    await asyncio.gather(*(task() for _ in range(tasks)))
    return STEPS


async def beside_a_context() -> int:
    """Tasks in the default state, while another one waits inside a context."""

    async def wait() -> None:
        with torch.no_grad():
            await asyncio.Event().wait()

    waiting = asyncio.create_task(wait())
    try:
        return await yields()
    finally:
        waiting.cancel()


async def futures(context: Context = contextlib.nullcontext) -> int:
    loop = asyncio.get_running_loop()

    async def task() -> None:
        for _ in range(STEPS // TASKS):
            future = loop.create_future()
            loop.call_soon(future.set_result, None)
            with context():
                await future

    await asyncio.gather(*(task() for _ in range(TASKS)))
    return STEPS


async def creations() -> int:
    async def task() -> None:
        pass

    for _ in range(STEPS // TASKS // 4):
        await asyncio.gather(*(task() for _ in range(TASKS)))
    return STEPS // 4


async def timed(workload: Workload) -> float:
    start = time.thread_time()
    count = await workload()
    return (time.thread_time() - start) / count * 1e6


def compare(name: str, ours: Workload, bare: Workload, target: str = "") -> None:
    rounds = [(uvloop.run(timed(bare)), at.run(timed(ours))) for _ in range(ROUNDS)]
    theirs, mine = map(min, zip(*rounds, strict=True))
    print(f"| {name:<40} | {theirs:9.2f} | {mine:10.2f} | {mine / theirs:4.1f}x | {target:>6} |")


def table(title: str, contexts: dict[str, Context]) -> None:
    print(f"\n| {title:<40} | uvloop µs | runtime µs | ratio | target |")
    print(f"|{'-' * 42}|----------:|-----------:|------:|-------:|")
    compare(f"default state, {TASKS} tasks", yields, yields, "2x")
    compare("default state, 1 task", partial(yields, tasks=1), partial(yields, tasks=1), "2x")
    compare("default state, beside a task in no_grad", beside_a_context, yields, "2x")
    compare("default state, woken by a future", futures, futures, "2x")
    # Bare uvloop takes no contexts here: they would corrupt the thread.
    for name, context in contexts.items():
        compare(f"inside {name}", partial(yields, context), yields, "4x")
    compare("entering no_grad around each await", partial(futures, torch.no_grad), futures)
    compare("create and finish a task", creations, creations)

    def in_default_modes() -> None:
        with default_modes():
            pass

    calls = {
        "capture": capture,
        "State.call": partial(capture().call, int),
        "default_modes": in_default_modes,
    }
    for name, call in calls.items():
        best = min(timeit.repeat(call, number=STEPS, repeat=ROUNDS, timer=time.thread_time))
        print(f"| {name:<40} | {'':9} | {best / STEPS * 1e6:10.2f} | {'':5} | {'':6} |")


def main() -> None:
    contexts: dict[str, Context] = {
        "no_grad": torch.no_grad,
        "inference_mode": torch.inference_mode,
        "autocast": partial(torch.autocast, "cpu"),
        "torch.device": partial(torch.device, "meta"),
    }
    table("Per step, no device in use", contexts)
    if torch.cuda.is_available():
        torch.zeros(1, device="cuda")
        contexts["autocast"] = partial(torch.autocast, "cuda")
        contexts["a side stream"] = lambda: torch.cuda.stream(torch.cuda.Stream())
        table("Per step, CUDA in use", contexts)


if __name__ == "__main__":
    main()
