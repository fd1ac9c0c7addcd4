"""Device tensors in `rpc_all` and through a shared object, on simulated devices."""

import gc

import pytest

import aiotensor as at
from aiotensor.testing import SimulatedDevices
from tests.handles.served import Log


@pytest.fixture
def sim():
    """Fails the test if a read, a write or a reuse of memory lacked a wait."""
    with SimulatedDevices(2, auto=True) as sim:
        yield sim
        gc.collect(1)


@pytest.mark.parametrize("size", [2, 1 << 19])
async def test_device_arguments_are_captured_in_stream_order(sim, local, size):
    def double(x):
        assert sim.device_of(x) == 0
        return x * 2

    peers = [await local(double), await local(double)]
    async with at.runtime(), at.share(Log()) as log:
        with sim.use(sim.stream()):
            x = sim.tensor([1.0] * size)
            everywhere, added = at.rpc_all(peers, "double", x), at.rpc_call(log, "add", x)
            x.zero_()
        with sim.use(sim.stream()):
            results = [*await everywhere, *await at.rpc_call(log, "read")]
            del everywhere
            assert [(each + 1).cpu()[-1].item() for each in results] == [3, 3, 2]
        assert await added == 1
        log.local().items.clear()
