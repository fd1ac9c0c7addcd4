import pytest
import torch

from aiotensor.testing import SimulatedDevices
from tests.devices import BACKENDS, open_rig


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def sim_devices():
    with SimulatedDevices() as sim:
        yield sim


@pytest.fixture(params=BACKENDS)
def rig(request):
    with open_rig(request.param) as opened:
        yield opened
