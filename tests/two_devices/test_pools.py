"""A pool with a worker on each device, and the examples that use two."""

import asyncio
import random
import sys

import pytest
import torch

import aiotensor as at
from tests.devices import in_fresh_process
from tests.examples.support import ROOT, run
from tests.two_devices.support import contexts, needs_two

pytestmark = needs_two

CLIENTS = 256
service, state = at.Service(), {}


def double(x):
    return x * 2, x.device.index, torch.ones(1, device="cuda").device.index


async def large_tensors_both_ways(device):
    async with at.spawn(2, devices=[0, 1], device=device) as pool:
        for size in (4, 1 << 16, 4 << 20) * 4:  # Later calls have shared buffers.
            x = torch.randn(size, device=device)
            for worker in pool:
                doubled, landed, current = await at.rpc_call(worker, double, x)
                assert landed == current == worker.index and torch.equal(doubled, x * 2)
        await asyncio.sleep(1.2)  # A worker checks its device every second.
        assert await asyncio.gather(*(at.rpc_call(w, contexts) for w in pool)) == [{0}, {1}]
    assert contexts() == {device}


@pytest.mark.parametrize("device", [0, 1])
def test_each_process_has_a_context_on_its_own_device_alone(device):
    in_fresh_process(large_tensors_both_ways, device)


def load():
    from minilm import Encoder

    state["encoder"] = Encoder(seeded=True)


@service.expose
@at.batched(max_size=64)
@at.offload
def embed(sentences: list[str]):
    vectors = state["encoder"](sentences)
    return vectors, [vectors.device.index] * len(sentences)


async def serves_the_embedding_model():
    sys.path.append(str(ROOT / "examples"))
    words = random.Random(0)
    sentences = [
        " ".join(f"word{words.randrange(9999)}" for _ in range(words.randint(2, 60)))
        for _ in range(4 * CLIENTS)
    ]

    async def client(first):
        return [await at.rpc_call(pool, embed, each) for each in sentences[first::CLIENTS]]

    loading = at.to_thread(load)
    async with at.spawn(2, service, devices=[0, 1], init=load) as pool:
        answers = await asyncio.gather(*map(client, range(CLIENTS)))
        assert await asyncio.gather(*(at.rpc_call(w, contexts) for w in pool)) == [{0}, {1}]
    await loading
    assert {device for each in answers for _, device in each} == {0, 1}
    for first, each in enumerate(answers):
        direct = state["encoder"](sentences[first::CLIENTS])
        got = torch.stack([vector for vector, _ in each])
        torch.testing.assert_close(got, direct, atol=1e-4, rtol=0)
    assert contexts() == {0}


def test_two_workers_serve_the_embedding_model_to_256_clients():
    pytest.importorskip("transformers")
    in_fresh_process(serves_the_embedding_model)


def test_the_stages_run_from_the_first_device_to_the_second():
    pytest.importorskip("transformers")
    output = run("stages.py", "--seeded")
    assert "match the whole model" in output and "from cuda:0 to cuda:1" in output


def load_table():
    state["table"], state["runs"] = torch.arange(10.0, device="cuda"), []


@service.expose
@at.batched(max_size=8, pad=0, graphs=True)
@at.offload
def look_up(ids):
    state["runs"].append(ids.device.index)
    return state["table"][ids].sum(1).cpu()


@service.expose
def runs():
    return state["runs"]


async def graphs_on_each_workers_device():
    async with at.spawn(2, service, devices=[0, 1], init=load_table) as pool:
        for worker in pool:
            for n in range(1, 8):
                assert await at.rpc_call(worker, look_up, torch.arange(n)) == n * (n - 1) / 2
            assert await at.rpc_call(worker, runs) == [worker.index] * 2
        assert await asyncio.gather(*(at.rpc_call(w, contexts) for w in pool)) == [{0}, {1}]
    assert contexts() == set()


def test_each_worker_captures_graphs_on_its_own_device():
    in_fresh_process(graphs_on_each_workers_device)
