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
from typing import NamedTuple, Self

from aiotensor._futures.timeouts import StallTimer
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

_KILL_TIMEOUT = 5.0
"""How long to wait for a killed process. One that is stuck inside a driver may never go."""


class Environment(NamedTuple):
    """What a worker inherits."""

    variables: Mapping[str, str]
    directory: str
    path: Sequence[str]
    threads: int
    """For all of a pool's workers together."""

    def for_one_of(self, workers: int) -> Self:
        share = str(max(1, self.threads // workers))
        return self._replace(variables={"OMP_NUM_THREADS": share, **self.variables})


class GuardedProcess:
    """Starts at once. `control` is a socket whose other end is the worker's."""

    def __init__(self, index: int, environment: Environment) -> None:
        self._children: list[Popen[bytes]] = []
        self._stopped = False
        self.cleanup = cleanup = ExitStack()
        """Runs once the process is gone."""
        self.destroy = weakref.finalize(self, _destroy, os.getpid(), self._children, cleanup)
        """Kill the group, wait for it, and clean up. Blocks, unless `end` has returned."""
        try:
            guard_end, worker_end = socket.socketpair()
            with (
                guard_end,
                worker_end,
                self._pair() as (_, lifeline),
                self._pair() as (self.control, theirs),
            ):
                guard = [sys.executable, "-ISc", _GUARD]
                self._children.append(
                    Popen(
                        guard, stdin=lifeline.fileno(), stdout=guard_end.fileno(), process_group=0
                    )
                )
                passed = theirs.fileno(), worker_end.fileno()
                self._worker = Popen(
                    [sys.executable, "-c", _WORKER, *map(str, passed), *environment.path],
                    stdin=DEVNULL,
                    pass_fds=passed,
                    process_group=self._children[0].pid,
                    cwd=environment.directory,
                    env={**environment.variables, INDEX_VARIABLE: str(index)},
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
    def exit_reason(self) -> str:
        """How the process ended."""
        code = self._worker.returncode
        if code is None:
            return "did not end when it was killed"
        if code >= 0:
            return f"exited with status {code}"
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"

    @contextmanager
    def killed_if_stopped(self, timeout: float) -> Iterator[None]:
        """Stands in for heartbeats, while there is no connection to carry them."""
        timer = StallTimer(timeout, self.kill, self._is_stopped)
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
        """Wait for the worker to exit, and kill it after `grace` seconds."""
        try:
            await _exit_of([self._worker], 0 if self._is_stopped() else grace)
            self.kill()
            await _exit_of(self._children, _KILL_TIMEOUT)
        except asyncio.CancelledError:
            self.kill()
            raise
        self._children.clear()
        self.destroy()


async def _exit_of(children: Sequence["Popen[bytes]"], timeout: float) -> None:
    """Poll, since asyncio watches only its own subprocesses. A held loop uses up no `timeout`."""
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
                child.wait(_KILL_TIMEOUT)
