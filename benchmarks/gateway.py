"""The embeddings gateway beside LitServe, on the CPU. Run: python -m benchmarks.gateway

Both serve all-MiniLM-L6-v2 with the same model code, batch limit and HTTP stack. Each client sends
one sentence, checks the reply against a direct call, and sends the next. LitServe runs in several
tunings. The ratios compare the gateway's defaults with LitServe's best in each measure.
"""

import argparse
import asyncio
import base64
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import litserve
import numpy
import torch
import uvloop
from rich.console import Console
from rich.table import Table

from examples.minilm import NAME, Encoder

ROOT = Path(__file__).parents[1]
HOST = "127.0.0.1"
MAX_BATCH = 32
CLIENTS = 1, 16, 128
WARM_UP = 1.0
START_SECONDS = 300
WORDS = (
    "the night train waits for a small town by the sea while my tired neighbour dreams about "
    "dinner and an old cat ignores every letter that reaches this house before winter ends"
)


class Tuning(NamedTuple):
    workers: int
    batch_timeout: float
    spare_cores: int
    """Kept from the model's threads, for the HTTP server and the queues."""

    def __str__(self) -> str:
        wait = f"wait {self.batch_timeout * 1e3:g} ms"
        return f"LitServe: workers {self.workers}, {wait}, spare cores {self.spare_cores}"


TUNINGS = Tuning(1, 0.002, 0), Tuning(1, 0.02, 0), Tuning(1, 0.002, 1), Tuning(2, 0.005, 0)
"""All with its ZeroMQ queue. With no wait, it would poll for requests without pause."""


class Figures(NamedTuple):
    rate: float
    median: float
    p99: float


class Embedder(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.encoder = Encoder()

    def predict(self, texts: list[str]) -> list[numpy.ndarray]:
        return list(self.encoder(texts).numpy())


def serve_litserve(tuning: Tuning, port: int) -> None:
    spec = litserve.OpenAIEmbeddingSpec()
    api = Embedder(max_batch_size=MAX_BATCH, batch_timeout=tuning.batch_timeout, spec=spec)
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=tuning.workers, fast_queue=True
    )
    # By default it listens on every interface, and writes a client.py.
    server.run(HOST, port, generate_client_file=False, log_level="warning", access_log=False)


@contextmanager
def running(arguments: list[str], threads: int) -> Iterator[int]:
    """Start a server, and give its port once it is healthy."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        settings = {"OMP_NUM_THREADS": str(threads), "TMPDIR": folder}
        settings["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # A bar's semaphore would outlive the kill.
        process = subprocess.Popen(
            [sys.executable, *arguments, "--port", str(port)],
            cwd=ROOT,
            env={**os.environ, **settings},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{arguments} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def healthy(port: int) -> bool:
    with suppress(OSError), socket.create_connection((HOST, port), timeout=1) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nhost: bench\r\n\r\n")
        return connection.recv(4096).startswith(b"HTTP/1.1 200")
    return False


def workload() -> list[tuple[bytes, numpy.ndarray]]:
    """Requests, and the vector that each must get."""
    chance = random.Random(0)
    texts = [" ".join(chance.choices(WORDS.split(), k=chance.randint(4, 16))) for _ in range(256)]
    head = (
        b"POST /v1/embeddings HTTP/1.1\r\nhost: bench\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
    )
    questions = ({"model": NAME, "input": text, "encoding_format": "base64"} for text in texts)
    bodies = (json.dumps(question).encode() for question in questions)
    requests = [head % len(body) + body for body in bodies]
    return list(zip(requests, Encoder()(texts).numpy(), strict=True))


async def load(
    port: int, work: list[tuple[bytes, numpy.ndarray]], clients: int, seconds: float
) -> Figures:
    """Bare sockets: the clients share the server's cores, and an HTTP library would take one."""
    start = time.perf_counter() + WARM_UP
    latencies: list[float] = []

    async def client(chance: random.Random) -> float:
        """Its requests per second, over whole requests: a window would cut through batches."""
        reader, writer = await asyncio.open_connection(HOST, port)
        mine: list[float] = []
        with closing(writer):
            while (sent := time.perf_counter()) < start + seconds or not mine:
                request, expected = chance.choice(work)
                writer.write(request)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                length = int(head.partition(b"content-length:")[2].split()[0])
                body = await reader.readexactly(length)
                if sent >= start:
                    mine.append(time.perf_counter() - sent)
                check(json.loads(body), expected)
        latencies.extend(mine)
        return len(mine) / sum(mine)

    async with asyncio.timeout(seconds + 60):
        rates = await asyncio.gather(*(client(random.Random(n)) for n in range(clients)))
    return Figures(sum(rates), *numpy.percentile(latencies, [50, 99]))


def check(reply: dict[str, Any], expected: numpy.ndarray) -> None:
    if "data" not in reply:
        raise RuntimeError(f"a request failed: {reply}")
    vector = numpy.frombuffer(base64.b64decode(reply["data"][0]["embedding"]), "<f4")
    if not abs(vector - expected).max() < 1e-4:
        raise RuntimeError("a reply differs from a direct call")


def report(results: dict[str, dict[int, Figures]]) -> None:
    table = Table("Clients", "Server", "Requests/s", "Median ms", "p99 ms")
    for clients in CLIENTS:
        rows = {name: figures[clients] for name, figures in results.items()}
        for name, row in rows.items():
            times = f"{row.median * 1e3:.1f}", f"{row.p99 * 1e3:.1f}"
            table.add_row(str(clients), name, f"{row.rate:.0f}", *times)
        ours = rows["aiotensor"]
        rates, medians, tails = zip(*(rows[str(tuning)] for tuning in TUNINGS), strict=True)
        gains = ours.rate / max(rates), min(medians) / ours.median, min(tails) / ours.p99
        cells = (f"{gain:.2f}x" for gain in gains)
        table.add_row(
            str(clients), "the default's gain over LitServe's best", *cells, end_section=True
        )
    Console(width=110).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="for each server and load")
    parser.add_argument("--tuning", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if options.tuning is not None:
        serve_litserve(TUNINGS[options.tuning], options.port)
        return

    work, cores = workload(), torch.get_num_threads()
    servers = {
        "aiotensor": running(["examples/gateway.py"], cores),
        "aiotensor: spare cores 1": running(["examples/gateway.py"], max(1, cores - 1)),
    }
    for index, tuning in enumerate(TUNINGS):
        arguments = ["-m", "benchmarks.gateway", "--tuning", str(index)]
        threads = max(1, (cores - tuning.spare_cores) // tuning.workers)
        servers[str(tuning)] = running(arguments, threads)
    results = {}
    for name, server in servers.items():
        print(name, file=sys.stderr)
        with server as port:
            results[name] = {n: uvloop.run(load(port, work, n, options.seconds)) for n in CLIENTS}
    report(results)


if __name__ == "__main__":
    main()
