import os

import pytest
import torch

collect_ignore_glob = [] if os.path.isdir("/proc/self") else ["test_*.py"]


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's threads don't survive a fork, and a child that waits for them hangs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
