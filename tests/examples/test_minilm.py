"""The gateway's model under the gateway's decorators, with no download and no web server."""

import asyncio

import pytest
import torch

import aiotensor as at
from examples.minilm import PAD, Encoder


@pytest.mark.gpu
async def test_the_encoder_is_captured_and_padding_changes_no_vector(caplog):
    pytest.importorskip("transformers")
    encoder = Encoder(seeded=True)

    @at.batched(max_size=32, pad=PAD, graphs=True)
    @at.offload
    def embed(tokens):
        return encoder.embed_padded(tokens).to("cpu", non_blocking=True)

    for first in range(3):
        rows = [torch.arange(first, first + length) for length in (3, 17, 40)]
        alone = [encoder.embed_padded(row[None])[0].cpu() for row in rows]
        torch.testing.assert_close(
            await asyncio.gather(*map(embed, rows)), alone, atol=1e-4, rtol=0
        )
    assert not [record for record in caplog.records if record.name == "aiotensor"]
