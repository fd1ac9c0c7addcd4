"""The object collectives on the real torch-xla, with two CPU replicas. `.ci/xla` runs this."""

import asyncio
import functools
import os
import socket
import threading
import time
import traceback

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.distributed.xla_backend
from torch.testing._internal.distributed import multi_threaded_pg

import aiotensor as at

STORE = dist.HashStore()
ONCE = threading.Lock()


def let_replica_zero_compile_first(group):
    """The CPU runtime's replicas share a cache of executables, and hang if another fills it."""

    def delayed(collective, *args):
        work = collective(*args)
        time.sleep(0.5 * group.rank())
        return work

    for name in ("allreduce", "broadcast", "allgather"):
        setattr(group, name, functools.partial(delayed, getattr(group, name)))


async def check(rank, device):
    def passed(name, got, wanted):
        assert got == wanted, f"{name}: rank {rank} got {got!r:.200}"
        print(f"rank {rank}: {name} works", flush=True)

    passed("a string", await at.dist.broadcast_object(None if rank else "2023", src=0), "2023")

    value = [1, torch.arange(3.0, device=device) * 2, torch.ones(2)] if rank == 0 else None
    one, there, here = await at.dist.broadcast_object(value, src=0)
    got = one, there.device, there.cpu().tolist(), here.device.type
    passed("a list with a device tensor", got, (1, device, [0, 2, 4], "cpu"))

    texts = ["short", "long " * 5000]
    together = at.dist.broadcast_object(texts[rank], 1), at.dist.all_gather_object(texts[rank])
    passed("two rounds", await together[0], texts[1])
    passed("all_gather_object", await together[1], texts)
    passed("gather_object", await at.dist.gather_object(texts[rank], 0), None if rank else texts)
    passed("scatter_object", await at.dist.scatter_object(texts, 0), texts[rank])
    passed("barrier", await at.dist.barrier(), None)

    total = await at.dist.all_reduce(torch.ones(2).to(device))
    passed("all_reduce", total.cpu().tolist(), [2, 2])

    failed = at.dist.broadcast_object(socket, 0)
    await asyncio.wait([failed])
    passed("a failure on every rank", type(failed.exception()), at.CodecError)


def replica(rank):
    """Replicas are threads of one process, so each needs its own default group."""
    with ONCE:
        if not isinstance(dist.distributed_c10d._world, multi_threaded_pg.ThreadLocalWorld):
            multi_threaded_pg._install_threaded_pg()
            torch._C._distributed_c10d._set_thread_isolation_mode(True)
    try:
        dist.init_process_group("xla", store=STORE, rank=rank, world_size=2)
        let_replica_zero_compile_first(dist.group.WORLD)
        at.run(check(rank, torch_xla.device()))
    except BaseException:  # The other replica would wait for this one for ever.
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    torch_xla.launch(replica)
