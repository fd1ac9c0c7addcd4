import asyncio
import inspect

import aiotensor as at


async def until(condition):
    """Wait for `condition()`, which may be awaitable, to be true."""
    async with asyncio.timeout(20):
        while not (await value if inspect.isawaitable(value := condition()) else value):
            await asyncio.sleep(0.005)


async def logged(peer, entry):
    """Wait for an entry in the server's log, which is emptied on the way."""

    async def found():
        return entry in await at.rpc_call(peer, "take_log")

    await until(found)
