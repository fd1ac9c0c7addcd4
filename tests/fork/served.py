"""What handlers do with child processes. Pool workers import this too."""

import asyncio
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils.data import DataLoader, Dataset

import aiotensor as at
from tests.fork.support import child, forking, in_child

service = at.Service()
service.expose(lambda x: x, name="echo")


class Doubled(Dataset):
    """Its transform works in place, on a tensor that was received."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index].mul_(2)


def load(rows):
    loader = DataLoader(Doubled(rows), 2, num_workers=2, multiprocessing_context="fork")
    return [sum(batch.sum().item() for batch in loader) for _ in range(2)], rows.sum().item()


def overrun_pool(method):
    """Leaving the block terminates the child, which would otherwise sleep on."""
    with multiprocessing.get_context(method).Pool(1) as pool:
        mapped = pool.map(abs, [-1, -2])
        pool.apply_async(time.sleep, (600,))
        processes = list(pool._pool)
        time.sleep(0.05)
    return mapped, [process.exitcode is None for process in processes]


def executor():
    with ProcessPoolExecutor(1, forking) as pool:
        result = pool.submit(abs, -3).result()
        processes = list(pool._processes.values())
    return result, [process.exitcode for process in processes]


def terminate_at_once():
    """The signal reaches some of these before they have run any code."""
    ends = []
    for _ in range(10):
        if not (pid := os.fork()):
            time.sleep(5)
            os._exit(0)
        os.kill(pid, signal.SIGTERM)
        ends.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        if ends[-1] == 0:
            break
    return set(ends)


def own_runtime():
    async def main():
        async with at.serve(service) as server, at.connect(server.address) as peer:
            replies = [await at.rpc_call(peer, "echo", torch.ones(1 << 21)) for _ in range(3)]
            with torch.no_grad():
                await asyncio.sleep(0)
                grad = await at.offload(torch.is_grad_enabled)()
        return [reply.sum().item() for reply in replies], grad

    return in_child(lambda: at.run(main()))


JOBS = {job.__name__: job for job in (load, overrun_pool, executor, terminate_at_once, own_runtime)}


@service.expose
async def on_the_loop(job, *args):
    await asyncio.sleep(0)
    return JOBS[job](*args)


@service.expose
@at.offload
def on_a_thread(job, *args):
    return JOBS[job](*args)


late = []


@service.expose
def fork_for_later():
    stack, address = late
    del late[:]

    async def main():
        async with at.connect(address) as peer:
            return await at.rpc_call(peer, "echo", "in time")

    late.append(stack.enter_context(child(lambda: at.run(main()))))
