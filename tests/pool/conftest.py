import os

import pytest

from tests.pool.support import children

collect_ignore_glob = [] if os.path.isdir("/proc/self") else ["test_*.py"]


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = children()
    yield
    assert children() <= before
