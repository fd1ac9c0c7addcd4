"""NCCL's corners, with two ranks that share one GPU."""

import asyncio
import functools
import os
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import aiotensor as at
from tests.dist import ranks
from tests.dist.test_backends import use_one_gpu

pytestmark = pytest.mark.gpu


def launch(main, *args, **env):
    with tempfile.TemporaryDirectory() as folder:
        reports = ranks.launch(functools.partial(_rank, main), 2, folder, *args, env=lambda _: env)
    assert ranks.results(reports)[0] is None


async def _rank(main, rank, size, folder, *args):
    """Leaves at once in the end: a broken group may not survive a tidy exit."""
    use_one_gpu(rank)
    signals = dist.FileStore(os.path.join(folder, "signals"), -1)
    store = dist.FileStore(os.path.join(folder, "store"), size)
    start = functools.partial(dist.init_process_group, store=store, rank=rank, world_size=size)
    try:
        await main(rank, start, signals, *args)
        ranks.report("returned", None)
    finally:
        signals.set(f"ended/{rank}", "")
    await ranks.signalled(signals, "ended/0", "ended/1")
    os._exit(0)


def ones():
    return torch.ones(4, device="cuda")


def wrapped(group=None):
    return at.wrap(dist.all_reduce(ones(), group=group, async_op=True))


STARTS = {
    "tensor": lambda: at.dist.all_reduce(ones()),
    "object": lambda: at.dist.all_gather_object(1),
    "wrapped": wrapped,
}


async def all_fail(futures):
    errors = await asyncio.wait_for(asyncio.gather(*futures, return_exceptions=True), 30)
    assert all(isinstance(error, dist.DistBackendError) for error in errors), errors


async def a_rank_goes_silent(rank, start, signals, kind):
    start("nccl")
    await STARTS[kind]()
    if rank == 0:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        await all_fail([STARTS[kind](), STARTS[kind]()])


@pytest.mark.parametrize("kind", STARTS)
def test_a_timeout_with_blocking_waits(kind):
    launch(a_rank_goes_silent, kind, TORCH_NCCL_BLOCKING_WAIT="1")


async def works_are_issued_up_to_an_abort(rank, start, signals):
    start("nccl")
    other = dist.new_group()
    await asyncio.gather(wrapped(), wrapped(other))
    if rank == 0:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        futures = []
        with pytest.raises(dist.DistBackendError, match="aborted"):
            while len(futures) < 500:
                futures.append(wrapped())
                await asyncio.sleep(0.03)
        await all_fail(futures)
        signals.set("aborted", "")
    await ranks.signalled(signals, "aborted")
    assert (await wrapped(other))[0].tolist() == [2] * 4


def test_no_wrapped_work_before_the_watchdogs_abort_succeeds():
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "50"}
    launch(works_are_issued_up_to_an_abort, **env)


async def the_program_aborts(rank, start, signals, how):
    start("nccl")
    await STARTS["tensor"]()
    await STARTS["tensor"]()
    if rank == 0:
        group = dist.group.WORLD
        futures = [STARTS["tensor"](), wrapped()]
        late = dist.all_reduce(ones(), async_op=True)
        group.abort() if how == "method" else dist.distributed_c10d._abort_process_group()
        await all_fail([*futures, at.wrap(late)])


@pytest.mark.parametrize("how", ["method", "function"])
def test_no_work_before_the_programs_abort_succeeds(how):
    launch(the_program_aborts, how, TORCH_NCCL_ASYNC_ERROR_HANDLING="0")


async def barriers_and_batches(rank, start, signals):
    start("cpu:gloo,cuda:nccl", device_id=torch.device("cuda", 0))
    barriers = at.dist.barrier, lambda: at.wrap(dist.barrier(async_op=True))
    for turn, barrier in enumerate(barriers * 2):
        if rank:
            await ranks.signalled(signals, f"late/{turn}")
        future = barrier()
        await asyncio.wait([future], timeout=0.3)
        early = future.done() and not rank
        signals.set(f"late/{turn}", "")
        await future
        assert not early
    await barriers[rank]()
    out, into = ones() * (rank + 1), ones() * 0
    ops = [dist.P2POp(dist.isend, out, 1 - rank), dist.P2POp(dist.irecv, into, 1 - rank)]
    await asyncio.gather(*map(at.wrap, dist.batch_isend_irecv(ops)))
    assert into.tolist() == [2 - rank] * 4


def test_barriers_on_a_bound_device_and_batched_transfers():
    launch(barriers_and_batches)
