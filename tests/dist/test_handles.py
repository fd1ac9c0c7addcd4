"""Handles among a job's ranks: two that share a host, and a third that is reached by TCP."""

import asyncio
import os

import pytest
import torch

import aiotensor as at
from tests.dist import ranks
from tests.handles import served
from tests.handles.served import Log, call, call_kept, echo, freed, keep


def own_rank():
    return int(os.environ["RANK"])


async def lead(job):
    pids = await at.rpc_all(job, os.getpid)
    assert len(job) == len(set(pids)) == 3 and pids[0] == os.getpid()
    for _ in range(3):
        totals = await at.rpc_all(job, lambda x: x.add_(own_rank())[-1].item(), torch.ones(1 << 19))
        assert totals == [1, 2, 3]
    assert await at.rpc_call(2, call, job[1], own_rank) == 1
    assert await at.rpc_call(2, echo, [job[1], print]) == [job[1], print]

    async with at.remote(1, Log) as log, at.share(mine := Log()) as shared:
        assert await at.rpc_all([0, 1, 2], call, log, "pid") == [pids[1]] * 3
        assert await at.rpc_all(job, call, shared, "pid") == [pids[0]] * 3
        assert (await at.rpc_call(2, echo, shared)).local() is mine
        assert await at.rpc_call(shared, "add", job[2]) == 1 and mine.items == [job[2]]
        await at.rpc_call(2, keep, log)
    with pytest.raises(at.PeerLost, match="closed"):
        await at.rpc_call(2, call_kept, "pid")

    far = await at.rpc_call(1, served.create, job[2])
    assert far.home is job[2] and await at.rpc_call(far, "pid") == pids[2]
    del far
    await freed(2)

    async with at.serve(served.service) as server, at.connect(server.address) as outside:
        given = await at.rpc_call(outside, "share_log")
        with pytest.raises(at.CodecError, match="only within its pool or job"):
            await at.rpc_call(outside, "echo", job[1])
        assert await at.rpc_call(2, call, given, "add", 0) == 1


async def everywhere(rank, size):
    os.environ.update(GROUP_RANK=str(rank // 2), LOCAL_WORLD_SIZE="2")
    async with at.join(served.service, secret="s", ssl=False, timeout=30) as job:
        if rank == 0:
            await lead(job)
        await at.dist.barrier()

        own = Log()
        logs = await at.dist.gather_object(at.share(own), dst=2)
        assert await at.dist.broadcast_object(job[rank], src=1) is job[1]
        if rank == 2:
            await asyncio.sleep(0.01)
            await at.rpc_all(logs, "add", "from 2")
        await at.dist.barrier()
        assert own.items == ["from 2"]

        if rank == 1:  # It dies, owning an object in another host that a third rank has a copy of.
            await at.rpc_call(0, keep, await at.remote(2, Log))
            await at.rpc_call(0, keep, True, "dying")
            os._exit(0)
        if rank == 0:
            await served.until(lambda: "dying" in served.kept)
            await freed(2, left=1)
            with pytest.raises(at.PeerLost, match="closed"):
                await call_kept("pid")
    return "left"


def test_handles_travel_among_ranks_and_end_with_their_owner():
    assert ranks.in_job(everywhere, 3) == ["left", "died", "left"]
