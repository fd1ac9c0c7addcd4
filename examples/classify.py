"""Image classification with ResNet-50: concurrent requests share batches."""

from typing import Any

import images
import resnet
import torch
import web
from fastapi import FastAPI, Request, Response

import aiotensor as at

# In each worker

service = at.Service()


def load() -> None:
    global model
    model = resnet.Model()


@at.batched(max_size=32, max_queue=128, device=resnet.DEVICE)
@at.offload
def logits(batch: torch.Tensor) -> torch.Tensor:
    # Nothing here waits for the GPU, so the next batch is launched while this one runs.
    return model(batch).to("cpu", non_blocking=True)


@service.expose
async def classify(image: torch.Tensor, top: int) -> list[dict[str, Any]]:
    return model.best(await logits(image), top)


# In the web server

app = FastAPI(openapi_url=None)


@app.post("/classify")
async def classes(request: Request) -> Response:
    image, top = await images.read(request)
    best = await at.rpc_call(web.workers(request), classify, image, top)
    return web.json_response({"classes": best})


if __name__ == "__main__":
    options = web.arguments(__doc__, images.CONNECTIONS).parse_args()
    web.run(app, options, lambda: [at.spawn(options.workers, service, init=load)])
