"""The same checks on Gloo, on a lazy backend, on simulated kernels, and on a real GPU."""

import asyncio
import functools
import os
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import aiotensor as at
from aiotensor.testing import SimulatedDevices
from tests.dist import checks, groups, ranks
from tests.dist.checks import CONCURRENT, DDP, OBJECTS, TENSORS, Rank, names

EVERYTHING = names(OBJECTS, TENSORS, CONCURRENT, DDP)
DEBUGGED = [
    "a_first_collective_waits_without_holding_the_loop",
    "done_means_that_the_data_is_there",
    "objects_and_tensors_started_together_never_mix",
    *names(OBJECTS),
]


async def on_gloo(rank, size, folder):
    signals = ranks.start_group("gloo", rank, size, folder)
    await checks.run(Rank(rank, size, torch.device("cpu"), signals), EVERYTHING)


async def with_debug_checks(rank, size, folder):
    """torch then blocks in each call until all ranks have made it."""
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    signals = ranks.start_group("gloo", rank, size, folder)
    await checks.run(Rank(rank, size, torch.device("cpu"), signals), DEBUGGED)


async def on_lazy(rank, size, folder):
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    signals = ranks.start_group(groups.Lazy.register(), rank, size, folder)
    await checks.run(Rank(rank, size, torch.device("lazy", 0), signals), names(OBJECTS))


async def on_simulated(rank, size, folder):
    """Each rank has a device of its own, and must leave the other's alone."""
    with SimulatedDevices(auto=True) as sim:
        sim.place(sim.with_streams(None, rank, ()))
        signals = ranks.start_group(groups.Kernels.register(), rank, size, folder)
        me = Rank(rank, size, sim.device(rank), signals)
        await checks.run(me, names(OBJECTS, TENSORS))
        me.group, me.label = dist.new_group(backend="gloo"), "gloo/"
        await checks.run(me, names(OBJECTS))
        ranks.report("no_missing_wait", "\n".join(dict.fromkeys(sim.races)))
        ranks.report("no_work_on_the_senders_device", set(sim.active_devices()) - {rank})


def use_one_gpu(rank):
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(0)


async def on_cuda(rank, size, folder):
    use_one_gpu(rank)
    signals = ranks.start_group("nccl", rank, size, folder, timeout=30)
    me = Rank(rank, size, torch.device("cuda", 0), signals)
    await checks.run(me, EVERYTHING)
    me.group, me.label = dist.new_group(backend="cpu:gloo,cuda:nccl"), "mixed/"
    await checks.run(me, CUDA_MIXED)
    me.group, me.label = dist.new_group(backend="gloo"), "gloo/"
    await checks.run(me, CUDA_GLOO)
    dist.destroy_process_group()


async def joined_on_cuda(rank, size):
    use_one_gpu(rank)
    x = torch.ones(4, device="cuda")
    async with at.join(timeout=20):
        on_host = await at.dist.all_reduce(torch.ones(1))
        total = await at.dist.all_reduce(x.clone())
        doubled = await at.rpc_call(1 - rank, lambda y: y * 2, x)
    ranks.report("join", (on_host.item(), total[0].item(), doubled[0].item()) != (2, 2, 2))

    # By default torch's watchdog ends the process soon after.
    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="2", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="50")
    async with at.join(timeout=20):
        silent, dead = (dist.new_group(None, timedelta(seconds=3), "nccl") for _ in range(2))
        for group in (silent, dead):
            await at.dist.all_reduce(x, group=group)
        tensors = [x.clone() for _ in range(3)]
        await at.dist.barrier()
        if rank == 1:
            await asyncio.sleep(40)
        waits = {
            "a_silent_rank": at.dist.all_reduce(tensors[0], group=silent),
            "a_silent_rank_through_wrap": at.wrap(
                dist.all_reduce(tensors[1], group=silent, async_op=True)
            ),
        }
        await asyncio.wait(waits.values(), timeout=25)  # The watchdog takes one at a time.
        await asyncio.wait([killing := at.rpc_call(1, os._exit, 1)])
        killing.exception()
        waits["a_dead_rank"] = at.dist.all_reduce(tensors[2], group=dead)
        await asyncio.wait([waits["a_dead_rank"]], timeout=6)
        for name, wait in waits.items():
            failed = wait.done() and isinstance(wait.exception(), dist.DistBackendError)
            ranks.report(name, None if failed else repr(wait))
        os._exit(0)


CUDA_MIXED = [*names(OBJECTS), "objects_and_tensors_started_together_never_mix"]
CUDA_GLOO = [
    *names(OBJECTS),
    "reductions",
    "strided_tensors",
    "then_and_ordered_see_the_result",
    "a_queued_call_keeps_its_callers_stream",
]


@functools.cache
def reports_of(main, size):
    with tempfile.TemporaryDirectory() as folder:
        return ranks.launch(main, size, folder)


@pytest.mark.parametrize("name", EVERYTHING)
@pytest.mark.parametrize("size", [2, 4])
def test_gloo(size, name):
    checks.verify(reports_of(on_gloo, size), name)


@pytest.mark.parametrize("name", DEBUGGED)
def test_torchs_debug_checks_do_not_hold_the_loop(name):
    checks.verify(reports_of(with_debug_checks, 2), name)


@pytest.mark.parametrize("name", names(OBJECTS))
def test_lazy_backend_that_refuses_other_devices(name):
    checks.verify(reports_of(on_lazy, 2), name)


@pytest.mark.parametrize(
    "name",
    [
        *names(OBJECTS, TENSORS),
        *(f"gloo/{name}" for name in names(OBJECTS)),
        "no_missing_wait",
        "no_work_on_the_senders_device",
    ],
)
def test_simulated_devices(name):
    checks.verify(reports_of(on_simulated, 2), name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [*EVERYTHING, *(f"mixed/{n}" for n in CUDA_MIXED), *(f"gloo/{n}" for n in CUDA_GLOO)]
)
def test_two_ranks_on_one_gpu(name):
    checks.verify(reports_of(on_cuda, 2), name)


@functools.cache
def reports_of_cuda_job():
    with ranks.launcher_store() as port:
        env = functools.partial(ranks.launcher_env, size=2, port=port)
        return ranks.launch(joined_on_cuda, 2, env=env, limit=60)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["join", "a_silent_rank", "a_silent_rank_through_wrap", "a_dead_rank"]
)
def test_a_job_on_one_gpu(name):
    checks.verify(reports_of_cuda_job()[:1], name)
