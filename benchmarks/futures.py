"""Waiting for a GPU from asyncio, beside the other ways. Run: python -m benchmarks.futures

Needs CUDA and CuPy. Kernels spin on the GPU's nanosecond clock, so their length is known. Lag is
the time from launch to wake-up, less the kernel's length and what a blocking wait adds to it.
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


def recorded(stream: torch.cuda.Stream, blocking: bool = False) -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=blocking)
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


def kernel_lengths(mean: float, count: int, equal: bool) -> list[float]:
    rng = random.Random(0)
    return [mean if equal else mean * rng.uniform(0.5, 1.5) for _ in range(count)]


def lag() -> None:
    header("Kernel", "Lengths", "Lag, µs", "CPU", "`to_thread`, µs", "CPU", "Ratio")
    for mean, count in ((20e-6, 1000), (200e-6, 600), (2e-3, 200), (20e-3, 60)):
        for equal in (True, False):
            lengths = kernel_lengths(mean, count, equal)
            floor = statistics.median(run(blocking, overruns(blocking, lengths[: count // 4]))[0])
            cells, lags = [], []
            for wait in (ours, in_thread):
                found, cpu = run(wait, overruns(wait, lengths))
                lags.append((statistics.median(found) - floor) * 1e6)
                cells += f"{lags[-1]:.0f}", f"{cpu:.0%}"
            kind = "equal" if equal else "random"
            row(f"{mean * 1e6:,.0f} µs", kind, *cells, f"{lags[0] / lags[1]:.2f}")


def busy_loop() -> None:
    header("Loop busy in 50 µs callbacks", "Median lag, µs", "p99, µs")
    lengths = [length for mean in (200e-6, 2e-3) for length in kernel_lengths(mean, 250, False)]
    lengths += kernel_lengths(20e-3, 20, False)
    floor = statistics.median(run(blocking, overruns(blocking, lengths[:200]))[0])
    for name, wait, some in (
        ("aiotensor", ours, lengths),
        ("`to_thread`", in_thread, lengths[::25]),
    ):
        lags = (numpy.array(run(wait, overruns(wait, some, busy=True))[0]) - floor) * 1e6
        row(name, *(f"{value:,.0f}" for value in numpy.percentile(lags, [50, 99])))


def idle() -> None:
    async def wake_ups(wait: Any) -> int:
        launch(2e-3)
        await wait(torch.cuda.current_stream())
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        await asyncio.sleep(0.5)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before

    counts = [min(run(wait, wake_ups(wait)) for _ in range(2)) for wait in (ours, blocking)]
    print("\nWake-ups in `sleep(0.5)` after a wait: {}, and {} on a bare loop".format(*counts))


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
        "aiotensor": (ours, 100),
        "`to_thread`": (in_thread, 10),
        "CUDA host callback": (host_callback, 25),
        "`sleep(0)` loop": (sleep_loop, 100),
    }
    best = {name: max(run(w, rate(w, n)) for _ in range(3)) for name, (w, n) in ways.items()}
    for name, value in best.items():
        row(name, f"{value:,.0f}", f"{best['aiotensor'] / value:.1f}x")


def chain() -> None:
    x, count = torch.ones(4, device="cuda"), 3000

    async def with_ours() -> None:
        for n in range(count):
            future: at.Future[torch.Tensor] = at.Future(devices=["cuda:0"])
            child = future.then(lambda value: value)
            future.set_result(x)
            assert await child.ordered() is x
            if n % 32 == 0:
                await child
        await child

    async def with_torch() -> None:
        for _ in range(count):
            future: torch.futures.Future[Any] = torch.futures.Future(devices=["cuda:0"])
            child = future.then(lambda done: done.value())
            future.set_result(x)
            assert child.wait() is x

    header("Create, `then`, set, consume", "µs")
    for name, work in (("aiotensor", with_ours), ("`torch.futures.Future`", with_torch)):
        row(name, f"{min(at.run(timed(work)) for _ in range(5)) / count * 1e6:.1f}")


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

    async def behind_a_kernel(move: Any, tensor: torch.Tensor, device: str) -> None:
        launch(0.1)
        await move(tensor, device)
        await at.ready()

    header("Size", "To", "`at.to`, ms", "`.to()`, ms", "Ratio", "Stall, ms", "Behind a kernel, ms")
    for label, size in (("4 KiB", 1 << 12), ("1 MiB", 1 << 20), ("64 MiB", 1 << 26)):
        host = torch.randn(size // 4)
        for source, device in ((host, "cuda"), (host.cuda(), "cpu")):
            times = []
            for move in (at.to, plain):
                assert torch.equal((await move(source, device)).cpu(), host)
                once = partial(move, source, device)
                times.append(statistics.median([await timed(once) for _ in range(15)]) * 1e3)

            async def alone(source: torch.Tensor = source, device: str = device) -> None:
                await at.to(source, device)

            stalls = [
                max([await longest_stall(work) for _ in range(3)]) * 1e3
                for work in (alone, partial(behind_a_kernel, at.to, source, device))
            ]
            figures = (f"{value:.2f}" for value in (*times, times[1] / times[0], *stalls))
            row(label, device, *figures)


async def memory() -> None:
    x, process = torch.ones(4, device="cuda"), psutil.Process()

    async def task(count: int) -> None:
        for _ in range(count):
            await at.ready(x)

    sizes = []
    for total in (50_000, 1_000_000):
        await asyncio.gather(*(task(total // 100) for _ in range(100)))
        sizes.append(process.memory_info().rss)
    print(f"\nGrowth over a million awaits: {(sizes[1] - sizes[0]) / 1024:.0f} KiB")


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
