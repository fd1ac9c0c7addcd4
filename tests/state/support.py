"""Contexts to enter, and a way to see which are in force that uses torch as a model would."""

import asyncio
import contextlib
import sys

import pytest
import torch
import uvloop
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

import aiotensor as at
from aiotensor import _device

WEIGHT = torch.ones(2, 2, requires_grad=True)
INPUT = torch.ones(2, 2)
sightings = []

needs_eager = pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came in 3.12")


class FunctionSpy(TorchFunctionMode):
    def __init__(self, name):
        self.name = name

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.mm:
            sightings.append(f"function {self.name}")
        return func(*args, **(kwargs or {}))


class DispatchSpy(TorchDispatchMode):
    def __init__(self, name):
        super().__init__()
        self.name = name

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Spares the import of the compiler.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            sightings.append(f"dispatch {self.name}")
        return func(*args, **(kwargs or {}))


def hook_spy(name):
    def pack(tensor):
        sightings.append(f"hook {name}")
        return tensor.detach()

    return saved_tensors_hooks(pack, lambda tensor: tensor)


CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "bfloat16": lambda: torch.autocast("cpu", torch.bfloat16),
    "float16": lambda: torch.autocast("cpu", torch.float16),
    "float16 off": lambda: torch.autocast("cpu", torch.float16, enabled=False),
    "meta": lambda: torch.device("meta"),
    "one thread": lambda: torch.autograd.set_multithreading_enabled(False),
    "function a": lambda: FunctionSpy("a"),
    "function b": lambda: FunctionSpy("b"),
    "dispatch a": lambda: DispatchSpy("a"),
    "dispatch b": lambda: DispatchSpy("b"),
    "hooks a": lambda: hook_spy("a"),
    "hooks b": lambda: hook_spy("b"),
    "no hooks": lambda: disable_saved_tensors_hooks("not here"),
}
UNDOING = {
    "grad": torch.enable_grad,
    "no inference": lambda: torch.inference_mode(False),
    "cpu": lambda: torch.device("cpu"),
}


def observe():
    sightings.clear()
    product = torch.mm(INPUT, WEIGHT.clone())  # Autocast caches only leaves.
    hooks_allowed = False
    with contextlib.suppress(RuntimeError), hook_spy("trial"):
        hooks_allowed = True
    return {
        "grad": product.requires_grad,
        "inference": product.is_inference(),
        "dtype": product.dtype,
        "autocast dtype": torch.get_autocast_dtype("cpu"),
        "device": (torch.empty(0).device.type, torch.get_default_device().type),
        "threads": torch.autograd.is_multithreading_enabled(),
        "spies": tuple(sightings),
        "compiler knows": is_in_torch_dispatch_mode(),
        "hooks allowed": hooks_allowed,
        "placement": _device.backend.placement(),
    }


def observe_in(context):
    with context():
        return observe()


async def in_runtime(main):
    async with at.runtime():
        return await main


HOSTS = {
    "at.run": at.run,
    "asyncio": lambda main: asyncio.run(in_runtime(main)),
    "uvloop": lambda main: uvloop.run(in_runtime(main)),
}


async def pause(steps=1):
    for _ in range(steps):
        await asyncio.sleep(0)


async def look():
    return observe()


async def hold(context, steps=3):
    """What a task sees at each step inside `context`, and after it."""
    seen = []
    with context():
        for _ in range(steps):
            await asyncio.sleep(0)
            seen.append(observe())
    return seen, observe()


async def assert_tasks_are_isolated():
    outside, inside = observe(), observe_in(torch.inference_mode)
    neighbour = asyncio.create_task(hold(torch.inference_mode))
    await pause(2)
    assert observe() == outside
    assert await neighbour == ([inside] * 3, outside)
