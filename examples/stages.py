"""ResNet-50 in two stages. Run this to compare them with the whole model."""

import argparse
import asyncio
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import resnet
import torch

import aiotensor as at

CUT = 4
"""The first stage ends after two of the four groups of blocks, with 1.6 MB for each image."""

first, second = at.Service(), at.Service()


def load(part: slice, seeded: bool) -> None:
    global model
    model = resnet.Model(part, seeded)


@at.batched(max_size=32, max_queue=128, device=resnet.DEVICE)
@at.offload
def forward(batch: torch.Tensor) -> torch.Tensor:
    return model(batch)


@first.expose
async def begin(image: torch.Tensor, then: at.Worker, top: int) -> dict[str, Any]:
    """The activations go straight to `then`, and stay on the GPU if there is one."""
    activations = await forward(image)
    result = await at.rpc_call(then, "finish", activations, top)
    return result | {"route": f"{activations.device} to {result['route']}"}


@second.expose
async def finish(activations: torch.Tensor, top: int) -> dict[str, Any]:
    computed = await forward(activations)
    logits = await at.to(computed, "cpu")
    return {"logits": logits, "classes": model.best(logits, top), "route": str(computed.device)}


def spawn(workers: int, seeded: bool = False) -> list[AbstractAsyncContextManager[at.Pool]]:
    """A pool for each stage, on alternate GPUs if there are several."""
    gpus = range(torch.cuda.device_count())
    stages = (first, slice(CUT), gpus[0::2]), (second, slice(CUT, None), gpus[1::2])
    return [
        at.spawn(workers, service, devices=devices or None, init=partial(load, part, seeded))
        for service, part, devices in stages
    ]


async def compare(seeded: bool) -> None:
    images = torch.randint(256, (8, resnet.SIDE, resnet.SIDE, 3), dtype=torch.uint8)
    images //= torch.arange(1, 9, dtype=torch.uint8).view(-1, 1, 1, 1)  # Noise alone is all alike.
    whole = at.to_thread(lambda: resnet.Model(seeded=seeded)(images.to(resnet.DEVICE)).cpu())
    starting = spawn(1, seeded)
    async with starting[0] as firsts, starting[1] as seconds:
        calls = (at.rpc_call(firsts, begin, image, seconds[0], 1) for image in images)
        results = await asyncio.gather(*calls)
    logits = torch.stack([result["logits"] for result in results])
    expected = await whole
    # A GPU picks its kernels by batch size, and they round differently.
    error = (logits - expected).abs().max() / expected.abs().max()
    if not error < (1e-2 if resnet.DEVICE == "cuda" else 1e-4):
        raise SystemExit(f"The stages differ from the whole model by {error:.1e} of its range.")
    print(f"{len(images)} images through two stages on {resnet.DEVICE} match the whole model.")
    print(f"They went from {results[0]['route']}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeded", action="store_true", help="seeded weights, with no download")
    at.run(compare(parser.parse_args().seeded))
