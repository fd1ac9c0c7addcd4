"""pyzmq: an asyncio caller, a blocking callee, and zero-copy frames for tensors."""

import asyncio
import itertools
import pickle
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import zmq
import zmq.asyncio

from benchmarks.rpc.contenders import Client, Setup
from benchmarks.rpc.contenders.pickling import dumps
from benchmarks.rpc.handlers import HANDLERS


def _frames(value: Any) -> list[Any]:
    buffers: list[Any] = []
    return [dumps(value, buffers), *buffers]


def _socket(context: Any) -> Any:
    socket = context.socket(zmq.DEALER)
    socket.hwm = socket.linger = 0
    return socket


def serve(setup: Setup) -> None:
    socket = _socket(zmq.Context())
    socket.bind("tcp://127.0.0.1:*" if setup.link == "tcp" else f"ipc://{setup.folder}/socket")
    setup.publish(socket.last_endpoint.decode())
    while True:
        head, *buffers = socket.recv_multipart(copy=False)
        number, name, value = pickle.loads(head, buffers=buffers)
        socket.send_multipart(_frames((number, HANDLERS[name](value))), copy=False)
        del buffers, value


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Client]:
    socket = _socket(zmq.asyncio.Context())
    socket.connect(await setup.address())
    loop = asyncio.get_running_loop()
    numbers = itertools.count()
    pending: dict[int, asyncio.Future[Any]] = {}

    async def read() -> None:
        while True:
            head, *buffers = await socket.recv_multipart(copy=False)
            number, value = pickle.loads(head, buffers=buffers)
            pending.pop(number).set_result(value)
            del buffers, value

    def call(name: str, value: Any) -> asyncio.Future[Any]:
        number = next(numbers)
        pending[number] = reply = loop.create_future()
        socket.send_multipart(_frames((number, name, value)), copy=False)
        return reply

    async with asyncio.TaskGroup() as tasks:
        reader = tasks.create_task(read())
        yield Client(call)
        reader.cancel()
    socket.close()
