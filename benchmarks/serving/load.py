"""Clients that each keep one request in flight, and the check of what they get."""

import asyncio
import functools
import itertools
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from benchmarks.serving.contenders import Call


@dataclass
class Run:
    rate: float
    latency: float
    """The median, in ms. Only a lone client's is taken."""
    ping: float
    """The 99th percentile, in ms."""
    results: dict[int, Any]
    """The last that each item got."""


async def p99_of(ping: Callable[[], Awaitable[Any]], seconds: float) -> float:
    times, end = [], time.perf_counter() + seconds
    while (sent := time.perf_counter()) < end:
        await ping()
        times.append(time.perf_counter() - sent)
        await asyncio.sleep(0.002)
    return float(numpy.percentile(times, 99)) * 1e3


_PINGER = """
import os, sys, time
for line in sys.stdin:
    times, end = [], time.perf_counter() + float(line)
    while (sent := time.perf_counter()) < end:
        os.write(int(sys.argv[1]), b"?"), os.read(int(sys.argv[1]), 1)
        times.append(time.perf_counter() - sent)
        time.sleep(0.002)
    print(sorted(times)[len(times) * 99 // 100] * 1e3, flush=True)
"""


@functools.cache
def _pinger() -> tuple[socket.socket, subprocess.Popen[str]]:
    mine, theirs = socket.socketpair()
    command, pipe = [sys.executable, "-c", _PINGER, str(theirs.fileno())], subprocess.PIPE
    return mine, subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, bufsize=1, pass_fds=[theirs.fileno()]
    )


async def pinged(seconds: float) -> float:
    """The 99th percentile, in ms, of pings that another process sends to this loop."""
    (sock, process), loop, ended = _pinger(), asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), lambda: sock.send(sock.recv(1)))
    loop.add_reader(process.stdout.fileno(), ended.set)
    print(seconds, file=process.stdin)
    await ended.wait()
    loop.remove_reader(sock.fileno())
    loop.remove_reader(process.stdout.fileno())
    return float(process.stdout.readline())


async def drive(
    call: Call, items: list[Any], clients: int, seconds: float, warm: float, ping: bool = True
) -> Run:
    served, running, results, times = 0, True, {}, []
    turns = itertools.cycle(enumerate(items))

    async def client() -> None:
        nonlocal served
        while running:
            index, item = next(turns)
            start = time.perf_counter() if clients == 1 else 0
            results[index] = await call(item)
            served += 1
            if start:
                times.append(time.perf_counter() - start)

    everyone = asyncio.gather(*(client() for _ in range(clients)))
    await asyncio.sleep(warm)
    start, before = time.perf_counter(), served
    times.clear()
    p99 = await (pinged(seconds) if ping and clients > 1 else asyncio.sleep(seconds, 0.0))
    rate, running = (served - before) / (time.perf_counter() - start), False
    await everyone
    return Run(rate, statistics.median(times or [0]) * 1e3, p99, results)


def check(results: dict[int, Any], expected: torch.Tensor) -> None:
    """Each is close to its item's own result, and far closer than another item's would be."""
    got = torch.stack([torch.as_tensor(row).float() for row in results.values()])
    wanted = expected[[*results]]
    error = (got - wanted).norm(dim=1)
    assert (error < 0.05 * wanted.norm(dim=1)).all(), "a client got a wrong result"
    assert error.median() < 0.3 * (expected - expected.mean(0)).norm(dim=1).median()
