"""An OpenAI-style /v1/chat/completions that streams SmolLM2's tokens as server-sent events."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated, Any, Literal

import msgspec
import smollm
import web
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from smollm import NAME, Generation

import aiotensor as at

MAX_BODY = 256 << 10

app = FastAPI(openapi_url=None)
Count = Annotated[int, msgspec.Meta(ge=1)]


class Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str


class StreamOptions(msgspec.Struct):
    include_usage: bool = False


class Question(msgspec.Struct, forbid_unknown_fields=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    model: str = NAME
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = None
    user: str | None = None


async def until_sent() -> AsyncIterator[AsyncExitStack]:
    """Holds things open until the response has been sent, or the client has gone."""
    async with AsyncExitStack() as stack:
        yield stack


@app.post("/v1/chat/completions")
async def complete(
    request: Request, held: Annotated[AsyncExitStack, Depends(until_sent)]
) -> Response:
    question = await web.read_json(request, Question, MAX_BODY)
    web.check_model(question.model, NAME)
    if question.temperature:
        raise web.Refused("this server decodes greedily: leave `temperature` out, or send 0")
    messages = msgspec.to_builtins(question.messages)
    max_tokens = question.max_completion_tokens or question.max_tokens
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": NAME}

    with web.while_connected(request):
        # Made before the response starts, so that a refusal still gets its status. When `held`
        # ends, closing the stream stops the generator, and closing the object frees its cache.
        generation = await held.enter_async_context(
            at.remote(web.workers(request), Generation, messages, max_tokens)
        )
        pieces = await held.enter_async_context(at.rpc_stream(generation, Generation.text))
        if question.stream:
            counted = (question.stream_options or StreamOptions()).include_usage
            return StreamingResponse(
                events(head, generation, pieces, counted),
                media_type="text/event-stream",
                headers={"cache-control": "no-cache", "x-accel-buffering": "no"},
            )
        message = {"role": "assistant", "content": "".join([piece async for piece in pieces])}
        reason, usage = await outcome(generation)
    choices = [{"index": 0, "message": message, "finish_reason": reason}]
    return web.json_response(
        {**head, "object": "chat.completion", "choices": choices, "usage": usage}
    )


async def outcome(generation: at.RemoteObject[Generation]) -> tuple[str, dict[str, int]]:
    reason, prompt, reply = await at.rpc_call(generation, Generation.outcome)
    usage = {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
    return reason, usage


async def events(
    head: dict[str, Any],
    generation: at.RemoteObject[Generation],
    pieces: AsyncIterator[str],
    counted: bool,
) -> AsyncIterator[bytes]:
    head = {**head, "object": "chat.completion.chunk"}

    def event(value: object) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(value)

    def delta(reason: str | None = None, **fields: str) -> bytes:
        return event({**head, "choices": [{"index": 0, "delta": fields, "finish_reason": reason}]})

    try:
        yield delta(role="assistant", content="")
        async for piece in pieces:
            if piece:
                yield delta(content=piece)
        reason, usage = await outcome(generation)
    except Exception as error:  # The status has been sent, so the error has to be an event.
        logging.getLogger("uvicorn.error").exception("a reply was cut short")
        yield event(web.describe(error)[1])
        return
    yield delta(reason)
    if counted:
        yield event({**head, "choices": [], "usage": usage})
    yield b"data: [DONE]\n\n"


@app.get("/usage")
async def usage_by_worker(request: Request) -> Response:
    state = request.app.state
    views = (worker.with_options(timeout=state.timeout) for worker in state.pools[0])
    return web.json_response(await asyncio.gather(*(at.rpc_call(v, smollm.usage) for v in views)))


if __name__ == "__main__":
    parser = web.arguments(__doc__)
    parser.add_argument("--replies", type=web.positive, default=8, help="at once, in each worker")
    options = parser.parse_args()
    limits = at.Limits(max_objects=options.replies)
    web.run(
        app,
        options,
        lambda: [at.spawn(options.workers, smollm.service, init=smollm.load, limits=limits)],
    )
