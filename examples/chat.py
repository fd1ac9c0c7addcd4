"""An OpenAI-style /v1/chat/completions that streams SmolLM2's tokens as server-sent events."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import smollm
import web
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from smollm import NAME, Ending

import aiotensor as at

MAX_BODY = 256 << 10

app = FastAPI(openapi_url=None)
Count = Annotated[int, msgspec.Meta(ge=1)]
Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Zero = Annotated[float, msgspec.Meta(ge=0, le=0)]


class Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct):
    role: Literal["developer", "system", "user", "assistant"]
    content: str | list[Part] | None

    def for_model(self) -> dict[str, str]:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Question(msgspec.Struct, forbid_unknown_fields=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    model: str = NAME
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], msgspec.Meta(max_length=4)] = []
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1
    seed: int | None = None
    # Clients send these unasked. They are taken with the values that change nothing.
    n: Literal[1] = 1
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    logprobs: Literal[False] = False
    response_format: dict[Literal["type"], Literal["text"]] = {}
    store: bool = False
    metadata: dict[str, str] = {}
    user: str = ""


async def read_question(request: Request) -> Question:
    """A field that is null is as good as left out, even one that is not known here."""
    fields = await web.read_json(request, dict[str, Any], MAX_BODY)
    try:
        return msgspec.convert({k: v for k, v in fields.items() if v is not None}, Question)
    except msgspec.ValidationError as error:
        raise web.Refused(f"the request is not valid: {error}") from None


async def until_sent() -> AsyncIterator[AsyncExitStack]:
    """Holds things open until the response has been sent, or the client has gone."""
    async with AsyncExitStack() as stack:
        yield stack


@app.post("/v1/chat/completions")
async def complete(
    request: Request, held: Annotated[AsyncExitStack, Depends(until_sent)]
) -> Response:
    question = await read_question(request)
    web.check_model(question.model, NAME)
    if question.temperature is None:  # Greedy, unless `top_p` asks for a sample.
        question.temperature = 1 if question.top_p < 1 else 0
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": NAME}

    stream = at.rpc_stream(
        web.workers(request),
        smollm.reply,
        [message.for_model() for message in question.messages],
        max_tokens=question.max_completion_tokens or question.max_tokens,
        stops=[question.stop] if isinstance(question.stop, str) else question.stop,
        temperature=question.temperature,
        top_p=question.top_p,
        seed=question.seed,
    )
    # When `held` ends, closing the stream stops the generator, which gives up its place.
    pieces = await held.enter_async_context(stream)
    try:
        await anext(pieces)  # Before the response starts, so that a refusal gets its status.
    except smollm.TooLong as error:
        raise web.Refused(error.args[0]) from None
    if question.stream:
        return StreamingResponse(
            events(head, pieces, bool(question.stream_options.include_usage)),
            media_type="text/event-stream",
            headers={"cache-control": "no-cache", "x-accel-buffering": "no"},
        )
    *texts, ending = [piece async for piece in pieces]
    message = {"role": "assistant", "content": "".join(texts)}
    choices = [{"index": 0, "message": message, "finish_reason": ending.reason}]
    return web.json_response(
        {**head, "object": "chat.completion", "choices": choices, "usage": usage(ending)}
    )


def usage(ending: Ending) -> dict[str, int]:
    _, prompt, reply = ending
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


async def events(
    head: dict[str, Any], pieces: AsyncIterator[str | Ending], counted: bool
) -> AsyncIterator[bytes]:
    head = {**head, "object": "chat.completion.chunk"}

    def event(value: object) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(value)

    def delta(reason: str | None = None, **fields: str) -> bytes:
        return event({**head, "choices": [{"index": 0, "delta": fields, "finish_reason": reason}]})

    try:
        yield delta(role="assistant", content="")
        async for piece in pieces:
            if isinstance(piece, Ending):
                yield delta(piece.reason)
                if counted:
                    yield event({**head, "choices": [], "usage": usage(piece)})
            elif piece:
                yield delta(content=piece)
        yield b"data: [DONE]\n\n"
    except Exception as error:  # The status has been sent, so the error has to be an event.
        logging.getLogger("uvicorn.error").exception("a reply was cut short")
        yield event(web.describe(error)[1])


@app.get("/usage")
async def usage_by_worker(request: Request) -> Response:
    state = request.app.state
    views = (worker.with_options(timeout=state.timeout) for worker in state.pools[0])
    return web.json_response(await asyncio.gather(*(at.rpc_call(v, smollm.usage) for v in views)))


if __name__ == "__main__":
    parser = web.arguments(__doc__)
    parser.add_argument("--replies", type=web.positive, default=32, help="at once, in each worker")
    parser.add_argument("--pages", type=web.positive, default=512, help="of 128 tokens, in a cache")
    options = parser.parse_args()
    load = partial(smollm.load, options.replies, options.pages)
    web.run(app, options, lambda: [at.spawn(options.workers, smollm.service, init=load)])
