"""An error names its true cause, and what is built keeps its own memory and no more."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from aiotensor import CodecError, DeviceError, Overloaded
from aiotensor._codec import Codec

from .support import carry, land


def fail(how):
    if how == "torch":
        torch.empty(1 << 60, dtype=torch.uint8)
    if how == "numpy":
        np.empty(1 << 60, np.uint8)
    raise {"device": DeviceError, "gpu": torch.OutOfMemoryError, "own": KeyError}[how]("why")


class Fails:
    def __init__(self, how, when):
        self.how, self.when = how, when

    def __getstate__(self):
        return fail(self.how) if self.when == "send" else self.how

    def __setstate__(self, how):
        fail(how)


@pytest.mark.parametrize(
    "options", [{"allow": [Fails]}, {"trusted": True}], ids=["plain", "pickle"]
)
@pytest.mark.parametrize("when", ["send", "receive"])
@pytest.mark.parametrize(
    ("how", "expected"),
    [("torch", Overloaded), ("numpy", Overloaded), ("gpu", Overloaded), ("device", DeviceError)],
)
def test_the_machines_fault_is_not_the_messages(how, expected, when, options):
    with pytest.raises(expected):
        carry([Fails(how, when)], **options)


@pytest.mark.parametrize(
    "options", [{"allow": [Fails]}, {"trusted": True}], ids=["plain", "pickle"]
)
@pytest.mark.parametrize("when", ["send", "receive"])
def test_a_classs_own_error_is_the_cause(when, options):
    with pytest.raises(CodecError, match="why") as caught:
        carry([Fails("own", when)], **options)
    assert type(caught.value.__cause__) is KeyError and "damaged" not in str(caught.value)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_running_out_of_memory_within_the_limit_is_no_crash():
    script = """
import resource, aiotensor._codec as codec
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20), -1))
codec.Codec().encode(["x" * (1 << 20)] * 1000)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and "Overloaded: there is no memory" in done.stderr


VIEWS = [lambda array: array[1:].T, memoryview, torch.from_numpy, torch.from_dlpack]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("trusted", [False, True])
def test_a_view_keeps_its_own_part_and_no_other(view, trusted):
    small = [np.float32(1), np.ones(2), torch.ones(2), b"a", len if trusted else 0]
    codec = Codec(trusted=trusted)
    body, parts = codec.encode([np.ones(10**5), small, torch.ones(10**5), "x" * 10**5])
    buffers = land(parts)
    alive = [weakref.ref(buffer) for buffer in buffers]
    owner = buffers[0].obj
    arrived = codec.decode(body, buffers)
    kept = view(arrived[0]), arrived[1]
    del arrived, buffers
    gc.collect()
    assert len(alive) == 3 and not any(buffer() for buffer in alive[1:])
    with pytest.raises(BufferError):
        owner.clear()
    del kept
    owner.clear()
