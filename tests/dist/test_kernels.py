"""Works that are kernels, as NCCL's are, on a simulated device that the test holds back."""

import asyncio
import gc
import sys
import weakref

import pytest
import torch.distributed as dist

import aiotensor as at
from aiotensor._futures import work
from aiotensor.dist._ordering import queue_of
from tests.dist import groups, ranks

pytestmark = pytest.mark.timeout(20)

TIMEOUT, COMM_ERROR = 1, 2


@pytest.fixture
async def group(sim_devices, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ranks.LOOPBACK)
    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # torch replaces it.
    dist.init_process_group(groups.Kernels.register(), store=dist.HashStore(), rank=0, world_size=1)
    sim_devices.auto = True
    await at.dist.all_reduce(sim_devices.tensor([0.0]))
    await queue_of(dist.group.WORLD).drained()
    sim_devices.auto = False
    yield dist.group.WORLD
    dist.destroy_process_group()


def wrapped(tensor):
    return at.wrap(dist.all_reduce(tensor, async_op=True))


@pytest.mark.parametrize("start", [at.dist.all_reduce, wrapped])
async def test_done_waits_for_the_kernel_and_the_callers_stream_does_not(sim_devices, group, start):
    x = sim_devices.tensor([1.0])
    future = start(x)
    sim_devices.advance(sim_devices.public_stream(sim_devices.current_stream(0)))
    await asyncio.sleep(0.02)
    assert not future.done()
    sim_devices.advance()
    await future
    assert x.item() == 1


async def test_the_future_is_set_at_once(sim_devices, group):
    future = at.dist.all_reduce(sim_devices.tensor([1.0]))
    y = await future.ordered() + 1
    assert not future.done()
    assert y.item() == 2
    await future


@pytest.mark.parametrize("start", [at.dist.all_reduce, wrapped])
@pytest.mark.parametrize("aborted", [False, True])
@pytest.mark.parametrize(("code", "cause"), [(TIMEOUT, "timed out"), (COMM_ERROR, "dead or cut")])
async def test_a_verdict_fails_the_future_whether_or_not_the_kernel_ends(
    sim_devices, group, start, aborted, code, cause
):
    x = sim_devices.tensor([1.0])
    future = start(x)
    group.works[0].verdict.set_result(code)
    if aborted:
        sim_devices.advance()
    with pytest.raises(dist.DistBackendError, match=cause):
        await future
    sim_devices.synchronize(group.stream.record_event())


async def test_an_objects_bytes_are_read_only_after_their_kernel(sim_devices, group):
    assert await at.dist.all_gather_object("x" * 5000) == ["x" * 5000]
    assert not sim_devices.races


async def test_kernels_behind_a_failed_one_fail_too(sim_devices, group):
    first = at.dist.all_reduce(sim_devices.tensor([1.0]))
    group.works[0].verdict.set_result(TIMEOUT)
    second = at.dist.all_reduce(sim_devices.tensor([1.0]))
    sim_devices.advance()
    errors = await asyncio.gather(first, second, return_exceptions=True)
    assert [type(error) for error in errors] == [dist.DistBackendError] * 2


async def test_a_cancelled_collective_holds_its_memory_until_the_kernel_ends(sim_devices, group):
    x = sim_devices.tensor([1.0])
    alive = weakref.ref(x)
    at.dist.all_reduce(x).cancel()
    del x
    group.works[0]._written = None
    await asyncio.sleep(0.01)
    gc.collect()
    assert alive() is not None
    sim_devices.advance()
    async with asyncio.timeout(5):
        while alive() is not None:
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("code", [0, COMM_ERROR])
async def test_a_wrapped_work_that_waited_long_waits_for_its_verdict(
    sim_devices, group, monkeypatch, code
):
    monkeypatch.setattr(work, "_SUSPECT", 0)
    monkeypatch.setattr(work, "_VERDICT_WAIT", 60)
    future = wrapped(sim_devices.tensor([1.0]))
    sim_devices.advance()
    await asyncio.sleep(0.02)
    assert not future.done()
    group.works[0].verdict.set_result(code)
    await asyncio.wait([future])
    assert isinstance(future.exception(), dist.DistBackendError) == bool(code)


@pytest.fixture
def communicator(group, monkeypatch):
    """Makes `group` one that can be asked, as NCCL's are."""
    made = groups.Communicator()
    monkeypatch.setattr(group, "_get_backend", lambda device: made, raising=False)
    work._known.clear()
    return made


@pytest.mark.parametrize("start", [at.dist.all_reduce, wrapped])
@pytest.mark.parametrize("verdict", [None, 0])
async def test_a_kernel_that_the_program_aborted_is_no_success(
    sim_devices, group, communicator, start, verdict
):
    x = sim_devices.tensor([1.0])
    future = start(x)
    communicator.aborted = True
    sim_devices.advance()
    if verdict is not None:
        group.works[0].verdict.set_result(verdict)
    with pytest.raises(dist.DistBackendError, match="aborted"):
        await future


@pytest.mark.parametrize("code", [0, COMM_ERROR])
async def test_after_the_watchdog_has_failed_even_a_young_work_waits_for_its_verdict(
    sim_devices, group, communicator, code
):
    future = wrapped(sim_devices.tensor([1.0]))
    communicator.aborted, communicator.error = True, TIMEOUT
    sim_devices.advance()
    await asyncio.sleep(0.02)
    assert not future.done()
    group.works[0].verdict.set_result(code)
    await asyncio.wait([future])
    assert isinstance(future.exception(), dist.DistBackendError) == bool(code)
