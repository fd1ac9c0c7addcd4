"""Workers forked from a server that has imported torch, for the tests that go through many."""

import os
import socket
import subprocess
from contextlib import ExitStack

from aiotensor._pool import worker
from tests.dist.ranks import forks


def _work(sockets, group, environment):
    os.setpgid(0, group)
    os.environ.update(environment)
    worker.main(*(sock.detach() for sock in sockets))


class ForkedWorker:
    """As much of a `Popen` as a pool uses. It is no child of ours, so a stop goes unseen."""

    def __init__(self, pass_fds, process_group, env, **_):
        with ExitStack() as copies:
            sockets = [copies.enter_context(socket.socket(fileno=os.dup(fd))) for fd in pass_fds]
            self._process = forks.Process(target=_work, args=(sockets, process_group, env))
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout):
        self._process.join(timeout)


def popen(started, command, **options):
    """Starts a guard as ever, and forks a worker."""
    if "pass_fds" not in options:
        return subprocess.Popen(command, **options)
    started.append(ForkedWorker(**options))
    return started[-1]
