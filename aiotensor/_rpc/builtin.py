"""The requests that every callee answers, whatever it exposes."""

import asyncio
from typing import Any

from aiotensor._observe import figures, lag
from aiotensor._rpc.directory import Directory
from aiotensor._rpc.service import Handler


async def _describe(directory: Directory) -> dict[str, Any]:
    lag.figures()  # The first reading starts the probe, which then has its first turn.
    await asyncio.sleep(0)
    stats = figures.stats()
    stats["calls_running"] -= 1  # This request is none of the service's work.
    exposed, workers = await asyncio.gather(directory.exposed(), directory.workers())
    return {"exposed": exposed, "stats": stats, "workers": workers}


async def _release(directory: Directory) -> None:
    await directory.release()


PING = Handler(lambda: None)
DESCRIBE = Handler(_describe)
RELEASE = Handler(_release)
