"""Gradients of device tensors: ordered on simulated devices, and right on real ones."""

import asyncio
import gc

import pytest
import torch

import aiotensor as at
from aiotensor.testing import SimulatedDevices
from tests.grad.served import layer, sample, weights_of
from tests.two_devices.support import needs_two, two_devices


def on(devices, index, leaf):
    return devices.tensor(leaf.detach(), index).requires_grad_()


def expected_gradients(x, weight):
    top = x * 2
    loss = (layer(layer(top, weight), weight) * layer(top, weight)).sum()
    return torch.autograd.grad(loss, (x, weight))


async def train_on_side_streams(devices, kind, caller, callee, rows):
    """Replies land on device 0, wherever the tensors are. Each party has a stream of its own."""

    def delay(gradient):
        return gradient + devices.late(0, gradient.device.index)

    def plain(x):
        x.register_hook(delay)
        return layer(x, weight)

    async def sideways(x):
        server_stream, side = devices.current_stream(callee), devices.stream(callee)
        side.wait_stream(server_stream)
        x.record_stream(side)
        with devices.use(side):
            y = plain(x)
            await at.ready(y)
        y.record_stream(server_stream)
        return y

    async def nested(x):
        return await at.rpc_call(peer, "plain", x * 1)

    service = at.Service()
    for fn in plain, sideways:
        service.expose(fn)
    service.expose(at.offload(plain), name="offloaded")
    service.expose(nested)
    x, weight = sample(rows=rows), weights_of(0)[0]
    expected = expected_gradients(x, weight)
    x, weight = on(devices, caller, x), on(devices, callee, weight)
    await at.ready((x, weight))
    with devices.use(devices.stream(callee)):
        opening = at.serve(service, device=devices.device(callee))
    async with opening as server, at.connect(server.address, device=devices.device(0)) as plainly:
        peer = plainly.with_options(grad=True)
        with devices.use(devices.stream(0)), devices.use(devices.stream(caller)):
            top = x * 2
            left, right = await asyncio.gather(*(at.rpc_call(peer, kind, top) for _ in range(2)))
            left = await at.rpc_call(peer, kind, left)
            right.register_hook(delay)
            loss = (left * right).sum()
            await at.backward(loss)
            del top, left, right, loss
    assert (x.grad.device, weight.grad.device) == (devices.device(caller), devices.device(callee))
    torch.testing.assert_close((x.grad.cpu(), weight.grad.cpu()), expected)
    gc.collect(1)


KINDS = ["plain", "offloaded", "sideways", "nested"]


@pytest.mark.parametrize("rows", [2, 1 << 13])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["simulated", pytest.param("cupy", marks=pytest.mark.gpu)])
async def test_side_streams(backend, kind, rows):
    with two_devices(backend) as devices:
        async with at.runtime():
            await train_on_side_streams(devices, kind, 0, 0, rows)


@pytest.mark.parametrize(("caller", "callee"), [(0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("backend", ["simulated", pytest.param("cupy", marks=needs_two)])
async def test_two_devices(backend, caller, callee):
    with two_devices(backend) as devices:
        async with at.runtime():
            await train_on_side_streams(devices, "offloaded", caller, callee, 1 << 13)


async def test_a_gradient_that_is_made_on_its_nodes_stream_is_waited_for(training):
    """torch runs each node on the stream of its forward. Here hooks do what its engine would."""

    def on_a_side_stream(tensor):
        def enter(gradients):
            sim.order(side.key, sim.current_stream(0))
            placements.append(sim.placement())
            sim.place(sim.with_streams(sim.placement(), 0, [side.key]))
            sim.record_stream(gradients[0], side.key)
            return (gradients[0] * 1,)

        side, placements = sim.stream(), []
        tensor.grad_fn.register_prehook(enter)
        tensor.grad_fn.register_hook(lambda *_: sim.place(placements.pop()))
        return tensor

    def double(x):
        return on_a_side_stream(x) * 2

    with SimulatedDevices(auto=True) as sim:
        x = sim.tensor([1.0, 2.0]).requires_grad_()
        reply = await at.rpc_call(await training(double), double, x)
        await at.backward(on_a_side_stream(reply).sum())
        assert x.grad.cpu().tolist() == [2, 2]
