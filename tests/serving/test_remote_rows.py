"""A remote call's small item and row go between its messages and the batch as bytes."""

import asyncio

import pytest
import torch

import aiotensor as at
from aiotensor._batching import rows
from aiotensor._codec import Codec
from tests.devices import BACKENDS, open_rig


@pytest.fixture(params=BACKENDS[:3])
def rig(request):
    with open_rig(request.param) as opened:
        yield opened


def item(n):
    return {"ids": torch.arange(n), "weights": torch.full((n, 2), 0.5)}


@pytest.mark.parametrize("graphs", [False, True])
async def test_no_tensor_is_made_for_a_call_of_a_known_form(rig, graphs, monkeypatch):
    service = at.Service()

    @service.expose
    @at.batched(4, pad=0, graphs=graphs)
    @at.offload
    def weigh(batch):
        return (batch["ids"].unsqueeze(2) * batch["weights"]).sum(1).cpu()

    async def check(call):
        lengths = [3, 5, 3, 8, 5, 1, 3]
        found = await asyncio.gather(*(call(n) for n in lengths))
        assert [row.tolist() for row in found] == [[n * (n - 1) / 4] * 2 for n in lengths]
        assert {(type(row), row.dtype) for row in found} == {(torch.Tensor, torch.float32)}

    async with at.serve(service) as server, at.connect(server.address) as peer:

        def remote(n):
            return at.rpc_call(peer, "weigh", item(n))

        for _ in range(3):
            await check(remote)
            await check(lambda n: remote(n) if n == 3 else weigh(item(n)))
        await weigh.warm_up(item(8))
        decoded, decode = [], Codec.decode
        monkeypatch.setattr(Codec, "decode", lambda *args: decoded.append(0) or decode(*args))
        monkeypatch.setattr(rows, "unbind", None)
        await check(remote)
        assert len(decoded) == 7  # The replies.


async def test_an_item_that_cannot_be_padded_fails_alone_each_time():
    service = at.Service()

    @service.expose
    @at.batched(4, pad=-1)
    def largest(batch):
        return batch.amax(1)

    async with at.serve(service) as server, at.connect(server.address) as peer:
        for _ in range(3):
            items = torch.arange(3), torch.ones(3, dtype=torch.bool), torch.arange(5)
            calls = [at.rpc_call(peer, "largest", each) for each in items]
            first, error, last = await asyncio.gather(*calls, return_exceptions=True)
            assert (first, last) == (2, 4) and "can't hold pad=-1" in str(error)
