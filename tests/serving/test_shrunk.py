"""A tensor whose storage was shrunk under it is read by no batch, and by no `at.to`."""

import asyncio

import pytest
import torch

import aiotensor as at
from aiotensor._futures.snapshots import digest
from tests.codec.test_shrunk import SHRUNK, shrunk


@pytest.mark.parametrize("size", [100, 1 << 14])
@pytest.mark.parametrize("options", [{}, {"pad": 0}, {"collate": torch.stack}])
async def test_an_item_fails_alone(size, options):
    @at.batched(max_size=4, **options)
    async def total(batch):
        return batch.sum(1)

    for _ in range(3):  # An item like an earlier one is read in another way.
        calls = total(shrunk(torch.ones(size))), total(torch.ones(size))
        error, result = await asyncio.gather(*calls, return_exceptions=True)
        assert SHRUNK in str(error) and result == size


async def test_a_result_is_not_cut_into_rows(local):
    @at.batched(max_size=4)
    async def freed(batch):
        return shrunk(batch + 1)

    peer = await local(freed)
    for call in freed(torch.ones(3)), at.rpc_call(peer, "freed", torch.ones(3)):
        with pytest.raises(RuntimeError, match=SHRUNK):
            await call


@pytest.mark.parametrize("size", [100, 1 << 20])
async def test_it_is_not_moved(rig, size):
    there = await at.to(torch.ones(size), rig.device)
    for tensor, device in (torch.ones(size), rig.device), (there, "cpu"):
        for value in shrunk(tensor), {"a": tensor}:
            with pytest.raises(RuntimeError, match=SHRUNK):
                await at.to(value, device)


def test_it_has_no_digest():
    with torch.inference_mode():
        tensor = torch.ones(100)
    assert digest(shrunk(tensor), 1 << 20) is None
