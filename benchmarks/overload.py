"""A server with default settings, given more than it can do.

    python -m benchmarks.overload [load] [memory] [many] [--plot FILE] [--before CHECKOUT]

load    Calls arrive on a schedule, whatever the replies do. Counts the right replies that come
        within their deadline, beside grpc.aio on the same work.
memory  A flood, a client that never reads, and expired calls, at a server that takes its container
        to have 2 GiB. Gives its peak memory, and another client's latency.
many    A `gather` of 100,000 calls, a priority call behind 1,000, and up to 50,000 open streams.

`--before` also times an idle server's calls against another checkout of aiotensor.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import psutil

import aiotensor as at
from benchmarks import overload_service as served
from benchmarks.overload_service import DEADLINE, SECRET, MiB
from benchmarks.tables import header, row

Call = Callable[[int], Awaitable[int]]
CAP = 2048 * MiB
WINDOW = 0.5
"""Seconds over which useful replies are counted."""

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([served.__name__])


@contextmanager
def child(target: Callable[..., None], *args: Any, **kwargs: Any) -> Iterator[tuple[Any, Any]]:
    ours, theirs = processes.Pipe()
    process = processes.Process(target=target, args=(theirs, *args), kwargs=kwargs)
    process.start()
    theirs.close()
    try:
        yield psutil.Process(process.pid), ours
    finally:
        process.terminate()
        process.join(0.5)
        process.kill()
        process.join()
        ours.close()


@asynccontextmanager
async def server(**options: Any) -> AsyncIterator[tuple[psutil.Process, at.Peer, str]]:
    with child(served.serve, **options) as (process, pipe):
        address = pipe.recv()
        async with at.connect(address, secret=SECRET) as peer:
            yield process, peer, address


class Probes:
    """Pings and describes a peer 20 times a second, for as long as it is entered."""

    def __init__(self, peer: at.Target | None) -> None:
        self._peer = peer and peer.with_options(timeout=10)
        self.missed, self.worst = 0, 0.0

    async def _run(self) -> None:
        while self._peer:
            for probe in self._peer.ping, self._peer.describe:
                began = monotonic()
                try:
                    await probe()
                except at.AiotensorError:
                    self.missed += 1
                self.worst = max(self.worst, monotonic() - began)
            await asyncio.sleep(0.05)

    def __enter__(self) -> "Probes":
        self._task = asyncio.create_task(self._run())
        return self

    def __exit__(self, *_: object) -> None:
        self._task.cancel()

    def __str__(self) -> str:
        return f"{self.missed} missed, worst {self.worst * 1e3:.0f} ms" if self._peer else ""


async def timed(call: Call, number: int = 0) -> float:
    began = monotonic()
    if await call(number) != number + 1:
        raise AssertionError("a reply was wrong")
    return monotonic() - began


# Useful replies against offered load


@asynccontextmanager
async def ours(name: str, relayed: bool = False) -> AsyncIterator[tuple[Call, at.Target | None]]:
    async with server(pool=relayed) as (_, peer, _):
        hurried = peer.with_options(timeout=DEADLINE)
        yield (lambda number: at.rpc_call(hurried, name, number)), peer


@asynccontextmanager
async def pool(name: str) -> AsyncIterator[tuple[Call, at.Target | None]]:
    async with at.spawn(served.WORKERS, served.service, timeout=DEADLINE) as workers:
        yield (lambda number: at.rpc_call(workers, name, number)), workers


@asynccontextmanager
async def grpc_aio(tuned: bool) -> AsyncIterator[tuple[Call, at.Target | None]]:
    import grpc

    async def call(number: int) -> int:
        try:
            return int(await method(b"%d" % number, timeout=DEADLINE))
        except grpc.aio.AioRpcError as error:
            raise TimeoutError from error

    with child(served.serve_grpc, tuned) as (_, pipe):
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(pipe.recv(), options=options) as channel:
            method = channel.unary_unary("/bench/call")
            await channel.channel_ready()
            yield call, None


CONTENDERS: dict[str, Callable[[], Any]] = {
    "offload": lambda: ours("offloaded"),
    "batched": lambda: ours("batched"),
    "pool, offload": lambda: pool("offloaded"),
    "pool, plain def": lambda: pool("plain"),
    "served pool": lambda: ours("offloaded", relayed=True),
    "grpc.aio": lambda: grpc_aio(tuned=False),
    "grpc.aio, limit tuned to the work": lambda: grpc_aio(tuned=True),
}


async def capacity_of(call: Call) -> float:
    """Calls a second with a queue that is never empty, and too short for any to be late."""
    ends: list[float] = []

    async def client() -> None:
        while monotonic() < until:
            await timed(call)
            ends.append(monotonic())

    until = monotonic() + 0.7
    await asyncio.gather(*(client() for _ in range(3 * served.BATCH_SIZE)))
    # From the end of one batch to the end of another, while every client was still calling.
    steady = sum(end < until for end in ends) // served.BATCH_SIZE * served.BATCH_SIZE
    return (steady - served.BATCH_SIZE) / (ends[steady - 1] - ends[served.BATCH_SIZE - 1])


async def offer(call: Call, rate: float, seconds: float) -> tuple[list[float], float]:
    """Useful replies a second in each window, and the share of failures that were refusals."""
    useful: list[float] = []
    failures: list[bool] = []

    async def one(number: int, due: float) -> None:
        try:
            await timed(call, number)
        except (at.Overloaded, TimeoutError) as error:
            failures.append(isinstance(error, at.Overloaded))
        else:
            if monotonic() - due <= DEADLINE:
                useful.append(monotonic() - began)

    began = monotonic()
    async with asyncio.TaskGroup() as group:
        for number in range(round(rate * seconds)):
            due = began + number / rate
            if (early := due - monotonic()) > 0:
                await asyncio.sleep(max(early, 0.001))
            group.create_task(one(number, due))
    await asyncio.sleep(began + seconds + DEADLINE - monotonic())
    # The first deadline is left out: until then even a queue with no bound is in time.
    starts = [DEADLINE + WINDOW * n for n in range(round((seconds - DEADLINE) / WINDOW))]
    rates = [sum(start <= end < start + WINDOW for end in useful) / WINDOW for start in starts]
    return rates, statistics.fmean(failures or [0])


async def load(options: argparse.Namespace) -> None:
    header(
        "Server",
        "Capacity, /s",
        "Load",
        "Useful replies, of capacity",
        "Worst window",
        "Failures refused early",
        "A call one deadline later, of a quiet one",
        "Probes",
    )
    curves: dict[str, list[float]] = {}
    for name, contender in CONTENDERS.items():
        async with contender() as (call, peer):
            capacity = await capacity_of(call)
            quiet = statistics.median([await timed(call) for _ in range(3)])
            for times in options.loads:
                with Probes(peer) as probes:
                    rates, refused = await offer(call, times * capacity, options.seconds)
                after = await timed(call) / quiet
                share = statistics.fmean(rates) / capacity
                curves.setdefault(name, []).append(share)
                shares = f"{share:.0%}", f"{min(rates) / capacity:.0%}", peer and f"{refused:.0%}"
                cells = (cell or "" for cell in shares)
                row(name, f"{capacity:.0f}", f"{times:g}x", *cells, f"{after:.1f}x", probes)
    if options.plot:
        plot(options.plot, options.loads, curves)


def plot(file: Path, loads: list[float], curves: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.add_subplot()
    for name, shares in curves.items():
        style = "--" if name.startswith("grpc") else "-"
        axes.plot(loads, [100 * share for share in shares], style, marker=".", label=name)
    axes.axhline(90, color="gray", linewidth=0.8)
    axes.set(
        xlabel="Offered load, times capacity",
        ylabel="Replies within their deadline, % of capacity",
        ylim=(0, 110),
    )
    axes.legend(loc="center right")
    figure.savefig(file, dpi=120)


# Memory under a misbehaving client

MISBEHAVIOURS = {
    "flood": "A flood of 4 MiB calls",
    "make": "Never reads 4 MiB replies",
    "make_offloaded": "The same, offloaded",
    "make_later": "The same, from running `async def`s",
    "expired": "4 MiB calls that expire",
}


def resident(process: psutil.Process) -> int:
    """Bytes, with all its shared segments: those that only its peer has touched are not in RSS."""
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:aiotensor" in line]
    return int(process.memory_info().rss) + sum(int(b, 16) - int(a, 16) for a, b in spans)


async def neighbour(peer: at.Peer, process: psutil.Process, seconds: float) -> tuple[float, int]:
    """The p99 of calls that share the offender's thread, and the server's peak memory."""
    until, times, peak = monotonic() + seconds, [], 0
    while monotonic() < until:
        times.append(await timed(lambda number: at.rpc_call(peer, "offloaded", number)))
        peak = max(peak, resident(process))
    return statistics.quantiles(times, n=100, method="inclusive")[-1], peak


async def memory(options: argparse.Namespace) -> None:
    header("Client", "Link", "Peak, MiB of 2,048", "Another's p99, of a quiet one", "Probes missed")
    for tcp in False, True:
        async with server(tcp=tcp, cap=CAP) as (process, peer, address):
            quiet, _ = await neighbour(peer, process, 1)
            for how, title in MISBEHAVIOURS.items():
                with child(served.misbehave, address, how, options.seconds) as (_, pipe):
                    pipe.recv()
                    with Probes(peer) as probes:
                        p99, peak = await neighbour(peer, process, options.seconds)
                    missed = probes.missed + pipe.recv()
                row(title, "TCP" if tcp else "Unix", peak // MiB, f"{p99 / quiet:.1f}x", missed)


# Many calls, and many streams


async def many(_: argparse.Namespace) -> None:
    header("Measure", "Result", "Probes")
    async with server(cap=CAP) as (process, peer, _):
        with Probes(peer) as probes:
            began, numbers = monotonic(), range(100_000)
            got = await asyncio.gather(*(at.rpc_call(peer, "quick_offloaded", n) for n in numbers))
        assert got == [number + 1 for number in numbers]
        result = f"{monotonic() - began:.1f} s, {resident(process) // MiB} MiB"
        row("A `gather` of 100,000 offloaded calls", result, probes)

        others = [at.rpc_call(peer, "started_at") for _ in range(1000)]
        await others[50]
        sent = monotonic()
        urgent = await at.rpc_call(peer.with_options(priority=1), "started_at")
        ahead = sum(sent < start < urgent for start in await asyncio.gather(*others))
        row("Calls of 1 ms that start between a priority call's sending and its start", ahead, "")

    header("Open streams", "Server's CPU, µs each", "Server's memory, KiB each", "Seconds")
    for size in 500, 5_000, 50_000:
        async with server(cap=CAP) as (process, peer, _):
            await read_streams(peer, process, 1)
            began, cpu, before = monotonic(), sum(process.cpu_times()[:2]), resident(process)
            grown = await read_streams(peer, process, size) - before
            each = (sum(process.cpu_times()[:2]) - cpu) / size
            row(
                size,
                f"{each * 1e6:.0f}",
                f"{grown / size / 1024:.1f}",
                f"{monotonic() - began:.2f}",
            )


async def read_streams(peer: at.Peer, process: psutil.Process, size: int) -> int:
    """Gives the server's memory while all are open."""
    view = peer.with_options(window=2)
    streams = [at.rpc_stream(view, "count", 3) for _ in range(size)]
    while (await peer.describe())["stats"]["streams"] < size:
        await asyncio.sleep(0.01)
    peak = resident(process)

    async def read(items: Any) -> None:
        assert [item async for item in items] == [0, 1, 2]

    await asyncio.gather(*map(read, streams))
    return peak


# An idle server

_IDLE = """
import asyncio, sys, time, torch, aiotensor as at
service = at.Service()
service.expose(lambda x: x, name="plain")
service.expose(at.offload(lambda x: x + 1), name="offloaded")
async def main():
    async with at.serve(service) as server, at.connect(server.address) as peer:
        x = torch.ones(256)
        while name := sys.stdin.readline().strip():
            began = time.perf_counter()
            for _ in range(200):
                await at.rpc_call(peer, name, x)
            print((time.perf_counter() - began) / 200, flush=True)
at.run(main())
"""


def idle(before: Path) -> None:
    """Both ends are in one process, so that only their own work is timed. Runs alternate."""
    header("An idle server's 1 KiB call", "Before, µs", "Now, µs", "Median ratio", "Ratio of bests")
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", _IDLE],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for folder in (before.resolve(), Path(at.__file__).parents[1])
    ]

    def once(run: Any, name: str) -> float:
        print(name, file=run.stdin, flush=True)
        return float(run.stdout.readline())

    for name in "plain", "offloaded":
        pairs = [[once(run, name) for run in runs] for _ in range(100)]
        old, new = zip(*pairs, strict=True)
        medians = (f"{statistics.median(times) * 1e6:.1f}" for times in (old, new))
        ratio = statistics.median(now / then for then, now in pairs)
        row(name, *medians, f"{ratio:.3f}", f"{min(new) / min(old):.3f}")
    for run in runs:
        run.communicate()


PARTS = {"load": load, "memory": memory, "many": many}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="by default all")
    parser.add_argument("--seconds", type=float, default=2, help="of each load")
    parser.add_argument("--loads", type=float, nargs="+", default=[3, 10], help="times capacity")
    parser.add_argument("--plot", type=Path, help="write useful replies against load to this file")
    parser.add_argument("--before", type=Path, help="another checkout, to compare idle calls with")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}: choose from {', '.join(PARTS)}")
    if options.seconds < DEADLINE + WINDOW:
        parser.error(f"--seconds must be at least {DEADLINE + WINDOW:g}")
    if options.before:
        idle(options.before)
    for part in options.parts or ([] if options.before else PARTS):
        at.run(PARTS[part](options))


if __name__ == "__main__":
    main()
