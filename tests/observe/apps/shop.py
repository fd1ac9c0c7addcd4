"""A service that the tests serve from the command line, with this folder as the current one."""

import asyncio
import os
import sys
from dataclasses import dataclass

import torch

import aiotensor as at

service = at.Service()
loaded = []
gate = asyncio.Event()
recorded = None


@dataclass
class Coupon:
    percent: int


def load():
    loaded.append(os.getpid())
    torch.set_grad_enabled(False)


async def load_traced():
    global recorded
    import recording

    load()
    recorded = recording.start()


def broken():
    raise FileNotFoundError("no weights at\n/nowhere")


@service.expose
def who() -> dict:
    """Where this runs."""
    telemetry = "opentelemetry" in sys.modules
    return {
        "pid": os.getpid(),
        "loaded": loaded,
        "grad": torch.is_grad_enabled(),
        "otel": telemetry,
    }


@service.expose
def echo(value):
    return value


@service.expose
def loud(colour: str = "[red]x[/red]"):
    """\x1b]0;title\x07 [bold]plain[/bold] \u202eright \x9b2J :smile:"""


@service.expose
def fail():
    raise KeyError("sold out")


@service.expose
async def wait(label=""):
    await gate.wait()


@service.expose
async def slow(seconds):
    await asyncio.sleep(seconds)
    return "finished"


@service.expose
def count(n, then_fail=False):
    yield from range(n)
    if then_fail:
        raise ValueError("ran dry")


@service.expose
@at.batched(max_size=4, max_wait=5)
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@service.expose
@at.offload
def in_thread():
    from opentelemetry import baggage, trace

    with trace.get_tracer("shop").start_as_current_span("inside"):
        return baggage.get_baggage("customer")


@service.expose
class Basket:
    def add(self, n: int) -> int:
        """Put things in."""
        return n


@service.expose
def take_spans():
    return recorded.spans()
