"""Two devices, simulated or real, behind one face."""

from contextlib import contextmanager

import pytest
import torch

from aiotensor import _device
from aiotensor.testing import SimulatedDevices
from tests.devices import real_backend

needs_two = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
]
REAL = ["cupy", "torch.cuda", "accelerator"]
BACKENDS = ["simulated", *(pytest.param(name, marks=needs_two) for name in REAL)]


def contexts():
    """The GPUs on which this process has a context."""
    return set(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))


class Simulated:
    def __init__(self, sim):
        self.sim = sim
        self.device, self.tensor, self.stream = sim.device, sim.tensor, sim.stream
        self.use, self.on = sim.use, sim.on_device
        self.current_device = sim.current_device

    def current_stream(self, device):
        return self.sim.public_stream(self.sim.current_stream(device))

    def set_device(self, device):
        self.sim.place(self.sim.with_streams(self.sim.placement(), device, ()))

    def late(self, value, device):
        return self.tensor([float(value)], device)

    def contexts(self):
        return set(self.sim.contexts)


class Real:
    stream = staticmethod(torch.cuda.Stream)
    use = staticmethod(torch.cuda.stream)
    on = staticmethod(torch.cuda.device)
    set_device = staticmethod(torch.cuda.set_device)
    current_device = staticmethod(torch.cuda.current_device)
    current_stream = staticmethod(torch.cuda.current_stream)
    contexts = staticmethod(contexts)

    def device(self, index):
        return torch.device("cuda", index)

    def tensor(self, data, device):
        return torch.as_tensor(data).to(self.device(device))

    def late(self, value, device):
        """A tensor that its stream fills some milliseconds from now."""
        tensor = torch.zeros(1, device=self.device(device))
        with torch.accelerator.device_index(device):
            torch.cuda._sleep(10_000_000)
        return tensor.fill_(value)


@contextmanager
def two_devices(name):
    if name == "simulated":
        with SimulatedDevices(auto=True) as sim:
            yield Simulated(sim)
    else:
        with _device.use_backend(real_backend(name)):
            yield Real()
