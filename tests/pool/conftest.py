import os
from functools import partial
from multiprocessing import forkserver

import pytest

from aiotensor._pool import process
from tests.pool import forked
from tests.pool.support import children

collect_ignore_glob = [] if os.path.isdir("/proc/self") else ["test_*.py"]


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = children()
    yield
    assert children() <= before


@pytest.fixture(scope="session")
def fork_server():
    forkserver.ensure_running()


@pytest.fixture
def forked_workers(fork_server, monkeypatch):
    started = []
    monkeypatch.setattr(process, "Popen", partial(forked.popen, started))
    yield started
    assert started and None not in [each.poll() for each in started]
