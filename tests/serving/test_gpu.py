"""Compiled graphs, full devices and faults, under `offload` and `batched`."""

import asyncio
import os
import subprocess
import sys

import pytest
import torch

import aiotensor as at
from tests.wrappers import WRAPPERS

MiB = 1 << 20


def compiled(factor):
    return torch.compile(lambda x: x * factor + 1, mode="reduce-overhead", dynamic=False)


async def compiled_on_several_threads():
    warmed = compiled(2)
    for _ in range(3):
        assert warmed(torch.ones(8, device="cuda")).sum().item() == 24
    for model, factor in (warmed, 2), (compiled(3), 3):
        run = at.offload(lambda size, model=model: model(torch.ones(size, device="cuda")))
        for size in 8, 8, 8, 16, 16, 16:
            assert (await run(size)).sum().item() == size * (factor + 1)


async def compiled_outputs():
    model = compiled(2)

    @at.offload
    @torch.inference_mode()
    def run(x):
        return model(x.to("cuda", non_blocking=True))

    async def read(call, value):
        return (await call(torch.full((8,), float(value))))[0].item()

    expected = [2 * value + 1 for value in range(18)]
    for name in "bare", "plain", "coroutine", "wait_for", "then":
        wrapped, service = WRAPPERS[name](run), at.Service()
        service.expose(wrapped, name="run")
        async with at.serve(service) as server, at.connect(server.address) as peer:
            for call in wrapped, at.batched(4)(wrapped), lambda x: at.rpc_call(peer, "run", x):
                assert await asyncio.gather(*(read(call, v) for v in range(18))) == expected, name


async def out_of_memory():
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(1300 * MiB / total)
    sizes = []

    @at.offload
    def run(x):
        sizes.append(len(x))
        activations = []
        for _ in x:
            activations.append(torch.empty(32 * MiB, dtype=torch.uint8, device="cuda"))
        return x + 1

    rows = await asyncio.gather(*map(at.batched(64)(run), torch.zeros(64, 1)))
    assert (torch.cat(rows).tolist(), sizes) == ([1] * 64, [64, 32, 32])
    [error] = await asyncio.gather(run(torch.zeros(64)), return_exceptions=True)
    assert (type(error), torch.cuda.memory_allocated()) == (torch.OutOfMemoryError, 0)


async def device_assert():
    table, sizes = torch.nn.Embedding(10, 4).cuda(), []

    @at.batched(16)
    @at.offload
    def run(ids):
        sizes.append(len(ids))
        return table(ids.cuda()).cpu()

    await run(torch.tensor([1]))
    errors = await asyncio.gather(*map(run, torch.arange(16).view(16, 1)), return_exceptions=True)
    assert ({type(error) for error in errors}, sizes) == ({at.DeviceError}, [1, 16])


@pytest.mark.gpu
@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    "case", ["compiled_on_several_threads", "compiled_outputs", "out_of_memory", "device_assert"]
)
def test_in_a_fresh_process(case):
    environment = {**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [sys.executable, "-m", "tests.serving.test_gpu", case]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    at.run(globals()[sys.argv[1]]())
