"""The sentence model in a server process, called from four client processes.

Both servers replay graphs. grpc.aio's requests share a bidirectional stream, its fastest way, and
carry raw bytes. A fifth process pings, on a connection of its own.
"""

import asyncio
import itertools
import multiprocessing
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import grpc
import numpy
import torch
import uvloop

import aiotensor as at
from benchmarks.serving import models
from benchmarks.serving.contenders import Call, Graphed, as_arrays, capture_all, ours
from benchmarks.serving.load import Run, drive, p99_of

Client = tuple[Call, Callable[[], Awaitable[Any]]]
PROCESSES = 4


async def serve_ours(pipe: Connection) -> None:
    work, service = models.minilm(), at.Service()
    await service.expose(ours(work, graphs=True)).warm_up(*work.items)
    async with at.serve(service) as server:
        pipe.send(server.address)
        await server.serve_forever()


async def serve_grpc(pipe: Connection) -> None:
    work = models.minilm()
    batcher = Graphed(work, capture_all(work))

    async def embed(requests: AsyncIterator[bytes], context: Any) -> None:
        replies: asyncio.Queue[bytes] = asyncio.Queue()

        def reply(tag: bytes, done: asyncio.Future[numpy.ndarray]) -> None:
            replies.put_nowait(tag + done.result().tobytes())

        async def write() -> None:
            while True:
                await context.write(await replies.get())

        writer = asyncio.create_task(write())
        try:
            async for request in requests:
                ids, mask = numpy.frombuffer(request, numpy.int64, offset=8).reshape(2, -1)
                future: Any = batcher({"input_ids": ids, "attention_mask": mask})
                future.add_done_callback(partial(reply, request[:8]))
        finally:
            writer.cancel()

    async def ping(request: bytes, _: object) -> bytes:
        return request

    methods = {
        "embed": grpc.stream_stream_rpc_method_handler(embed),
        "ping": grpc.unary_unary_rpc_method_handler(ping),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("m", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    pipe.send(f"127.0.0.1:{port}")
    await server.wait_for_termination()


@asynccontextmanager
async def our_client(address: str) -> AsyncIterator[Client]:
    async with at.connect(address) as peer:
        yield partial(at.rpc_call, peer, "forward"), peer.ping


@asynccontextmanager
async def grpc_client(address: str) -> AsyncIterator[Client]:
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        requests: asyncio.Queue[bytes] = asyncio.Queue()
        waiting: dict[bytes, asyncio.Future[numpy.ndarray]] = {}
        tags, loop = itertools.count(), asyncio.get_running_loop()

        def call(item: dict[str, numpy.ndarray]) -> Awaitable[numpy.ndarray]:
            tag = next(tags).to_bytes(8)
            requests.put_nowait(b"".join((tag, item["input_ids"], item["attention_mask"])))
            waiting[tag] = loop.create_future()
            return waiting[tag]

        async def write() -> AsyncIterator[bytes]:
            while True:
                yield await requests.get()

        async def read() -> None:
            async for reply in channel.stream_stream("/m/embed")(write()):
                waiting.pop(reply[:8]).set_result(numpy.frombuffer(reply, numpy.float32, offset=8))

        reader = asyncio.create_task(read())
        yield call, partial(channel.unary_unary("/m/ping"), b"")
        reader.cancel()


WAYS = {
    "aiotensor, `graphs=True`": (at.run, serve_ours, our_client),
    "grpc.aio, graphs by hand": (uvloop.run, serve_grpc, grpc_client),
}


def _server(name: str, cudnn: bool, pipe: Connection) -> None:
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
    run, serve, _ = WAYS[name]
    run(serve(pipe))


def _client(name: str, pipe: Connection) -> None:
    """Does what it is told, on one loop: keeps so many requests in flight, or with none, pings."""
    run, _, connected = WAYS[name]
    items = models.minilm_items()
    items = items if connected is our_client else [*map(as_arrays, items)]

    async def obey() -> None:
        while True:
            address, clients, seconds, warm = pipe.recv()
            async with connected(address) as (call, ping):
                if clients:
                    result = await drive(call, items, clients, seconds, warm, ping=False)
                    result.results = {
                        n: numpy.array(row.tolist()) for n, row in [*result.results.items()][::8]
                    }
                else:
                    await ping()
                    await asyncio.sleep(warm)
                    result = Run(0, 0, await p99_of(ping, seconds), {})
            pipe.send(result)

    run(obey())


class Remote:
    """One way's processes. Make it before this process uses CUDA or grpc, since they are forked."""

    def __init__(self, name: str, cudnn: bool) -> None:
        self.address = None
        self.server = self._fork(_server, name, cudnn)
        self.clients = [self._fork(_client, name) for _ in range(PROCESSES + 1)]

    @staticmethod
    def _fork(target: Callable[..., None], *args: Any) -> tuple[Any, Connection]:
        context = multiprocessing.get_context("fork")
        mine, theirs = context.Pipe()
        (process := context.Process(target=target, args=(*args, theirs), daemon=True)).start()
        theirs.close()
        return process, mine

    def wait(self) -> None:
        self.address = self.server[1].recv()

    def measure(self, clients: int, seconds: float, warm: float) -> Run:
        shares = [0] + ([clients // PROCESSES] * PROCESSES if clients > 1 else [1])
        pipes = [pipe for _, pipe in self.clients[: len(shares)]]
        for pipe, share in zip(pipes, shares, strict=True):
            pipe.send((self.address, share, seconds, warm))
        pinger, *runs = [pipe.recv() for pipe in pipes]
        results = {index: row for run in runs for index, row in run.results.items()}
        return Run(sum(run.rate for run in runs), runs[0].latency, pinger.ping, results)

    def close(self) -> None:
        for process, _ in self.server, *self.clients:
            process.kill()
