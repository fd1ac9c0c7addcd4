"""The service that the tests call, and the process that serves it."""

import asyncio
import contextlib
import dataclasses
import os
import ssl
import threading
import time
import weakref

import torch

import aiotensor as at

SECRET = "a secret for the tests"

service = at.Service()
log = []
alive = weakref.WeakSet()


@dataclasses.dataclass
class Point:
    x: int
    y: torch.Tensor


@dataclasses.dataclass
class Stranger:
    def __post_init__(self):
        log.append("built a Stranger")


class Odd(Exception):
    def __init__(self, lock, code):
        super().__init__(f"odd failure {code}")
        self.lock = lock


@service.expose
def echo(value=None):
    return value


@service.expose
async def echo_async(value=None):
    return value


@service.expose
@at.offload
def echo_offloaded(value=None):
    return value


@service.expose
def shift(point: Point, *, by: int = 1) -> Point:
    """Move a point."""
    return Point(point.x + by, point.y + by)


@service.expose
def pid():
    return os.getpid()


@service.expose
def take_log():
    taken, log[:] = log[:], []
    return taken


@service.expose
def note(text):
    log.append(text)


@service.expose
async def note_async(text):
    log.append(text)


@service.expose
@at.offload
def note_offloaded(text):
    log.append(text)


@service.expose
def hold_loop(seconds):
    time.sleep(seconds)


@service.expose
async def hold_loop_async(seconds):
    time.sleep(seconds)


@service.expose
@at.offload
def hold_lane(seconds):
    time.sleep(seconds)


@service.expose
async def sleep(seconds):
    log.append("sleeping")
    try:
        await asyncio.sleep(seconds)
    except asyncio.CancelledError:
        log.append("cancelled")
        raise
    return seconds


@service.expose
def fail(how):
    if how == "lock":
        return threading.Lock()
    if how == "odd":
        raise Odd(threading.Lock(), 7)
    raise ValueError("a bad value")


@service.expose
def die():
    os._exit(1)


@service.expose
def count(n):
    try:
        yield from range(n)
    finally:
        log.append("closed")


@service.expose
class Counter:
    def __init__(self, start: int = 0):
        self.value = start
        self.callback = lambda: log.append("ran an attribute")
        alive.add(self)

    def add(self, n: int = 1) -> int:
        self.value += n
        return self.value

    async def get(self) -> int:
        return self.value

    def upto(self):
        yield from range(self.value)

    @property
    def secret(self):
        log.append("ran a property")
        return print

    def _reset(self):
        log.append("ran a private method")


@service.expose
def counters():
    return len(alive)


def unexposed():
    log.append("ran an unexposed function")


@service.expose
@at.offload
def slow_double(x):
    torch.cuda._sleep(20_000_000)
    return {"device": str(x.device), "doubled": x * 2}


@service.expose
def slow_rows(x):
    row = torch.empty_like(x[0])
    for source in x:
        torch.cuda._sleep(5_000_000)
        yield row.copy_(source)


@service.expose
def cupy_double(x):
    return type(x).__module__, x * 2


def main(pipe, address=None, certificate=None, run=at.run, **options):
    """Serve at `address`; with a certificate, on TCP and TLS as well. Send back the addresses."""

    async def serve():
        async with contextlib.AsyncExitStack() as stack:
            first = await stack.enter_async_context(at.serve(service, address, **options))
            addresses = {"unix": first.address}
            if certificate:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(certificate)
                for path, tls in ("tcp", None), ("tls", context):
                    opening = at.serve(service, "tcp://127.0.0.1:0", secret=SECRET, ssl=tls)
                    addresses[path] = (await stack.enter_async_context(opening)).address
            asyncio.get_running_loop().call_soon(pipe.send, addresses)
            await first.serve_forever()

    run(serve())
