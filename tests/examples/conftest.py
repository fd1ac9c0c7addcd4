from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """The reference models share the cores with the servers, where a team of threads crawls."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as executor:
        yield executor
