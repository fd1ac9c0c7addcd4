from functools import partial
from multiprocessing import forkserver

import pytest
import pytest_asyncio
import torch

import aiotensor as at
from aiotensor._pool import process
from tests.handles import served
from tests.pool import forked


@pytest.fixture(scope="module")
def forked_workers():
    forkserver.ensure_running()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy host, OpenMP's threads wait long for each other.
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(process, "Popen", partial(forked.popen, []))
        yield
    torch.set_num_threads(threads)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_pool(forked_workers):
    async with at.spawn(3, served.service, devices="cpu", timeout=30) as pool:
        yield pool


@pytest_asyncio.fixture(loop_scope="module")
async def pool(shared_pool):
    """Three workers, in which a test must leave no object behind."""
    yield shared_pool
    await at.rpc_all(shared_pool, served.forget)
    for worker in shared_pool:
        await served.freed(worker)
