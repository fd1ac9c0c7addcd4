"""The CUDA backend itself, without a GPU, over a model of how torch sets the current device."""

import asyncio
import functools
import inspect
import re
import threading

import pytest
import torch

import aiotensor as at
from aiotensor import _device
from aiotensor._internals import gpu_calls

CUDA = 1  # torch's number for the type of device
BOUND = {
    "get_device": "_cuda_getDevice",
    "exchange_device": "_cuda_exchangeDevice",
    "has_context": "_cuda_hasPrimaryContext",
    "get_stream": "_cuda_getCurrentStream",
    "get_stream_handle": "_cuda_getCurrentRawStream",
    "set_stream": "_cuda_setStream",
    "exchange_any_device": "_accelerator_exchangeDevice",
    "restore_any_device": "_accelerator_maybeExchangeDevice",
}


class Model:
    """c10/cuda/CUDAFunctions.cpp. A method has the name of the function in `torch._C`."""

    class Thread(threading.local):
        driver, target = 0, None

    def __init__(self):
        self.thread, self.contexts = self.Thread(), set()
        self.start_streams = functools.cache(self.touch)  # It asks CUDA for their priorities.

    def touch(self):
        """Any call to CUDA that needs a context."""
        self.contexts.add(self.thread.driver)
        return self.thread.driver

    def _cuda_getDevice(self):
        return self.thread.driver if self.thread.target is None else self.thread.target

    def _cuda_exchangeDevice(self, device):
        before, self.thread.target, self.thread.driver = self._cuda_getDevice(), None, device
        self.touch()
        return before

    _accelerator_exchangeDevice = _cuda_exchangeDevice

    def _accelerator_maybeExchangeDevice(self, device):
        if device in self.contexts:
            self._cuda_exchangeDevice(device)
        else:
            self.thread.target = device

    def _cuda_maybeExchangeDevice(self, device):
        if device != self.thread.driver:  # Otherwise the target stays as it is.
            self._accelerator_maybeExchangeDevice(device)

    def _cuda_hasPrimaryContext(self, device):
        return device in self.contexts

    def _cuda_getCurrentStream(self, device):
        self.start_streams()
        return 0, device, CUDA

    def _cuda_getCurrentRawStream(self, device):
        self.start_streams()
        return 0

    def _cuda_setStream(self, *stream):
        raise AssertionError("only default streams are in use")


@pytest.fixture
def model(monkeypatch):
    model = Model()

    class Stream:
        cuda_stream = 0

        def __init__(self, **name):
            self.device = torch.device("cuda", name["device_index"])

    class Event:
        def record(self, stream):
            self.device = stream.device
            assert model.touch() == stream.device.index

        def query(self):
            return model.touch() is not None

    for ours, torchs in BOUND.items():
        assert re.search(rf"\b{ours}:.*\b{torchs}\b", inspect.getsource(gpu_calls))
        monkeypatch.setattr(gpu_calls, ours, getattr(model, torchs))
        monkeypatch.setattr(torch._C, torchs, getattr(model, torchs), raising=False)
    for name, value in {
        "_initialized": True,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "device_count": lambda: 8,
        "is_current_stream_capturing": lambda: False,
        "Stream": Stream,
        "Event": Event,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.accelerator, "current_stream", model._cuda_getCurrentStream)
    monkeypatch.setattr(_device.CudaBackend, "capture_safe", _device.Backend.capture_safe)
    with _device.use_backend(_device.CudaBackend()):
        yield model


def test_tasks_keep_their_devices_and_make_no_other_context(model):
    async def task(device):
        outer = model._cuda_exchangeDevice(device)  # As `with torch.cuda.device(device)` does.
        for wait in (lambda: asyncio.sleep(0), at.ready, lambda: at.to_thread(int)):
            await wait()
            assert model._cuda_getDevice() == model.touch() == device
        assert await at.to_thread(model.touch) == device
        model._cuda_maybeExchangeDevice(outer)

    async def main():
        await at.ready()
        assert not model.contexts
        await asyncio.gather(task(1), task(5))
        assert model._cuda_getDevice() == 0
        backend = _device.backend
        assert await asyncio.to_thread(backend.query, backend.record(backend.current_stream(5)))

    at.run(main())
    assert model.contexts == {1, 5}
