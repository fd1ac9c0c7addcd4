import asyncio
import os
from contextlib import suppress
from pathlib import Path


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def _status(pid):
    """The state, parent and group of a process, or None."""
    with suppress(OSError):
        state, parent, group = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:3]
        return state, int(parent), int(group)
    return None


def running(pid):
    status = _status(pid)
    return status is not None and status[0] not in "ZX"


def children():
    """This process's children, zombies too."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return {pid for pid in pids if (status := _status(pid)) and status[1] == os.getpid()}
