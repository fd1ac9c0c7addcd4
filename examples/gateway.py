"""An OpenAI-style /v1/embeddings in front of a pool of all-MiniLM-L6-v2 workers."""

import asyncio
import base64
from typing import Annotated, Literal

import msgspec
import torch
import web
from fastapi import FastAPI, Request, Response
from minilm import MAX_TOKENS, NAME, Encoder

import aiotensor as at

MAX_BODY = 4 << 20

# In each worker

service = at.Service()


def load() -> None:
    global encoder
    encoder = Encoder()


@service.expose
@at.batched(max_size=32, max_queue=4096)
@at.offload
def embed(texts: list[str]) -> tuple[torch.Tensor, list[int]]:
    """Each caller sends one text. It gets a vector, and the count of tokens before any cut."""
    rows = encoder.tokenizer(texts, verbose=False)["input_ids"]
    vectors = encoder.embed_tokens([row[:-1][: MAX_TOKENS - 1] + row[-1:] for row in rows])
    return vectors.to("cpu", non_blocking=True), [len(row) for row in rows]


# In the gateway

app = FastAPI(openapi_url=None)
Text = Annotated[str, msgspec.Meta(min_length=1, max_length=32_768)]


class Question(msgspec.Struct, forbid_unknown_fields=True):
    input: Text | Annotated[list[Text], msgspec.Meta(min_length=1, max_length=2048)]
    model: str = NAME
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=384, le=384)] | None = None
    user: str | None = None
    truncate: bool = False


@app.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    question = await web.read_json(request, Question, MAX_BODY)
    web.check_model(question.model, NAME)
    texts = [question.input] if isinstance(question.input, str) else question.input

    # A call for each text: a long list spreads over the pool, and short ones share batches.
    pool = web.workers(request)
    calls = [at.rpc_call(pool, embed, text) for text in texts]
    try:
        rows = await asyncio.gather(*calls)
    finally:
        for call in calls:  # When one fails, `gather` leaves the others running.
            call.cancel()

    data, used = [], 0
    for index, (vector, tokens) in enumerate(rows):
        if tokens > MAX_TOKENS and not question.truncate:
            raise web.Refused(
                f"input {index} has {tokens} tokens, but the model reads {MAX_TOKENS}: "
                'split it, or send "truncate": true'
            )
        used += min(tokens, MAX_TOKENS)
        if question.encoding_format == "base64":
            embedding = base64.b64encode(vector.numpy().astype("<f4")).decode()
        else:
            embedding = vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    usage = {"prompt_tokens": used, "total_tokens": used}
    return web.json_response({"object": "list", "data": data, "model": NAME, "usage": usage})


if __name__ == "__main__":
    options = web.arguments(__doc__).parse_args()
    web.run(app, options, lambda: [at.spawn(options.workers, service, init=load)])
