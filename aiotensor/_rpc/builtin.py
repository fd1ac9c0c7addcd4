"""The requests that every callee answers, whatever it exposes."""

import asyncio
from typing import Any

from aiotensor._rpc.directory import HandlerTable
from aiotensor._rpc.service import Handler
from aiotensor._telemetry import lag, metrics


async def _describe(directory: HandlerTable) -> dict[str, Any]:
    lag.figures()  # The first reading starts the probe, which then has its first turn.
    await asyncio.sleep(0)
    stats = metrics.stats()
    stats["calls_running"] -= 1  # This request is none of the service's work.
    exposed, workers = await asyncio.gather(directory.exposed(), directory.workers())
    return {"exposed": exposed, "stats": stats, "workers": workers}


async def _release(directory: HandlerTable) -> None:
    await directory.release()


PING = Handler(lambda: None)
DESCRIBE = Handler(_describe)
RELEASE = Handler(_release)
