"""What the tests' workers, ranks and servers run."""

import asyncio
import os
import weakref

import torch

import aiotensor as at

alive = weakref.WeakSet()
kept = {}
service = at.Service()


@service.expose
class Log:
    def __init__(self, *held):
        self.items, self.held = [], held
        alive.add(self)

    def add(self, item, ballast=None):
        self.items.append(item)
        return len(self.items)

    def read(self):
        return self.items

    def pid(self):
        return os.getpid()

    def each(self):
        yield from self.items

    async def add_to_held(self, item):
        return await at.rpc_call(self.held[0], "add", item)


class Layer(torch.nn.Linear):
    def width(self):
        return self.in_features


@service.expose
def count():
    return len(alive)


@service.expose
def echo(value):
    return value


@service.expose
async def call(to, fn, *args):
    return await at.rpc_call(to, fn, *args)


@service.expose
def keep(value, name="it"):
    kept[name] = value


@service.expose
async def call_kept(fn, *args):
    return await at.rpc_call(kept["it"], fn, *args)


@service.expose
def fetch(name="it"):
    return kept[name]


@service.expose
def forget():
    kept.clear()


@service.expose
def items_here(log: at.RemoteObject[Log]):
    return log.local().items


@service.expose
def share_log():
    return at.share(Log())


@service.expose
@at.offload
def share_on_a_thread():
    return at.share(Log())


@service.expose
async def share_later():
    await asyncio.sleep(0)
    return {"log": at.share(Log())}


@service.expose
def share_beside(name):
    """The message is walked again for a huge number, and can't be sent with a lock."""
    return at.share(Log()), {"huge": 1 << 70, "lock": os.fstat, "object": Layer(1, 1)}[name]


@service.expose
def share_logs(n):
    for _ in range(n):
        yield at.share(Log())


@service.expose
def share_layer():
    return at.share(Layer(3, 2))


@service.expose
def share_one():
    if "one" not in kept:
        kept["one"] = at.share(Log())
    return kept["one"]


@service.expose
async def close_one():
    await kept.pop("one").aclose()


async def create(to):
    return await at.remote(to, Log)


async def pass_on(to):
    await at.rpc_call(to, keep, kept["it"])


async def share_with(to):
    await at.rpc_call(to, keep, at.share(Log()))


async def call_all_kept(fn, *args):
    return await at.rpc_all(kept["it"], fn, *args)


async def lend_own(to):
    async with at.share(log := Log()) as handle:
        await at.rpc_call(to, call, handle, "add", "from afar")
    return log.items


async def until(condition):
    """`condition` may return an awaitable."""
    async with asyncio.timeout(30):
        while not (await result if asyncio.isfuture(result := condition()) else result):
            await asyncio.sleep(0.005)


async def freed(to, left=0):
    await until(lambda: at.rpc_call(to, count).then(lambda n: n == left))
