"""A script for torchrun: `python -m tests.dist.worker SCENARIO`."""

import asyncio
import os
import signal
import sys

import torch

import aiotensor as at


def say(text):
    os.write(1, f"{text}\n".encode())


async def greet(job):
    pids = await at.dist.all_gather_object(os.getpid())
    assert [await at.rpc_call(rank, os.getpid) for rank in range(job.size)] == pids
    assert (await at.dist.all_reduce(torch.ones(1))).item() == job.size


async def restart():
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    async with at.join(timeout=40) as job:
        await greet(job)
        say(f"attempt {attempt} works on rank {job.rank}")
        await at.dist.barrier()
        if attempt == 0 and job.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


async def killed():
    async with at.join(ssl=False, timeout=40) as job:
        await greet(job)
        if job.rank == 1:
            await asyncio.sleep(60)
        collective = at.dist.all_reduce(torch.ones(1))
        call = at.rpc_call(1, lambda: os.kill(os.getpid(), signal.SIGKILL))
        for error in await asyncio.gather(call, collective, return_exceptions=True):
            say(f"rank 0 got {type(error).__name__}: {error}")
    say("rank 0 has left")


if __name__ == "__main__":
    at.run({"restart": restart, "killed": killed}[sys.argv[1]]())
