"""A script for two ranks. Rank 1 calls rank 0, whose globals must be the ones that are used."""

import asyncio
import enum
import functools
import os
import threading
from dataclasses import dataclass

import torch

import aiotensor as at

RANK = int(os.environ["RANK"])
weights, lock, singleton = torch.zeros(1), threading.Lock(), None


def push(gradient=1):
    global singleton
    with lock:
        singleton = singleton or []
        singleton.append(RANK)
        return weights.add_(gradient).item()


def counted(fn):
    calls = []

    def wrapper():
        calls.append(fn())
        return calls

    return wrapper


def wrapped(fn):
    return functools.wraps(fn)(lambda: fn())


@counted
def without_wraps():
    return RANK


@wrapped
@torch.no_grad()
def with_wraps():
    return RANK


@functools.cache
def cached():
    return RANK, id(object)


@at.offload
def offloaded(default=RANK):
    return default


@at.batched(max_size=4, max_wait=10)
def batched(items):
    return [(RANK, len(items))] * len(items)


def stream():
    yield RANK


class Colour(enum.Enum):
    RED = 1


class Refused(Exception):
    pass


def refuse():
    raise Refused(RANK)


@dataclass
class Shard:
    colour: Colour = Colour.RED
    home = RANK

    class Inner:
        def owner(self):
            return RANK

    def owner(self):
        return RANK

    @classmethod
    def lives(cls):
        return cls.home

    @staticmethod
    @at.offload
    def static():
        return RANK


if RANK == 0:

    def differs():
        return "zero"

    class Differs:
        def method(self):
            return "zero"

else:

    def differs():
        return "one"

    class Differs:
        def method(self):
            return "one"

    def lacking():
        pass


async def call_rank_0():
    call = functools.partial(at.rpc_call, 0)
    step = 2

    def nested():
        return push(step)

    class Local:
        def owner(self):
            return RANK

    assert [await call(push), await call(push), await call(nested)] == [1, 2, 4]
    assert await call(functools.partial(push, 3)) == 7
    assert await call(lambda: (weights.item(), singleton)) == (7, [0] * 4)
    assert (weights.item(), singleton) == (0, None)

    assert [await call(without_wraps), await call(without_wraps)] == [[0], [0, 0]]
    for fn in with_wraps, with_wraps.__wrapped__, offloaded, at.offload(nested_rank()):
        assert await call(fn) == 0
    for fn in Shard().owner, Shard.lives, Shard.static, Shard.Inner().owner, Local().owner:
        assert await call(fn) == 0
    await call(cached), await call(cached)
    assert await call(lambda: cached.cache_info().hits) == 1
    assert await asyncio.gather(*(call(batched, n) for n in range(4))) == [(0, 4)] * 4
    async with at.rpc_stream(0, stream) as items:
        assert [item async for item in items] == [0]
    for cls in Shard, Local:
        async with at.remote(0, cls) as remote:
            assert await at.rpc_call(remote, "owner") == 0

    same, home, shard = await call(lambda s: (type(s) is Shard, s.home, Shard()), Shard())
    assert (same, home, shard, shard.home) == (True, 0, Shard(), 1)
    function, made = await call(lambda: (push, lambda: RANK))
    assert function is push and made() == 1
    [error] = await asyncio.gather(call(refuse), return_exceptions=True)
    assert type(error) is Refused and error.args == (0,)

    for fn, name, why in [
        (differs, "'differs'", "differently"),
        (Differs().method, "'Differs.method'", "differently"),
        (Differs, "'Differs'", "differently"),
        (lacking, "'lacking'", "not defined"),
    ]:
        [error] = await asyncio.gather(call(fn), return_exceptions=True)
        assert type(error) is at.CodecError and name in str(error) and why in str(error), error
    print("rank 0 used its own", flush=True)


def nested_rank():
    return lambda: RANK


async def main():
    async with at.join():
        if RANK == 1:
            await call_rank_0()


if __name__ == "__main__":
    at.run(main())
