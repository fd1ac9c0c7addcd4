"""One way to drive the simulated and the real backends, so that one suite checks them all."""

import importlib
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import aiotensor as at
from aiotensor import _device
from aiotensor.testing import SimulatedDevices


class Simulated:
    def __init__(self, sim):
        self.backend = sim
        self.device = sim.device(0)
        self.tensor = sim.tensor
        self.stream = sim.stream
        self.use = sim.use

    def hold(self):
        """Keep the current stream busy until `release`."""
        self.backend.auto = False

    def release(self):
        self.backend.auto = True


class Real:
    """A stream is held by a kernel that spins until the host sets a flag in pinned memory."""

    def __init__(self, backend):
        import cupy

        self.backend = backend
        self.device = torch.device("cuda", 0)
        self.stream = torch.cuda.Stream
        self.use = torch.cuda.stream
        self._flag = torch.zeros(1, dtype=torch.int32).pin_memory()
        self._spin = cupy.RawKernel(
            """extern "C" __global__ void spin(volatile int* flag) {
                long long start = clock64();
                while (!*flag && clock64() - start < 10000000000LL) {}
            }""",
            "spin",
        )
        # Loading a kernel, making a stream or taking pinned memory may wait for
        # the kernels that are running.
        self.hold()
        self.release()
        backend.side_streams(0), backend.copy_stream(0), backend.check()
        with backend.branch(backend.current_stream(0)):
            pass
        for dtype in (torch.float32, torch.int64):
            warm = self.tensor([1, 2], dtype=dtype)
            (warm.clone().fill_(1).add_(1).mul_(2) * 2 + 1).sum().item()
        [backend.pinned(size) for size in (8, 16, 32, 64) * 4 + (512,) * 16]

    def tensor(self, data, dtype=None):
        return torch.as_tensor(data, dtype=dtype).pin_memory().to(self.device, non_blocking=True)

    def hold(self):
        import cupy

        self._flag[0] = 0
        current = cupy.cuda.Stream.from_external(torch.cuda.current_stream())
        self._spin((1,), (1,), (self._flag.data_ptr(),), stream=current)

    def release(self):
        self._flag[0] = 1


BACKENDS = [
    "simulated",
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch.cuda", "accelerator")),
]


def real_backend(name):
    if name == "cupy":
        pytest.importorskip("cupy")
        from aiotensor._device.cupy import CupyBackend

        return CupyBackend()
    return _device.CudaBackend() if name == "torch.cuda" else _device.AcceleratorBackend("cuda")


def in_fresh_process(fn, *args, **env):
    """Run a test module's `async def` in a process that has not touched a device."""
    call = f"from tests.devices import _main; _main({fn.__module__!r}, {fn.__name__!r}, {args!r})"
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", call],
        cwd=Path(__file__).parents[1],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-4000:]


def _main(module, name, args):
    at.run(getattr(importlib.import_module(module), name)(*args))


@contextmanager
def open_rig(name):
    if name == "simulated":
        with SimulatedDevices(auto=True) as sim:
            yield Simulated(sim)
        return
    if find_spec("cupy") is None:
        pytest.skip("these tests hold a stream with a CuPy kernel")
    torch.cuda.init()
    backend = real_backend(name)
    with _device.use_backend(backend):
        rig = Real(backend)
        try:
            yield rig
        finally:
            rig.release()
            torch.cuda.synchronize()
