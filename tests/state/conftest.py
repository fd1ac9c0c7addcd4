import pytest

from tests.state.support import HOSTS, observe


@pytest.fixture(params=HOSTS)
def run(request):
    """Runs a coroutine inside a runtime, and checks that the thread is left as it was."""
    before = observe()
    yield HOSTS[request.param]
    assert observe() == before
