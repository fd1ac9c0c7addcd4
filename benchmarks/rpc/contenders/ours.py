"""aiotensor, with default settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiotensor as at
from benchmarks.rpc.contenders import Client, Setup
from benchmarks.rpc.handlers import HANDLERS, count

run = at.run


def serve(setup: Setup) -> None:
    service = at.Service()
    for name, handler in (HANDLERS | {"echo_async": _echo_async, "count": count}).items():
        service.expose(handler, name=name)

    async def main() -> None:
        address = "tcp://127.0.0.1:0" if setup.link == "tcp" else f"unix://{setup.folder}/socket"
        async with at.serve(service, address, secret=setup.secret) as server:
            setup.publish(str(server.address))
            await server.serve_forever()

    at.run(main())


async def _echo_async(value: Any) -> Any:
    return value


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Client]:
    async with at.connect(await setup.address(), secret=setup.secret) as peer:

        async def stream(stop: int) -> AsyncIterator[int]:
            async with at.rpc_stream(peer, "count", stop) as items:
                async for item in items:
                    yield item

        lend = partial(at.rpc_call, peer.with_options(copy=False))
        yield Client(partial(at.rpc_call, peer), lend, stream)
