import pytest

from tests.devices import BACKENDS, open_rig


@pytest.fixture(params=BACKENDS)
def rig(request):
    with open_rig(request.param) as opened:
        yield opened
