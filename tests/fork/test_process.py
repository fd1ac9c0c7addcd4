"""A forked child is an ordinary process."""

import asyncio
import signal
from contextlib import ExitStack

import pytest
import pytest_asyncio
import torch

import aiotensor as at
from tests.fork import served
from tests.fork.support import descriptors, in_child

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create"
)
in_the_module = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("run", [at.run, asyncio.run])
def test_a_child_has_default_signals_and_none_of_the_parents_sockets(run):
    def users(*_):
        pass

    def look():
        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
        defaults = signal.default_int_handler, signal.SIG_DFL, signal.SIG_DFL, users
        assert tuple(map(signal.getsignal, numbers)) == defaults
        assert signal.set_wakeup_fd(-1) == -1
        assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == mask
        return {each for each in descriptors() if each.startswith("socket")}

    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
        async with at.serve(served.service) as server, at.connect(server.address) as peer:
            serving = asyncio.create_task(server.serve_forever())
            await peer.ping()
            ours = descriptors() - before
            assert not ours & in_child(look)
            assert not ours & await at.to_thread(in_child, look)
            assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == mask
            assert await at.rpc_call(peer, "echo", 1) == 1
            serving.cancel()

    before, mask = descriptors(), signal.pthread_sigmask(signal.SIG_BLOCK, ())
    previous = (
        signal.signal(signal.SIGUSR2, users),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        run(main())
    finally:
        signal.signal(signal.SIGUSR2, previous[0])
        signal.signal(signal.SIGINT, previous[1])


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["server", "worker"])
async def target(request):
    """Each test that uses it shows too that the ones before it did not stop it."""
    if request.param == "worker":
        async with at.spawn(1, served.service, devices=["cpu"], timeout=60) as pool:
            yield pool[0]
            assert pool.stats()["worker_restarts"] == 0
    else:
        async with at.serve(served.service) as server, at.connect(server.address) as peer:
            serving = asyncio.create_task(server.serve_forever())
            yield peer
            assert not serving.done()
            serving.cancel()


@in_the_module
@pytest.mark.parametrize("where", ["on_the_loop", "on_a_thread"])
@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (["terminate_at_once"], {-signal.SIGTERM}),
        (["overrun_pool", "fork"], ([1, 2], [False])),
        (["executor"], (3, [0])),
        (["own_runtime"], ([1 << 21] * 3, False)),
    ],
    ids=lambda job: job[0] if isinstance(job, list) else "",
)
async def test_children_of_a_handler_work_and_end_cleanly(target, where, job, expected):
    assert await at.rpc_call(target, where, *job) == expected


@in_the_module
async def test_a_pool_that_spawns(target):
    assert await at.rpc_call(target, "on_a_thread", "overrun_pool", "spawn") == ([1, 2], [False])


@in_the_module
@pytest.mark.parametrize("where", ["on_the_loop", "on_a_thread"])
async def test_a_data_loader_leaves_a_received_tensor_alone(target, where):
    rows = torch.ones(4, 1 << 15)
    for _ in range(3):  # Then it travels in shared memory.
        await at.rpc_call(target, "echo", rows)
    assert await at.rpc_call(target, where, "load", rows) == ([1 << 18] * 2, 1 << 17)


def test_a_program_that_the_loop_starts_has_its_pipes_and_no_blocked_signal():
    """uvloop forks to start one, so the hooks run there too."""

    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
        command = "grep", "SigBlk", "/proc/self/status"
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        return (await process.communicate())[0]

    assert int(at.run(main()).split()[1], 16) == 0


async def test_a_childs_own_server_drains_on_sigterm():
    async def childs():
        server = await at.serve(served.service)
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGTERM)
        await server.serve_forever()
        return "drained"

    async with at.serve(served.service) as server:
        serving = asyncio.create_task(server.serve_forever())
        await asyncio.sleep(0)
        assert in_child(lambda: at.run(childs())) == "drained"
        serving.cancel()


async def test_a_child_inherits_no_deadline():
    async with at.serve(served.service) as server, at.connect(server.address) as peer:
        with ExitStack() as children:
            served.late[:] = children, server.address
            await peer.ping()
            hurried = at.rpc_call(peer.with_options(timeout=0.3), "fork_for_later")
            await asyncio.gather(hurried, asyncio.sleep(0.3), return_exceptions=True)
            assert await at.to_thread(served.late.pop()) == "in time"


async def test_a_child_has_a_timer_of_its_own_and_not_its_parents(sim_devices):
    async def waited_for():
        future = at.ready(sim_devices.tensor([1]))
        for _ in range(20):  # The poller has gone from spinning to its timer.
            await asyncio.sleep(0.001)
        sim_devices.advance()
        return (await asyncio.wait_for(future, 20)).item()

    assert await waited_for() == 1
    assert "anon_inode:[timerfd]" in descriptors() - in_child(descriptors)
    assert in_child(lambda: at.run(waited_for())) == 1
    assert await waited_for() == 1
