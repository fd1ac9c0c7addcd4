"""One way to drive the simulated and the real backends, so that one suite checks them all."""

from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch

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
        backend.side_stream(0), backend.copy_stream(0)
        with backend.branch(backend.current_stream(0)):
            pass
        for dtype in (torch.float32, torch.int64):
            warm = self.tensor([1, 2], dtype=dtype)
            (warm.clone().fill_(1).add_(1).mul_(2) * 2 + 1).sum().item()
        [backend.pinned(size) for size in (8, 16, 32, 64) * 4]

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


@contextmanager
def open_rig(name):
    if name == "simulated":
        with SimulatedDevices(auto=True) as sim:
            yield Simulated(sim)
        return
    if find_spec("cupy") is None:
        pytest.skip("these tests hold a stream with a CuPy kernel")
    from aiotensor._device.cupy_backend import CupyBackend

    torch.cuda.init()
    backend = {
        "cupy": CupyBackend,
        "torch.cuda": _device.CudaBackend,
        "accelerator": lambda: _device.AcceleratorBackend("cuda"),
    }[name]()
    with _device.use_backend(backend):
        rig = Real(backend)
        try:
            yield rig
        finally:
            rig.release()
            torch.cuda.synchronize()
