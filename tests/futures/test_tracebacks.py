"""An error that has been delivered keeps no tensor alive, and still says where it came from."""

import asyncio
import dataclasses
import gc
import traceback
import weakref

import pytest
import torch

import aiotensor as at
from tests.rpc.waiting import until


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def watched(alive):
    tensor = torch.ones(4)
    alive.append(weakref.ref(tensor))
    return tensor


def failing(alive):
    """A function with tensors in its closure, its variables, and the frames of its causes."""
    enclosed = watched(alive)

    def inner(argument):
        raise KeyError(len(argument) + len(enclosed))

    def forward(_):
        activations = watched(alive)
        try:
            inner(activations)
        except KeyError as error:
            raise ExceptionGroup("layers", [error]) from error

    return forward


async def coroutine(fn, x):
    return fn(x)


def generated(fn, x):
    def items():
        yield fn(x)

    return anext(at.offload(items)())


WAYS = {
    "to_thread": at.to_thread,
    "offload": lambda fn, x: at.offload(fn)(x),
    "then": lambda fn, x: at.ready(x).then(fn),
    "wrap": lambda fn, x: at.wrap(coroutine(fn, x)),
    "batched": lambda fn, x: at.batched(2)(fn)(x),
    "batched offload": lambda fn, x: at.batched(2)(at.offload(fn))(x),
    "generator": generated,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_a_kept_error_keeps_none_of_the_functions_tensors(way):
    alive = []
    [error] = await asyncio.gather(way(failing(alive), watched(alive)), return_exceptions=True)
    gc.collect()
    await until(lambda: not any(reference() is not None for reference in alive))
    text = "".join(traceback.format_exception(error))
    assert "in forward\n" in text
    assert "raise KeyError(len(argument) + len(enclosed))" in text


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_a_handled_error_keeps_none_of_the_awaiters_tensors(way, runtime):
    alive = []

    async def handles():
        own = watched(alive)
        try:
            await way(failing([]), None)
        except ExceptionGroup:
            return len(own)

    assert await asyncio.create_task(handles()) == 4
    await until(lambda: alive[0]() is None)


@pytest.mark.parametrize("way", ["call", "stream"])
async def test_a_call_that_could_not_be_sent_keeps_no_argument(local, way):
    alive, peer = [], await local(abs)
    send = at.rpc_call if way == "call" else lambda *args: anext(at.rpc_stream(*args))
    [error] = await asyncio.gather(send(peer, "abs", watched(alive), abs), return_exceptions=True)
    gc.collect()
    assert (type(error), alive[0]()) == (at.CodecError, None)


async def test_a_coroutine_that_passes_on_an_error_runs_on():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    caught, go = [], asyncio.Event()

    async def producer():
        try:
            raise Frozen(1)
        except Frozen as error:
            caught.append(error)
        await go.wait()
        return "ran on"

    task, future = asyncio.create_task(producer()), at.Future()
    await until(lambda: caught)
    future.set_exception(caught[0])
    go.set()
    assert (await task, future.exception()) == ("ran on", caught[0])
