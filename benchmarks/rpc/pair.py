"""One contender's two processes. If they fail or hang, only their own rows are lost."""

import asyncio
import json
import os
import secrets
import signal
import sys
import tempfile
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.rpc.contenders import CONTENDERS
from benchmarks.rpc.rows import Row

_ROOT = Path(__file__).parents[2]


class Pair:
    def __init__(self, contender: str, rows: list[Row], seconds: float, log: Path) -> None:
        self.contender = contender
        self._rows = rows
        self._seconds = seconds
        self._log = log
        self._children: list[Process] = []

    async def start(self) -> None:
        """The processes load their libraries, and then sleep until `results` is called."""
        self._folder = tempfile.TemporaryDirectory(prefix="bench", ignore_cleanup_errors=True)
        orders = {
            "contender": self.contender,
            "rows": [row.name for row in self._rows],
            "seconds": self._seconds,
            "folder": self._folder.name,
        }
        env = os.environ | CONTENDERS[self.contender].env
        env["BENCHMARK_SECRET"] = secrets.token_hex()
        with self._log.open("a") as log:
            for role in ("callee", "caller"):
                child = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "benchmarks.rpc.child"),
                    json.dumps(orders | {"role": role}),
                    stdin=PIPE,
                    stdout=PIPE,
                    stderr=log,
                    env=env,
                    cwd=_ROOT,
                    start_new_session=True,
                )
                self._children.append(child)
        self.ready = asyncio.gather(*map(self._read, self._children))

    async def _read(self, child: Process) -> Any:
        assert child.stdout is not None
        line = await child.stdout.readline()
        return json.loads(line) if line else None

    async def results(
        self, patience: float, limit: float
    ) -> AsyncIterator[tuple[Row, dict[str, Any]]]:
        """Each row's figures or error. A row may take `patience` seconds, and all `limit`."""
        deadline = time.monotonic() + limit
        failure = None
        for row in self._rows:
            if failure is None:
                try:
                    async with asyncio.timeout(min(patience, deadline - time.monotonic())):
                        figures = await self._next(first=row is self._rows[0])
                    failure = None if figures else f"a process ended; see {self._log.name}"
                except TimeoutError:
                    failure = f"time ran out at row {row.name}"
            yield row, {"error": failure} if failure else figures

    async def _next(self, first: bool) -> Any:
        if first:
            if None in await self.ready:
                return None
            for child in self._children:
                assert child.stdin is not None
                child.stdin.write(b"\n")
        return await self._read(self._children[1])

    async def stop(self, grace: float = 0) -> None:
        if grace:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._children[1].wait(), grace)
        for child in self._children:
            if child.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        await asyncio.gather(*(child.wait() for child in self._children))
        self._folder.cleanup()
