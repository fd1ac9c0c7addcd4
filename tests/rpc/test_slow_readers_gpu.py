"""A reply that goes to disk is read from its GPU only after the kernels that make it."""

import asyncio

import pytest
import torch

import aiotensor as at
from tests.rpc.test_overload import not_reading
from tests.rpc.test_slow_readers import COUNT, MiB, all_answered, limits

pytestmark = pytest.mark.gpu


def views(base, number):
    return [
        base,
        {"strided": base[::2], "small": base[:3], "empty": base[:0]},
        base.view(2, -1).T,
    ][number % 3]


def filled_late(number):
    """Its memory is wrong for about 10 ms."""
    base = torch.full((MiB // 4,), -1, dtype=torch.int32, device="cuda")
    torch.cuda._sleep(20_000_000)
    return views(torch.arange(number, number + len(base), out=base), number)


@pytest.mark.parametrize("how", ["own stream", "branch", "future", "then", "offloaded"])
async def test_spilled_replies_are_exact(local, how):
    barrier, offloaded = asyncio.Barrier(COUNT), at.offload(filled_late)
    filled_late(0)  # Loading a kernel may wait for the others.

    async def late(number):
        await barrier.wait()
        if how == "own stream":
            torch.cuda.set_stream(torch.cuda.Stream())
            return filled_late(number)
        if how == "branch":
            with at.stream(device="cuda"):
                return filled_late(number)
        if how == "then":
            return at.ready(number).then(filled_late)
        with torch.cuda.stream(torch.cuda.Stream()):
            return at.ready(filled_late(number)) if how == "future" else offloaded(number)

    peer = await local(late, limits=limits())
    with not_reading(peer):
        calls = [at.rpc_call(peer, "late", n) for n in range(COUNT)]
        await all_answered(peer)
        assert peer.server._budget.spilled > 8 * MiB
    for number, got in enumerate(await asyncio.gather(*calls)):
        base = torch.arange(number, number + MiB // 4, dtype=torch.int32, device="cuda")
        torch.testing.assert_close(got, views(base, number), rtol=0, atol=0)
