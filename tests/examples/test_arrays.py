"""The real ResNet-50 classifies NumPy images that several clients send over TCP."""

import asyncio
import runpy
from pathlib import Path

import numpy
import pytest
import torch

import aiotensor as at
from tests.examples.support import PATIENCE

pytestmark = [pytest.mark.hub, pytest.mark.timeout(PATIENCE)]

SECRET = "a secret for this test"


async def test_every_client_gets_the_answers_for_its_own_images():
    pytest.importorskip("transformers")
    resnet = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "resnet.py"))
    model, service = resnet["Model"](), at.Service()

    def logits(images):
        return model(torch.from_numpy(numpy.stack(images)).to(resnet["DEVICE"])).cpu()

    service.expose(at.batched(4)(at.offload(logits)))
    random = numpy.random.default_rng(0)
    tiles = random.integers(0, 256, (4, 6, 7, 7, 3), numpy.uint8)
    images = tiles.repeat(32, 2).repeat(32, 3)

    async def client(own):
        async with at.connect(server.address, secret=SECRET) as peer:
            calls = []
            for image in own:  # Later images arrive while earlier ones wait for their batch.
                calls.append(at.rpc_call(peer, "logits", image))
                await peer.ping()
            return torch.stack(await asyncio.gather(*calls))

    async with at.serve(service, "tcp://127.0.0.1:0", secret=SECRET) as server:
        answers = torch.cat(await asyncio.gather(*map(client, images)))
    direct = torch.cat([logits(own) for own in images])
    torch.testing.assert_close(answers, direct, atol=0.02, rtol=0)
    assert torch.pdist(direct, p=float("inf")).min() > 0.2  # Another's answer would not pass.
