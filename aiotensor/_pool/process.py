"""A worker's process, and the guarantee that it ends.

Each worker is in a process group of its own, which Ctrl-C does not reach. The group's leader is a
guard that waits on a socket and kills the group when the parent's end closes. That takes no signal
handler, no GIL and no particular thread of the parent, and covers the worker's own children.
The guard also tells the worker of each SIGTERM that it gets, which shows that it was sent to all.
"""

import asyncio
import os
import signal
import socket
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from subprocess import DEVNULL, Popen, TimeoutExpired
from typing import NamedTuple

from aiotensor._transport.sockets import track

INDEX_VARIABLE = "AIOTENSOR_WORKER"

_GUARD = """# aiotensor: ends a worker with its parent
import os, signal
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"!"))
try:
    os.read(0, 1)
finally:
    os.killpg(0, signal.SIGKILL)"""

_WORKER = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from aiotensor._pool.worker import main; main(*map(int, sys.argv[1:3]))"
)

_TO_DIE = 5.0
"""How long to wait for a killed process. One that is stuck inside a driver may never go."""
_LOOKS = 4


class Environment(NamedTuple):
    """What a worker inherits."""

    environment: Mapping[str, str]
    directory: str
    path: Sequence[str]


class Process:
    """Starts at once. `control` is a socket whose other end is the worker's."""

    def __init__(self, index: int, surroundings: Environment) -> None:
        self._children: list[Popen[bytes]] = []
        self._stopped = False
        self.cleanup = cleanup = ExitStack()
        """Runs once the process is gone."""
        self.destroy = weakref.finalize(self, _destroy, os.getpid(), self._children, cleanup)
        """Kill the group, wait for it, and clean up. Blocks, unless `end` has returned."""
        try:
            tells, hears = socket.socketpair()
            with (
                tells,
                hears,
                self._pair() as (_, lifeline),
                self._pair() as (self.control, theirs),
            ):
                guard = [sys.executable, "-ISc", _GUARD]
                self._children.append(
                    Popen(guard, stdin=lifeline.fileno(), stdout=tells.fileno(), process_group=0)
                )
                passed = theirs.fileno(), hears.fileno()
                self._worker = Popen(
                    [sys.executable, "-c", _WORKER, *map(str, passed), *surroundings.path],
                    stdin=DEVNULL,
                    pass_fds=passed,
                    process_group=self._children[0].pid,
                    cwd=surroundings.directory,
                    env={**surroundings.environment, INDEX_VARIABLE: str(index)},
                )
                self._children.append(self._worker)
        except BaseException:
            self.destroy()
            raise
        self.pid = self._worker.pid

    @contextmanager
    def _pair(self) -> Iterator[tuple[socket.socket, socket.socket]]:
        ours, theirs = socket.socketpair()
        with theirs:
            yield self.cleanup.enter_context(track(ours)), theirs

    @property
    def fate(self) -> str:
        """How the process ended."""
        code = self._worker.returncode
        if code is None:
            return "did not end when it was killed"
        if code >= 0:
            return f"exited with status {code}"
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"

    @contextmanager
    def killed_if_stopped(self, timeout: float) -> Iterator[None]:
        """Stands in for heartbeats, while there is no link to carry them."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look(stopped_for: int) -> None:
            nonlocal timer
            stopped_for = stopped_for + 1 if self._is_stopped() else 0
            if stopped_for > _LOOKS:
                self.kill()
            timer = loop.call_later(timeout / _LOOKS, look, stopped_for)

        timer = loop.call_later(timeout / _LOOKS, look, 0)
        try:
            yield
        finally:
            timer.cancel()

    def _is_stopped(self) -> bool:
        if self._worker.returncode is not None:
            return False
        with suppress(ChildProcessError):
            pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid:
                self._stopped = os.WIFSTOPPED(status)
                if not (self._stopped or os.WIFCONTINUED(status)):
                    self._worker.returncode = os.waitstatus_to_exitcode(status)
        return self._stopped

    def kill(self) -> None:
        _kill(self._children)

    async def end(self, grace: float) -> None:
        """Ask the worker to exit, and kill it after `grace` seconds."""
        try:
            with suppress(OSError):
                self.control.shutdown(socket.SHUT_RDWR)
            await _exit_of([self._worker], 0 if self._is_stopped() else grace)
            self.kill()
            await _exit_of(self._children, _TO_DIE)
        except asyncio.CancelledError:
            self.kill()
            raise
        self._children.clear()
        self.destroy()


async def _exit_of(children: Sequence["Popen[bytes]"], timeout: float) -> None:
    waited = 0.0
    while any(child.poll() is None for child in children) and waited < timeout:
        pause = min(0.001 + waited / 2, 0.02)
        await asyncio.sleep(pause)
        waited += pause


def _kill(children: Sequence["Popen[bytes]"]) -> None:
    # The group's number can't be reused until its leader is reaped.
    if children and children[0].returncode is None:
        with suppress(OSError):
            os.killpg(children[0].pid, signal.SIGKILL)
    for child in children[1:]:
        child.kill()  # It may have left the group.


def _destroy(parent: int, children: Sequence["Popen[bytes]"], cleanup: ExitStack) -> None:
    if os.getpid() == parent:
        with cleanup, suppress(TimeoutExpired):
            _kill(children)
            for child in children:
                child.wait(_TO_DIE)
