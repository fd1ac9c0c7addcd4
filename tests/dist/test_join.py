"""Joining, calling ranks, and leaving."""

import asyncio
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import aiotensor as at
from aiotensor.dist._store import JobStore
from tests.dist import ranks

service = at.Service()


@service.expose
def whoami():
    return dist.get_rank(), torch.is_grad_enabled()


@service.expose
async def relay(route):
    return [dist.get_rank(), *(await at.rpc_call(route[0], relay, route[1:]) if route else ())]


def sockets_of_rpc():
    return at._rpc.stats()["links"]


async def calls(rank, size):
    for _ in range(2):
        with torch.no_grad():
            job = await at.join(service)
        async with job:
            assert (job.rank, job.size) == (rank, size) == (dist.get_rank(), dist.get_world_size())
            await at.dist.barrier()
            links = sockets_of_rpc()
            await at.dist.barrier()
            assert links == 2  # One to the next rank and one from the last, whatever the size.
            for other in range(size):
                assert await at.rpc_call(other, "whoami") == (other, False)
            assert await at.rpc_call(1, relay, [3, 0]) == [1, 3, 0]
            assert await at.rpc_call(job[2].with_options(timeout=9), lambda x: x + 1, 1) == 2
            with pytest.raises(IndexError, match="no rank 4"):
                await at.rpc_call(size, "whoami")
            with pytest.raises(RuntimeError, match="already joined"):
                await at.join()
        assert not dist.is_initialized()
        with pytest.raises(RuntimeError, match="outside"):
            await at.rpc_call(0, "whoami")


def test_ranks_call_each_other_and_can_join_again():
    assert ranks.in_job(calls, 4) == [None] * 4


async def own_group(rank, size, signals):
    async with at.join(service):
        answer = await at.rpc_call(1 - rank, whoami)
    return answer[0], (await at.dist.all_reduce(torch.ones(1))).item()


def test_an_existing_group_is_used_and_kept():
    assert ranks.in_group(own_group, 2) == [(1, 2), (0, 2)]


async def last_one_calls(rank, size, dying):
    async with at.join(service):
        await at.dist.barrier()
        if rank in dying:
            await asyncio.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == size - 1:
            await asyncio.sleep(0.5)
            replies = [at.rpc_call(other, whoami) for other in range(rank)]
            replies = await asyncio.gather(*replies, return_exceptions=True)
            return [type(r) if isinstance(r, Exception) else r[0] for r in replies]
    return None


def test_exit_serves_until_every_rank_has_left():
    assert ranks.in_job(last_one_calls, 3, ()) == [None, None, [0, 1]]


def test_exit_does_not_wait_for_dead_ranks():
    outcomes = ranks.in_job(last_one_calls, 4, (1, 2))
    assert outcomes == [None, "died", "died", [0, at.PeerLost, at.PeerLost]]


async def one_raises(rank, size):
    with pytest.raises((KeyError, RuntimeError)[rank], match=("mine", "by peer")[rank]):
        async with at.join():
            await at.dist.barrier()
            if rank == 0:
                raise KeyError("mine")
            await at.dist.all_reduce(torch.ones(1))
    assert not dist.is_initialized()


def test_an_exception_leaves_at_once_and_fails_the_others_collectives():
    assert ranks.in_job(one_raises, 2) == [None, None]


async def unawaited_call(rank, size, path):
    async with at.join():
        if rank == 0:
            at.rpc_call(1, path.write_text, "arrived")


def test_a_call_made_just_before_the_exit_arrives(tmp_path):
    ranks.in_job(unawaited_call, 2, tmp_path / "note")
    assert (tmp_path / "note").read_text() == "arrived"


async def absent(rank, size):
    if rank == 0:
        with pytest.raises(at.DeadlineExceeded, match="not every rank joined"):
            await at.join(timeout=0.5)


def test_a_rank_that_never_joins_is_a_timeout():
    assert ranks.in_job(absent, 2) == [None, None]


async def secrets(rank, size):
    with pytest.raises(at.AuthError, match="several hosts needs a secret"):
        await at.join()
    async with at.join(service, secret="shared") as job:
        for other in range(size):
            assert (await at.rpc_call(other, whoami))[0] == other
        schemes = [job._addresses[other].partition(":")[0] for other in range(size)]
    with pytest.raises((at.AuthError, at.PeerLost, at.DeadlineExceeded)) as refusal:
        await at.join(secret=f"host {rank // 2}", timeout=1.5)
    return schemes, refusal.type


def test_several_hosts_need_one_secret_and_a_host_keeps_to_unix_sockets():
    schemes, refusals = zip(*ranks.in_job(secrets, 4, hosts=2), strict=True)
    assert schemes[0] == ["unix", "unix", "tcp", "tcp"] == schemes[3][::-1]
    assert at.AuthError in refusals


async def test_outside_a_job_the_error_says_how_to_start_one(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match="torchrun"):
        await at.join()
    with pytest.raises(RuntimeError, match="torchrun"):
        at.dist.barrier()


@pytest.mark.parametrize("start", [at.join, lambda: at.spawn(1)])
def test_another_kind_of_loop_is_told_what_is_needed(start):
    with pytest.raises(RuntimeError, match="Trio is not supported"):
        start().send(None)


async def held_while_asking_the_store(rank, size):
    """Rank 1 has left, and a handler holds its loop just as it asks who else has."""
    held, all_gone = asyncio.Event(), JobStore.all_gone

    async def ask(store):
        if not held.is_set():
            held.set()
            asyncio.get_running_loop().call_soon(time.sleep, 1.5)
        return await all_gone(store)

    JobStore.all_gone = ask if rank else all_gone
    async with at.join(service, limits=at.Limits(heartbeat_timeout=1)):
        if rank == 0:
            await asyncio.sleep(2)
            return await at.rpc_call(1, whoami)
    return None


def test_a_rank_whose_loop_is_held_does_not_take_the_store_for_lost():
    assert ranks.in_job(held_while_asking_the_store, 2) == [(1, True), None]
