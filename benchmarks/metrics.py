"""What `serve --metrics` costs a call, and how it answers under load.

Two servers differ by more than the cost, as the scheduler places them. So one server has its
timings switched on and off in turn, by signals. Its port and its probe of loop lag run throughout.

Run: python -m benchmarks.metrics
"""

import asyncio
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

import torch

import aiotensor as at
from aiotensor._telemetry import timings
from benchmarks.tables import header, row

ROW_SECONDS = 3
CALLS = 32
"""In one turn. Short turns, so that both settings meet the same noise."""
LOAD_SECONDS = 2

service = at.Service()
http = build_opener(ProxyHandler({}))


def switch(number: int, _: object) -> None:
    timings.on = number == signal.SIGUSR1


if __name__ != "__main__":  # In the server, and in its worker.
    signal.signal(signal.SIGUSR1, switch)
    signal.signal(signal.SIGUSR2, switch)


@service.expose
def where() -> tuple[int, bool]:
    return os.getpid(), timings.on


@service.expose
def echo(value: object = None) -> object:
    return value


service.expose(at.offload(echo), name="offloaded")


@service.expose
def spin(seconds: float) -> None:
    """Holds the loop, and the GIL as far as Python code can."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


@contextmanager
def served(workers: int) -> Iterator[tuple[str, str, int]]:
    """The server's address, its metrics port's URL, and its process."""
    command = [sys.executable, "-m", "aiotensor", "serve", "benchmarks.metrics"]
    command += ["--workers", str(workers), "--metrics", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[-1]
            url = process.stdout.readline().split()[-1]
            yield address, url.removesuffix("/metrics"), process.pid
        finally:
            process.terminate()


def get(url: str) -> float:
    began = time.perf_counter()
    with http.open(url, timeout=10) as reply:
        assert reply.status == 200 and reply.read()
    return time.perf_counter() - began


async def seconds_per_call(peer: at.Peer, name: str, value: object, in_flight: int) -> float:
    began = time.perf_counter()
    for _ in range(turns := max(CALLS // in_flight, 1)):
        if in_flight == 1:
            answer = await at.rpc_call(peer, name, value)
        else:
            calls = [at.rpc_call(peer, name, value) for _ in range(in_flight)]
            answer, *_ = await asyncio.gather(*calls)
    elapsed = time.perf_counter() - began
    assert answer is None if value is None else torch.equal(answer, value)
    return elapsed / (turns * in_flight)


async def overhead(address: str, url: str, pid: int) -> None:
    async def turn(on: bool, case: list) -> float:
        for each in pids:
            os.kill(each, signal.SIGUSR1 if on else signal.SIGUSR2)
        while (await at.rpc_call(peer, "where"))[1] != on:
            pass
        return await seconds_per_call(peer, *case)

    get(f"{url}/metrics")  # It starts the probe.
    async with at.connect(address) as peer:
        pids = {pid, (await at.rpc_call(peer, "where"))[0]}
        for title, *case in [
            ("no-op", "echo", None, 1),
            ("1 KiB", "echo", torch.randn(256), 1),
            ("1 KiB, offloaded", "offloaded", torch.randn(256), 1),
            ("1 KiB, 256 in flight", "echo", torch.randn(256), 256),
        ]:
            rounds, until = [], time.monotonic() + ROW_SECONDS
            while time.monotonic() < until or len(rounds) < 4:
                order = (False, True) if len(rounds) % 2 else (True, False)
                times = {on: await turn(on, case) for on in order}
                rounds.append((times[False], times[True] / times[False]))
            base, ratios = zip(*rounds, strict=True)
            low, middle, high = statistics.quantiles(ratios, n=4)
            spread = f"{low:.2f}x to {high:.2f}x"
            row(title, f"{statistics.median(base) * 1e6:.1f}", f"{middle:.3f}x", spread)
        await turn(True, case)


async def answers(address: str, url: str) -> None:
    async def flood() -> None:
        until = time.monotonic() + LOAD_SECONDS
        while time.monotonic() < until:
            await asyncio.gather(*(at.rpc_call(peer, "echo") for _ in range(5000)))

    def probe(path: str, done: threading.Event) -> list[float]:
        times = []
        while not done.wait(0.05):
            times.append(get(url + path))
        return times

    async with at.connect(address) as peer:
        for title, load in [
            ("idle", lambda: asyncio.sleep(1)),
            ("5,000 calls in flight", flood),
            ("a handler holds the loop", lambda: at.rpc_call(peer, "spin", LOAD_SECONDS)),
        ]:
            done = threading.Event()
            probes = [at.to_thread(probe, path, done) for path in ("/healthz", "/metrics")]
            try:
                await load()
            finally:
                done.set()
            cells = [
                f"{statistics.median(times) * 1e3:.1f} / {max(times) * 1e3:.1f}"
                for times in await asyncio.gather(*probes)
            ]
            row(title, *cells)


def main() -> None:
    for workers in 0, 1:
        with served(workers) as (address, url, pid):
            header(f"--workers {workers}", "timings off, µs", "on", "quartiles")
            at.run(overhead(address, url, pid))
            header("Median / worst, ms", "/healthz", "/metrics")
            at.run(answers(address, url))


if __name__ == "__main__":
    main()
