"""What a type checker must infer. Check it with `mypy tests/rpc/inferred.py`; it is never run."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, assert_type

import torch

import aiotensor as at

service = at.Service()


@service.expose
def plain(x: int, *, scale: float = 1) -> str:
    return str(x * scale)


@service.expose(name="other")
async def coroutine(x: int) -> bytes:
    return bytes(x)


@service.expose
@at.offload
def offloaded(x: int) -> float:
    return x / 2


@service.expose
@at.batched(8)
@at.offload
@torch.inference_mode()
def stacked(images: torch.Tensor) -> torch.Tensor:
    return images


@service.expose
@at.batched(8)
async def listed(texts: list[str]) -> list[int]:
    return [len(text) for text in texts]


@service.expose
def future() -> at.Future[int]:
    return at.ready(1)


@service.expose
def generator() -> Iterator[int]:
    yield 1


@service.expose
class Model:
    def __init__(self, size: int) -> None:
        self.size = size

    def plain(self, x: int) -> str:
        return str(x)

    @at.offload
    def offloaded(self) -> float:
        return 1.0

    async def tokens(self) -> AsyncIterator[str]:
        yield ""


async def main() -> None:
    async with at.serve(service) as server, at.connect(server.address) as peer:
        assert_type(peer, at.Peer)
        assert_type(at.rpc_call(peer, plain, 1, scale=2), at.Future[str])
        assert_type(await at.rpc_call(peer, coroutine, 1), bytes)
        assert_type(await at.rpc_call(0, offloaded, 1), float)
        assert_type(await at.rpc_call(peer.with_options(timeout=1), future), int)
        assert_type(await at.rpc_call(peer, stacked, torch.ones(1)), torch.Tensor)
        assert_type(await at.rpc_call(peer, listed, "text"), int)
        assert_type(await at.rpc_call(peer, "plain", 1), Any)
        at.rpc_call(peer, plain, "1")  # type: ignore[call-overload]
        async with at.rpc_stream(peer, generator) as items:
            assert_type(await anext(items), int)
        model = await at.remote(peer, Model, 1)
        assert_type(await at.rpc_call(model, Model.plain, 1), str)
        assert_type(await at.rpc_call(model, Model.offloaded), float)
        assert_type(await anext(at.rpc_stream(model, Model.tokens)), str)
    assert_type(at.connect_sync("").call(offloaded, 1), float)
