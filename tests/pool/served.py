"""What the tests' workers run. It imports no pytest, so that they start quickly."""

import asyncio
import atexit
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

import aiotensor as at
from aiotensor import _device
from aiotensor._rpc import stats
from aiotensor.testing import SimulatedDevices

service = at.Service()
state = {"inits": 0}
released = asyncio.Event()


def load():
    state["inits"] += 1
    torch.set_grad_enabled(False)


async def load_later(weights):
    await asyncio.sleep(0)
    state["weights"] = weights.add_(1)
    load()


def load_unless(flag):
    """Counts its runs beside `flag`, and fails or waits as the file says."""
    with open(f"{flag}.runs", "a") as runs:
        runs.write("x")
    while flag.exists() and flag.read_text() == "wait":
        time.sleep(0.01)
    if flag.exists():
        raise FileNotFoundError("no such checkpoint")
    load()


def load_simulated():
    SimulatedDevices(auto=True).__enter__()


@service.expose
def pid():
    return os.getpid()


@service.expose
def echo(value):
    return value


@service.expose
def inits():
    return state["inits"]


@service.expose
async def hold():
    await released.wait()
    return os.getpid()


@service.expose
def release():
    released.set()
    released.clear()


@service.expose
def count(n):
    yield from range(n)


@service.expose
class Tally:
    def __init__(self):
        self.total = 0

    def add(self, n):
        self.total += n
        return self.total


@service.expose
async def forward(worker, fn, *args):
    return await at.rpc_call(worker, fn, *args)


def clients():
    return stats()["clients"]


async def note_and_hang(path):
    with open(path, "a") as file:
        file.write("ran\n")
    await asyncio.Event().wait()


def touch_at_exit(path):
    atexit.register(Path(path).touch)


def start_child():
    return subprocess.Popen([sys.executable, "-ISc", "import time; time.sleep(60)"]).pid


def fault(loudly):
    _device.backend.fault(0)
    if loudly:
        raise RuntimeError("device-side assert triggered")


def on_device(x):
    return x * 2, str(x.device), torch.cuda.current_device()


def index_out_of_range():
    return torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].sum().item()
