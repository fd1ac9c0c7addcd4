"""torch.multiprocessing: tensors as handles on a blocking pipe, with no queue's thread between."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from multiprocessing import connection
from typing import Any

import torch.multiprocessing

from benchmarks.rpc.contenders import Client, Setup
from benchmarks.rpc.handlers import HANDLERS


def serve(setup: Setup) -> None:
    torch.multiprocessing.current_process().authkey = setup.secret.encode()
    with connection.Listener(f"{setup.folder}/socket") as listener:
        setup.publish(listener.address)
        with listener.accept() as pipe, suppress(EOFError):
            while True:
                name, value = pipe.recv()
                # torch refuses to pass on memory that came from another process.
                reply = HANDLERS[name](value).clone()
                del value
                pipe.send(reply)


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Client]:
    torch.multiprocessing.current_process().authkey = setup.secret.encode()
    with connection.Client(await setup.address()) as pipe:

        async def call(name: str, value: Any) -> Any:
            pipe.send((name, value))
            return pipe.recv()

        yield Client(call)
