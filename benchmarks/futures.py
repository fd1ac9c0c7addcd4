"""Waiting for a GPU from asyncio, beside the other ways. Run: python -m benchmarks.futures

Needs CUDA and CuPy. Kernels spin on the GPU's nanosecond clock, so their length is known. Lag is
the time from launch to wake-up, less the kernel's length and what a blocking wait adds to it. The
ways take turns, and each figure is the median of five short runs, with the worst in brackets.
"""

import argparse
import asyncio
import random
import resource
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any

import cupy
import numpy
import psutil
import torch
import uvloop

import aiotensor as at
from benchmarks.runs import RUNS, ratios, spread
from benchmarks.tables import header, row

Wait = Callable[[], Awaitable[Any]]

SPIN = cupy.RawKernel(
    """extern "C" __global__ void spin(long long nanoseconds) {
        long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        while (now - start < nanoseconds);
    }""",
    "spin",
)


as_cupy = cache(cupy.cuda.Stream.from_external)


def launch(seconds: float) -> None:
    SPIN((1,), (1,), (numpy.int64(seconds * 1e9),))


def recorded(stream: torch.cuda.Stream) -> torch.cuda.Event:
    event = torch.cuda.Event()
    event.record(stream)
    return event


async def blocking(stream: torch.cuda.Stream) -> None:
    recorded(stream).synchronize()


def in_thread(stream: torch.cuda.Stream) -> Awaitable[None]:
    return asyncio.to_thread(recorded(stream).synchronize)


async def sleep_loop(stream: torch.cuda.Stream) -> None:
    event = recorded(stream)
    while not event.query():
        await asyncio.sleep(0)


def host_callback(stream: torch.cuda.Stream) -> Awaitable[None]:
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    wake = partial(loop.call_soon_threadsafe, future.set_result)
    as_cupy(stream).launch_host_func(wake, None)
    return future


def ours(stream: torch.cuda.Stream) -> Awaitable[None]:
    return at.ready()


def run(wait: Any, work: Any) -> Any:
    """The other ways get a bare loop, and ours pays for its runtime."""
    return (at.run if wait is ours else uvloop.run)(work)


async def overruns(
    wait: Any, lengths: list[float], busy: bool = False
) -> tuple[list[float], float]:
    """How much longer than each kernel its wait took, and the process's share of a core."""
    loop, stream, found = asyncio.get_running_loop(), torch.cuda.current_stream(), []

    def occupy() -> None:
        until = time.perf_counter() + 50e-6
        while time.perf_counter() < until:
            pass
        if len(found) < len(lengths):
            loop.call_soon(occupy)

    if busy:
        occupy()
    wall, cpu = time.perf_counter(), time.process_time()
    for length in lengths:
        start = time.perf_counter()
        launch(length)
        await wait(stream)
        found.append(time.perf_counter() - start - length)
    assert min(found) > 0, "woke before the kernel had ended"
    return found, (time.process_time() - cpu) / (time.perf_counter() - wall)


def kernel_lengths(mean: float, count: int, equal: bool, seed: int) -> list[float]:
    rng = random.Random(seed)
    return [mean if equal else mean * rng.uniform(0.5, 1.5) for _ in range(count)]


def blocking_overrun(lengths: list[float]) -> float:
    return statistics.median(run(blocking, overruns(blocking, lengths))[0])


def lag() -> None:
    header("Kernel", "Lengths", "Lag, µs", "CPU", "`to_thread`, µs", "CPU", "Ratio")
    for mean, count in ((20e-6, 400), (200e-6, 200), (2e-3, 150), (20e-3, 20)):
        for equal in (True, False):
            lags: list[list[float]] = [[], []]
            shares: list[list[float]] = [[], []]
            for seed in range(RUNS):
                lengths = kernel_lengths(mean, count, equal, seed)
                floor = blocking_overrun(lengths[: count // 4])
                for way, (wait, some) in enumerate([(ours, count), (in_thread, count * 2 // 3)]):
                    found, cpu = run(wait, overruns(wait, lengths[:some]))
                    lags[way].append((statistics.median(found) - floor) * 1e6)
                    shares[way].append(cpu)
            cells = [(spread(lags[way], ".0f"), spread(shares[way], ".0%")) for way in (0, 1)]
            kind = "equal" if equal else "random"
            row(f"{mean * 1e6:,.0f} µs", kind, *cells[0], *cells[1], spread(ratios(*lags), ".2f"))


def busy_loop() -> None:
    header("Loop busy in 50 µs callbacks", "Median lag, µs", "p99, µs")
    for name, wait, count in ("aiotensor", ours, 100), ("`to_thread`", in_thread, 2):
        runs = []
        for seed in range(RUNS):
            lengths = [
                n for mean in (200e-6, 2e-3) for n in kernel_lengths(mean, count, False, seed)
            ]
            floor = blocking_overrun(lengths[:50])
            lags = numpy.array(run(wait, overruns(wait, lengths, busy=True))[0]) - floor
            runs.append(numpy.percentile(lags * 1e6, [50, 99]))
        row(name, *(spread(column, ",.0f") for column in zip(*runs, strict=True)))


def idle() -> None:
    async def wake_ups(wait: Any) -> int:
        launch(2e-3)
        await wait(torch.cuda.current_stream())
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        await asyncio.sleep(0.2)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before

    counts = [run(wait, wake_ups(wait)) for wait in (ours, blocking)]
    print("\nWake-ups in `sleep(0.2)` after a wait: {}, and {} on a bare loop".format(*counts))


async def rate(wait: Any, rounds: int, tasks: int = 256) -> float:
    streams = [torch.cuda.Stream() for _ in range(8)]
    counters = [torch.zeros(1, device="cuda") for _ in range(tasks)]
    torch.cuda.synchronize()

    async def task(stream: torch.cuda.Stream, counter: torch.Tensor) -> None:
        if wait is ours:
            with torch.cuda.stream(stream):
                for _ in range(rounds):
                    counter.add_(1)
                    await at.ready()
        else:  # Without task-local streams, each step has to set its own.
            for _ in range(rounds):
                torch.cuda.set_stream(stream)
                counter.add_(1)
                await wait(stream)

    start = time.perf_counter()
    await asyncio.gather(*(task(streams[n % 8], counters[n]) for n in range(tasks)))
    elapsed = time.perf_counter() - start
    torch.cuda.set_stream(torch.cuda.default_stream())
    assert torch.cat(counters).tolist() == [rounds] * tasks
    return tasks * rounds / elapsed


def throughput() -> None:
    header("256 tasks on 8 streams", "Launches and awaits a second", "Ours is")
    ways = {
        "aiotensor": (ours, 40),
        "`to_thread`": (in_thread, 5),
        "CUDA host callback": (host_callback, 10),
        "`sleep(0)` loop": (sleep_loop, 40),
    }
    runs = [[run(wait, rate(wait, n)) for wait, n in ways.values()] for _ in range(RUNS + 1)][1:]
    rates = [*zip(*runs, strict=True)]
    for name, theirs in zip(ways, rates, strict=True):
        row(name, spread(theirs, ",.0f", min), spread(ratios(rates[0], theirs), ".2f", min, "x"))


def chain() -> None:
    """Both sides run each callback on a pooled stream, and order the consumer after the last.

    Ours also learns when each future's work has ended, which every 32nd turn waits for.
    """
    x, count = torch.ones(4, device="cuda"), 1000

    async def with_ours(fn: Callable[[torch.Tensor], torch.Tensor], links: int) -> None:
        for n in range(count):
            future: at.Future[torch.Tensor] = at.Future(devices=["cuda:0"])
            child = future
            for _ in range(links):
                child = child.then(fn)
            future.set_result(x)
            result = await child.ordered()
            if n % 32 == 0:
                await child
        assert torch.equal(result, fn(x))

    async def with_torch(fn: Callable[[torch.Tensor], torch.Tensor], links: int) -> None:
        for _ in range(count):
            future: torch.futures.Future[Any] = torch.futures.Future(devices=["cuda:0"])
            child = future
            for _ in range(links):
                child = child.then(lambda done: fn(done.value()))
            future.set_result(x)
            result = child.wait()
        assert torch.equal(result, fn(x))

    header("Create, `then`, set, consume", "µs", "`torch.futures.Future`, µs", "Times as fast")
    for name, fn, links in (
        ("`then` gives its value", lambda x: x, 1),
        ("`then` launches a kernel", torch.neg, 1),
        ("Three `then`s, a kernel each", torch.neg, 3),
    ):
        runs = [
            [
                at.run(timed(partial(way, fn, links))) / count * 1e6
                for way in (with_ours, with_torch)
            ]
            for _ in range(RUNS + 1)
        ]
        mine, theirs = zip(*runs[1:], strict=True)
        row(
            name,
            spread(mine, ".1f"),
            spread(theirs, ".1f"),
            spread(ratios(theirs, mine), ".2f", min),
        )


async def timed(work: Wait) -> float:
    start = time.perf_counter()
    await work()
    return time.perf_counter() - start


async def longest_stall(work: Wait) -> float:
    task, longest = asyncio.ensure_future(work()), 0.0
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(0)
        longest = max(longest, time.perf_counter() - start)
    await task
    return longest


async def transfers() -> None:
    async def plain(tensor: torch.Tensor, device: str) -> torch.Tensor:
        return tensor.to(device)

    async def moved(tensor: torch.Tensor, device: str) -> torch.Tensor:
        return await at.to(tensor, device)

    async def behind_a_kernel(tensor: torch.Tensor, device: str) -> None:
        launch(0.02)
        await at.to(tensor, device)
        await at.ready()

    header("Size", "To", "`at.to`, µs", "`.to()`, µs", "Time over `.to()`'s", "Longest stall, µs")
    sizes = {"4 KiB": (12, 200), "64 KiB": (16, 200), "1 MiB": (20, 50), "64 MiB": (26, 3)}
    for label, (bits, calls) in sizes.items():
        host = torch.randn(1 << bits - 2)
        for source, device in ((host, "cuda"), (host.cuda(), "cpu")):
            assert torch.equal((await at.to(source, device)).cpu(), host)
            mine: list[float] = []
            theirs: list[float] = []
            stalls = []
            for _ in range(RUNS):
                for move, times in (moved, mine), (plain, theirs):
                    once = partial(move, source, device)
                    times.append(statistics.median([await timed(once) for _ in range(calls)]) * 1e6)
                works = (partial(move, source, device) for move in (moved, behind_a_kernel))
                stalls.append(max([await longest_stall(work) for work in works]) * 1e6)
            cells = (
                spread(mine, ",.0f"),
                spread(theirs, ",.0f"),
                spread(ratios(mine, theirs), ".2f"),
            )
            row(label, device, *cells, spread(stalls, ",.0f"))


async def memory() -> None:
    x, process = torch.ones(4, device="cuda"), psutil.Process()

    async def task(count: int) -> None:
        for _ in range(count):
            await at.ready(x)

    sizes = []
    for total in (20_000, 200_000):
        await asyncio.gather(*(task(total // 100) for _ in range(100)))
        sizes.append(process.memory_info().rss)
    print(f"\nGrowth over 200,000 awaits: {(sizes[1] - sizes[0]) / 1024:.0f} KiB")


PARTS: dict[str, Callable[[], object]] = {
    "lag": lag,
    "busy": busy_loop,
    "idle": idle,
    "chain": chain,
    "transfers": lambda: at.run(transfers()),
    "throughput": throughput,
    "memory": lambda: at.run(memory()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    chosen = parser.parse_args().only
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    launch(0.1)
    torch.cuda.synchronize()
    for name in chosen:
        PARTS[name]()


if __name__ == "__main__":
    main()
