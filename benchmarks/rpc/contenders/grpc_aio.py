"""grpc.aio: raw bytes on one bidirectional stream, which is faster than unary calls."""

import asyncio
import pickle
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
import uvloop

from benchmarks.rpc.contenders import Client, Setup
from benchmarks.rpc.contenders.pickling import dumps
from benchmarks.rpc.handlers import HANDLERS

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
]


async def _calls(requests: AsyncIterator[bytes], context: Any) -> None:
    async for request in requests:
        name, value = pickle.loads(request)
        await context.write(dumps(HANDLERS[name](value)))


async def _count(request: bytes, context: Any) -> None:
    for item in range(int(request)):
        await context.write(b"%d" % item)


def serve(setup: Setup) -> None:
    async def main() -> None:
        server = grpc.aio.server(options=_OPTIONS)
        methods = {
            "calls": grpc.stream_stream_rpc_method_handler(_calls),
            "count": grpc.unary_stream_rpc_method_handler(_count),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", methods)])
        if setup.link == "tcp":
            address = f"ipv4:127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        else:
            server.add_insecure_port(address := f"unix://{setup.folder}/socket")
        await server.start()
        setup.publish(address)
        await server.wait_for_termination()

    uvloop.run(main())


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Client]:
    loop = asyncio.get_running_loop()
    outgoing: asyncio.Queue[bytes] = asyncio.Queue()
    pending: deque[asyncio.Future[Any]] = deque()

    async def write() -> None:
        while True:
            await calls.write(await outgoing.get())

    async def read() -> None:
        while True:
            value = pickle.loads(await calls.read())
            pending.popleft().set_result(value)

    def call(name: str, value: Any) -> asyncio.Future[Any]:
        pending.append(loop.create_future())
        outgoing.put_nowait(dumps((name, value)))
        return pending[-1]

    async def stream(stop: int) -> AsyncIterator[int]:
        async for item in channel.unary_stream("/bench/count")(b"%d" % stop):
            yield int(item)

    channel = grpc.aio.insecure_channel(await setup.address(), options=_OPTIONS)
    async with channel, asyncio.TaskGroup() as group:
        calls = channel.stream_stream("/bench/calls")()
        tasks = [group.create_task(write()), group.create_task(read())]
        yield Client(call, stream=stream)
        for task in tasks:
            task.cancel()
