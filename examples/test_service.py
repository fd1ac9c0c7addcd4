"""Testing an async service with no GPU. Run: pytest examples/test_service.py

For anyio's plugin, write `pytest.mark.anyio` in place of `pytest.mark.asyncio`.
"""

import pytest
import torch

import aiotensor as at

pytestmark = pytest.mark.asyncio


def make_service(weights: torch.Tensor) -> at.Service:
    """The code under test. It works on whatever device holds `weights`."""
    service = at.Service()

    @service.expose
    async def score(features: torch.Tensor) -> float:
        features = await at.to(features, weights.device).ordered()
        return (await at.to(features @ weights, "cpu")).item()

    return service


async def test_a_reply(at_serve):
    peer = await at_serve(make_service(torch.tensor([1.0, 2.0])))
    assert await at.rpc_call(peer, "score", torch.ones(2)) == 3


async def test_the_server_answers_while_the_device_is_busy(at_serve, sim_devices):
    peer = await at_serve(make_service(sim_devices.tensor([1.0, 2.0])))
    call = at.rpc_call(peer, "score", torch.ones(2))
    await sim_devices.until_waited_for()
    await peer.ping()
    assert not call.done()
    sim_devices.auto = True
    assert await call == 3


async def test_a_device_fault_reaches_the_caller(at_serve, sim_devices):
    peer = await at_serve(make_service(sim_devices.tensor([1.0, 2.0])))
    call = at.rpc_call(peer, "score", torch.ones(2))
    await sim_devices.until_waited_for()
    sim_devices.fault()
    with pytest.raises(at.DeviceError):
        await call


async def test_a_lost_peer(at_serve, sim_devices):
    peer = await at_serve(make_service(sim_devices.tensor([1.0, 2.0])))
    call = at.rpc_call(peer, "score", torch.ones(2))
    await sim_devices.until_waited_for()
    await at_serve.cut(peer)
    with pytest.raises(at.PeerLost) as lost:
        await call
    assert lost.value.maybe_ran
    sim_devices.auto = True
    assert await at.rpc_call(peer, "score", torch.ones(2)) == 3


@pytest.mark.gpu
async def test_on_a_real_gpu(at_serve):
    peer = await at_serve(make_service(torch.tensor([1.0, 2.0], device="cuda")))
    assert await at.rpc_call(peer, "score", torch.ones(2)) == 3
