"""A program on a system without Linux's extras, such as macOS. So are its workers."""

import asyncio
import os
import signal

import torch

import aiotensor as at
from aiotensor._internals import timer
from aiotensor.testing import SimulatedDevices

service = at.Service()


def lacks_the_extras():
    return not (hasattr(os, "memfd_create") or timer.HAVE_TIMERFD)


@service.expose
@at.batched(max_size=4, max_wait=1e-4)
@at.offload
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@service.expose
def rows(x: torch.Tensor):
    yield from x


async def forward(worker, x):
    return await at.rpc_call(worker, "double", x)


async def main():
    x = torch.randn(3, 1 << 18)
    async with at.spawn(1, service) as pool:
        assert lacks_the_extras() and await at.rpc_call(pool, lacks_the_extras)
        async with at.serve(pool) as server, at.connect(server.address) as peer:
            assert "@" not in server.address
            doubled = await asyncio.gather(*(at.rpc_call(peer, double, row) for row in x))
            assert torch.equal(torch.stack(doubled), x * 2)
            async with at.rpc_stream(peer, rows, x) as items:
                assert torch.equal(torch.stack([row async for row in items]), x)
        old = pool[0]
        os.kill(old.pid, signal.SIGKILL)
        await old.wait_lost()
        assert torch.equal(await at.rpc_call(pool, forward, pool[0], x), x * 2)
        assert at.stats()["shared_memory_bytes"] == 0
    with SimulatedDevices() as sim:
        pending = at.ready(sim.tensor([1.0]) + 1)
        asyncio.get_running_loop().call_later(0.01, sim.advance)
        await pending
    print("done")


at.run(main())
