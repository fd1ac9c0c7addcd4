"""Batched serving beside hand-written asyncio. Run: python -m benchmarks.serving

Needs CUDA. The models have seeded fp16 weights. Every contender has the same batch limit and 256
clients that each keep one request in flight, and its outputs are compared with a direct call's.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import grpc
import numpy
import torch
import uvloop
from torchvision.models import resnet50
from transformers import BertConfig, BertModel

import aiotensor as at
from benchmarks.tables import header, row

DEVICE, DTYPE = "cuda", torch.float16
CLIENTS, BATCH = 256, 64
TOKENS = 32
SECONDS = 1.5

Model = Callable[[torch.Tensor], torch.Tensor]
Call = Callable[[torch.Tensor], Awaitable[torch.Tensor]]


def resnet() -> Model:
    torch.manual_seed(0)
    model = resnet50(zero_init_residual=True).to(DEVICE, DTYPE).eval()
    return torch.inference_mode()(lambda images: model(images.to(DEVICE, non_blocking=True)))


def graphed(model: Model, example: torch.Tensor) -> Model:
    """`model` as a CUDA graph of a full batch, which takes the host no time to launch."""
    inputs, graph = example.to(DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = model(inputs)

    def replay(batch: torch.Tensor) -> torch.Tensor:
        inputs[: len(batch)].copy_(batch, non_blocking=True)
        graph.replay()
        return outputs[: len(batch)]

    return replay


def minilm() -> Model:
    torch.manual_seed(0)
    shape = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    bert = BertModel(BertConfig(num_attention_heads=12, **shape)).to(DEVICE, DTYPE).eval()

    @torch.inference_mode()
    def forward(ids: torch.Tensor) -> torch.Tensor:
        return bert(ids.to(DEVICE, non_blocking=True)).last_hidden_state.mean(1).float()

    return forward


def ours(model: Model, concurrency: int | None = None, **options: Any) -> Call:
    @at.batched(BATCH, **options)
    @at.offload(concurrency=concurrency)
    def forward(batch: torch.Tensor) -> torch.Tensor:
        return model(batch).to("cpu", non_blocking=True)

    return forward


class ByHand:
    """The usual batcher: a queue, and lanes that run what has gathered. No lanes: on the loop."""

    def __init__(self, model: Model, lanes: int) -> None:
        self.model, self.threaded = model, lanes > 0
        self.queue: asyncio.Queue[tuple[torch.Tensor, asyncio.Future[Any]]] = asyncio.Queue()
        self.lanes = [asyncio.create_task(self.lane()) for _ in range(lanes or 1)]

    def __call__(self, item: torch.Tensor) -> Awaitable[torch.Tensor]:
        future = asyncio.get_running_loop().create_future()
        self.queue.put_nowait((item, future))
        return future

    async def lane(self) -> None:
        stream = torch.cuda.Stream()

        def run(items: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            with torch.cuda.stream(stream):
                return self.model(torch.stack(items)).cpu().unbind()

        while True:
            calls = [await self.queue.get()]
            calls += (self.queue.get_nowait() for _ in range(min(BATCH - 1, self.queue.qsize())))
            items, futures = zip(*calls, strict=True)
            rows = await asyncio.to_thread(run, items) if self.threaded else run(items)
            for future, value in zip(futures, rows, strict=True):
                future.set_result(value)
            await asyncio.sleep(0)


async def saturate(
    call: Call, items: torch.Tensor, expected: torch.Tensor, ping: Callable[[], Awaitable[Any]]
) -> tuple[float, float]:
    """Requests a second once warm, and the 99th percentile of a ping meanwhile, in ms."""
    served, running, pings = 0, True, []

    async def client(item: torch.Tensor) -> torch.Tensor:
        nonlocal served
        while True:
            result = await call(item)
            served += 1
            if not running:
                return result

    clients = asyncio.gather(*map(client, items))
    while served < 8 * CLIENTS and not clients.done():
        await asyncio.sleep(0.2)
    start, before = time.perf_counter(), served
    while (sent := time.perf_counter()) < start + SECONDS:
        await ping()
        pings.append(time.perf_counter() - sent)
        await asyncio.sleep(0.003)
    rate, running = (served - before) / (time.perf_counter() - start), False
    error = (torch.stack(await clients) - expected).float().norm(dim=1)
    assert (error < 0.02 * expected.float().norm(dim=1)).all(), "a client got a wrong result"
    assert error.median() < 0.3 * (expected - expected.mean(0)).float().norm(dim=1).median()
    return rate, float(numpy.percentile(pings, 99)) * 1e3


async def lone(calls: dict[str, Call], item: torch.Tensor) -> dict[str, float]:
    """The median time of a request with no other in flight, in ms. The ways take turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(4):
        for name, call in calls.items():
            for _ in range(15):
                start = time.perf_counter()
                await call(item)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) * 1e3 for name, each in times.items()}


def direct(model: Model) -> Call:
    async def call(item: torch.Tensor) -> torch.Tensor:
        return model(item[None])[0].cpu()

    return call


def reference(model: Model, items: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(batch).cpu() for batch in items.split(BATCH)])


def images(label: str, model: Model, items: torch.Tensor, lanes: int) -> None:
    expected, resident = reference(model, items), items[:BATCH].to(DEVICE)
    start = time.perf_counter()
    for _ in range(49):
        model(resident)
    model(resident).cpu()
    ceiling = 50 * BATCH / (time.perf_counter() - start)

    async def measure(make: Callable[[], Call]) -> tuple[float, float]:
        return await saturate(make(), items, expected, partial(asyncio.sleep, 0))

    header(label, "Images a second", "Of the ceiling", "p99 of a turn of the loop, ms")
    row("data already on the device", f"{ceiling:,.0f}", "100%", "")
    option, value = ("concurrency", lanes) if lanes > 1 else ("device", DEVICE)
    for name, run, make in (
        ("aiotensor", at.run, partial(ours, model)),
        (f"aiotensor, `{option}={value!r}`", at.run, partial(ours, model, **{option: value})),
        ("by hand, blocking", uvloop.run, partial(ByHand, model, 0)),
        (f"by hand, `to_thread`, {lanes} at a time", uvloop.run, partial(ByHand, model, lanes)),
    ):
        rate, ping = run(measure(make))
        row(name, f"{rate:,.0f}", f"{rate / ceiling:.0%}", f"{ping:.1f}")


def resnets() -> None:
    model, shades = resnet(), torch.rand(CLIENTS, 3, 1, 1)
    items = (torch.randn(CLIENTS, 3, 224, 224) * shades).to(DTYPE)
    images("ResNet-50", model, items, lanes=3)
    ways = {"direct": direct(model), "batched": ours(model)}
    show_lone("ResNet-50", at.run(lone(ways, items[0])))
    images("ResNet-50 as a CUDA graph", graphed(model, items[:BATCH]), items, lanes=1)


def show_lone(model: str, times: dict[str, float]) -> None:
    header(f"A lone {model} request", "ms", "Over a direct call")
    for name, value in times.items():
        row(name, f"{value:.2f}", f"{value - times['direct']:+.2f}")


def serve_ours(pipe: Connection, in_front: bool = False) -> None:
    """`in_front` only batches, for a server that then has a GIL to itself for the model."""
    service = at.Service()

    async def main() -> None:
        if not in_front:
            model = minilm()
            service.expose(ours(model))
            service.expose(at.offload(lambda batch: model(batch).cpu()), name="whole")
        else:
            peer = await at.connect(pipe.recv())
            service.expose(at.batched(BATCH)(partial(at.rpc_call, peer, "whole")), name="forward")
        async with at.serve(service) as server:
            pipe.send(server.address)
            await server.serve_forever()

    at.run(main())


def serve_grpc(pipe: Connection) -> None:
    """Requests share a bidirectional stream, which is grpc.aio's fastest way."""

    async def main() -> None:
        batcher = ByHand(minilm(), lanes=1)

        async def embed(requests: AsyncIterator[bytes], _: object) -> AsyncIterator[bytes]:
            replies: asyncio.Queue[bytes] = asyncio.Queue()

            def reply(tag: bytes, done: asyncio.Future[torch.Tensor]) -> None:
                replies.put_nowait(tag + done.result().numpy().tobytes())

            async def read() -> None:
                async for request in requests:
                    ids = torch.frombuffer(bytearray(request[8:]), dtype=torch.int64)
                    asyncio.ensure_future(batcher(ids)).add_done_callback(
                        partial(reply, request[:8])
                    )

            reader = asyncio.create_task(read())
            while not reader.done():
                yield await replies.get()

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

    uvloop.run(main())


@asynccontextmanager
async def grpc_client(address: str) -> AsyncIterator[tuple[Call, Callable[[], Awaitable[Any]]]]:
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        requests: asyncio.Queue[bytes] = asyncio.Queue()
        waiting: dict[bytes, asyncio.Future[torch.Tensor]] = {}
        tags = itertools.count()

        def call(item: torch.Tensor) -> Awaitable[torch.Tensor]:
            tag = next(tags).to_bytes(8)
            requests.put_nowait(tag + item.numpy().tobytes())
            waiting[tag] = asyncio.get_running_loop().create_future()
            return waiting[tag]

        async def write() -> AsyncIterator[bytes]:
            while True:
                yield await requests.get()

        async def read() -> None:
            async for reply in channel.stream_stream("/m/embed")(write()):
                value = torch.frombuffer(bytearray(reply[8:]), dtype=torch.float32)
                waiting.pop(reply[:8]).set_result(value)

        reader = asyncio.create_task(read())
        yield call, partial(channel.unary_unary("/m/ping"), b"")
        reader.cancel()


@asynccontextmanager
async def our_client(address: str) -> AsyncIterator[tuple[Call, Callable[[], Awaitable[Any]]]]:
    async with at.connect(address) as peer:
        yield partial(at.rpc_call, peer, "forward"), peer.ping


def embeddings(our_pipe: Connection, grpc_pipe: Connection, front_pipe: Connection) -> None:
    model, items = minilm(), torch.randint(1000, 30000, (CLIENTS, TOKENS))
    expected = reference(model, items)
    our_address, grpc_address = our_pipe.recv(), grpc_pipe.recv()
    front_pipe.send(our_address)

    async def measure(client: Any) -> tuple[float, float]:
        async with client as (call, ping):
            return await saturate(call, items, expected, ping)

    async def measure_lone() -> dict[str, float]:
        async with our_client(our_address) as (call, _), grpc_client(grpc_address) as (peer, _):
            ways = {"direct": direct(model), "batched": ours(model), "batched, by RPC": call}
            return await lone(ways | {"grpc.aio": peer}, items[0])

    header("MiniLM-sized, in another process", "Requests a second", "Ping p99, ms")
    for name, run, client in (
        ("aiotensor", at.run, our_client(our_address)),
        ("aiotensor, batched in a process in front", at.run, our_client(front_pipe.recv())),
        ("grpc.aio, batched by hand, `to_thread`", uvloop.run, grpc_client(grpc_address)),
    ):
        rate, ping = run(measure(client))
        row(name, f"{rate:,.0f}", f"{ping:.1f}")
    show_lone("MiniLM-sized", at.run(measure_lone()))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(3)]
    servers = [
        context.Process(target=serve, args=(theirs,), daemon=True)
        for serve, (_, theirs) in zip(
            (serve_ours, serve_grpc, partial(serve_ours, in_front=True)), pipes, strict=True
        )
    ]
    for server, (_, theirs) in zip(servers, pipes, strict=True):
        server.start()
        theirs.close()
    try:
        embeddings(*(mine for mine, _ in pipes))
    finally:
        for server in servers:
            server.kill()
    resnets()


if __name__ == "__main__":
    main()
