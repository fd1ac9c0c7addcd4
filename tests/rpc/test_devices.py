"""Device tensors: ordered and kept alive on simulated devices, and right on a real GPU."""

import asyncio
import dataclasses
import gc

import pytest
import torch

import aiotensor as at
from aiotensor.testing import SimulatedDevices
from tests.rpc import served


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor


@pytest.fixture
def sim():
    """Fails the test if a read, a write or a reuse of memory lacked a wait."""
    with SimulatedDevices(2, auto=True) as sim:
        yield sim
        gc.collect(1)


@pytest.mark.parametrize("kind", ["plain", "coroutine", "offloaded", "future"])
async def test_a_call_between_side_streams(sim, local, kind):
    def plain(x):
        assert sim.device_of(x) == 0
        return Box(x * 2)

    async def coroutine(x):
        await asyncio.sleep(0)
        return plain(x)

    def future(x):
        return at.ready(x).then(plain)

    service = at.Service()
    for fn in plain, coroutine, future:
        service.expose(fn)
    service.expose(at.offload(plain), name="offloaded")
    with sim.use(sim.stream()):
        opening = at.serve(service, allow=[Box])
    async with opening as server, at.connect(server.address, allow=[Box]) as peer, at.runtime():
        with sim.use(sim.stream()):
            x = sim.tensor([1.0, 2.0])
            call = at.rpc_call(peer, kind, x)
            x.zero_()
            result = (await call).tensor + 1
            del call
            assert result.cpu().tolist() == [3, 5]


async def test_arguments_are_safe_to_free_on_the_handlers_stream(sim, local):
    totals = []

    def consume(x):
        totals.append(x.sum())

    service = at.Service()
    service.expose(consume)
    with sim.use(sim.stream()):
        opening = at.serve(service)
    async with opening as server, at.connect(server.address) as peer:
        await at.rpc_call(peer, consume, sim.tensor([1.0, 2.0]))
        await peer.ping()
    assert not sim.races
    assert len(totals) == 1


async def test_a_callback_returns_a_device_tensor_inside_a_class(sim, local):
    peer = await local(served.echo)
    box = await at.rpc_call(peer, "echo", sim.tensor([1.0])).then(lambda x: Box(x + 1))
    with sim.use(sim.stream()):
        assert (await at.ready(box)).tensor.cpu().item() == 2


async def test_a_device_tensor_is_captured_while_the_connection_is_pending(sim, local):
    server = (await local(served.echo)).server
    async with at.Peer(server.address) as peer:
        with sim.use(sim.stream()):
            x = sim.tensor([1.0, 2.0])
            call = at.rpc_call(peer, "echo", x)
            x.zero_()
        assert (await call).cpu().tolist() == [1, 2]


async def test_streamed_device_items_are_safe_on_the_readers_stream(sim, local):
    def rows():
        row = sim.tensor([0.0])
        for _ in range(5):
            yield row.add_(1)

    async with at.runtime(), at.rpc_stream(await local(rows), rows) as items:
        with sim.use(sim.stream()):
            doubled = [item * 2 async for item in items]
            assert [item.cpu().item() for item in doubled] == [2, 4, 6, 8, 10]


async def test_tensors_land_where_each_end_says(sim, local):
    def where(x):
        return sim.device_of(x), x

    server = (await local(where, device=sim.device(1))).server
    async with at.connect(server.address, device="cpu") as peer:
        there, back = await at.rpc_call(peer, where, sim.tensor([1.0]))
    assert (there, back.device.type, back.item()) == (1, "cpu", 1)


async def test_a_process_with_no_device_gets_the_values_on_its_cpu(sim, peer):
    if torch.cuda.is_available():
        pytest.skip("the server has a device")
    assert (await at.rpc_call(peer, "echo", sim.tensor([1.0, 2.0]))).tolist() == [1, 2]


gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


class TestOnCuda:
    pytestmark = gpu

    @pytest.mark.parametrize("path", ["unix", "tcp"])
    @pytest.mark.parametrize("size", [256, 1 << 22])
    async def test_tensors_are_captured_in_stream_order(self, server, path, size):
        # The peer is not connected at the first call, and is at the second.
        route = dict(server.routes[path])
        async with at.runtime(), at.Peer(route.pop("address"), **route) as peer:
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.zeros(size, device="cuda")
                for value in 1, 2:
                    torch.cuda._sleep(20_000_000)
                    call = at.rpc_call(peer, "slow_double", x.fill_(value))
                    x.zero_()
                    reply = await call
                    assert reply["device"] == "cuda:0"
                    assert reply["doubled"].is_cuda
                    assert reply["doubled"].eq(2 * value).all().item()

    async def test_a_callback_returns_a_tensor_inside_a_class(self, peer):
        def slow(x):
            torch.cuda._sleep(20_000_000)
            return Box(x + 1)

        box = await at.rpc_call(peer, "echo", torch.ones(1024, device="cuda")).then(slow)
        assert box.tensor.eq(2).all().item()

    async def test_streamed_items_that_reuse_their_buffer(self, peer):
        x = torch.randn(6, 1024, device="cuda")
        async with at.rpc_stream(peer, "slow_rows", x) as items:
            assert torch.equal(torch.stack([row async for row in items]), x)

    async def test_cupy_arrays(self, peer):
        cupy = pytest.importorskip("cupy")
        x = cupy.arange(1 << 16, dtype=cupy.float32)
        module, doubled = await at.rpc_call(peer, "cupy_double", x)
        assert module.startswith("cupy")
        assert isinstance(doubled, cupy.ndarray)
        assert cupy.array_equal(doubled, x * 2)
