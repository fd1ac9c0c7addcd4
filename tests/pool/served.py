"""What the tests' workers run. It imports no pytest, so that they start quickly."""

import asyncio
import atexit
import logging
import os
import subprocess
import sys
import threading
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


@service.expose
@at.offload
def offloaded_pid():
    return os.getpid()


@service.expose
@at.offload
def wedge(path):
    wedge_the_loop(path)


@service.expose
def wedge_the_loop(path):
    """Says that it has begun by making a file, and returns once that is gone."""
    Path(path).touch()
    while os.path.exists(path):
        threading.Event().wait(0.01)


def load_version(version, fails_in=None):
    if os.environ["AIOTENSOR_WORKER"] == str(fails_in):
        raise FileNotFoundError("no such checkpoint")
    state["version"] = version


@service.expose
def put(name, value):
    state[name] = value


@service.expose
async def get(name, seconds=0):
    await asyncio.sleep(seconds)
    return state.get(name)


def check():
    state["checks"] = state.get("checks", 0) + 1
    assert "weights" in state, "it was checked before on_start"
    if state.get("trouble") == "raises":
        raise OSError("the model gives NaN")
    if state.get("trouble") == "blocks":
        threading.Event().wait()
    return asyncio.Event().wait() if state.get("trouble") == "hangs" else None


@service.expose
@at.offload
def occupy(seconds):
    threading.Event().wait(seconds)


async def check_on_the_thread():
    await occupy(0)
    state["checks"] = state.get("checks", 0) + 1
    raise at.Overloaded("the queue is full")


def log_to_files(own, common):
    logging.basicConfig(filename=own, level=logging.INFO, format="%(message)s", force=True)
    logging.getLogger("app.common").addHandler(logging.FileHandler(common))
    logging.getLogger("app").warning("from init")


def log(name, level, *args, **options):
    logging.getLogger(name).log(level, *args, **options)


def log_an_error():
    try:
        raise KeyError("k")
    except KeyError:
        extra = {"sizes": [1, 2], "lock": threading.Lock()}
        logging.getLogger("app").exception("%s of %d%%", threading.Lock, 5, extra=extra)


def log_many(count, done):
    for number in range(count):
        logging.getLogger("app").warning("%d %s", number, "x" * 1000)
    Path(done).touch()
