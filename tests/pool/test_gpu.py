import pytest
import torch

import aiotensor as at
from tests.pool import served

pytestmark = pytest.mark.gpu


async def test_cuda_tensors_and_replacement_after_a_device_side_assert():
    bias = torch.full((3,), 7.0, device="cuda")

    def init():
        served.state["bias"] = bias

    async with at.spawn(2, served.service, init=init) as pool:
        for worker in pool:
            device = worker.index % torch.cuda.device_count()
            for size in 4, 1 << 22:
                x = torch.randn(size, device="cuda")
                doubled, landed, current = await at.rpc_call(worker, served.on_device, x)
                assert (landed, current) == (f"cuda:{device}", device)
                assert torch.equal(doubled, x * 2)
        passed, _, _ = await at.rpc_call(pool[0], "forward", pool[1], served.on_device, x)
        assert torch.equal(passed, x * 2)

        old = pool[0]
        with pytest.raises((RuntimeError, at.DeviceError), match="assert"):
            await at.rpc_call(old, served.index_out_of_range)
        assert {await at.rpc_call(pool, "pid") for _ in range(2)} == {pool[1].pid}
        with pytest.raises(at.PeerLost):
            await at.rpc_call(old, "pid")
        assert pool[0].pid != old.pid
        assert torch.equal(await at.rpc_call(pool[0], lambda: served.state["bias"]), bias)
        assert torch.equal((await at.rpc_call(pool[0], served.on_device, x))[0], x * 2)


async def test_replies_land_on_the_device_that_spawn_was_given():
    async with at.spawn(1, device="cpu") as pool:
        for target in pool, pool[0]:
            reply = await at.rpc_call(target, torch.arange, 3, device="cuda")
            assert reply.is_cpu and reply.tolist() == [0, 1, 2]
