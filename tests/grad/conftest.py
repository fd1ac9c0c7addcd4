import contextlib

import pytest

import aiotensor as at
from tests.dist.ranks import forks
from tests.grad import served


@contextlib.contextmanager
def process_of(main, *args):
    """Yields the process, with what it first says under `.said`."""
    ours, theirs = forks.Pipe()
    process = forks.Process(target=main, args=(theirs, *args), daemon=True)
    process.start()
    try:
        with ours:
            theirs.close()
            process.said = ours.recv()
        yield process
    finally:
        process.kill()
        process.join()


@pytest.fixture
def start():
    """Starts processes that a test may harm."""
    with contextlib.ExitStack() as stack:
        yield lambda main, *args: stack.enter_context(process_of(main, *args))


@pytest.fixture(scope="package")
def addresses():
    """Of two server processes that the tests share, and that don't trust their callers."""
    with process_of(served.serve, 0) as first, process_of(served.serve, 1) as second:
        yield [first.said, second.said]


@pytest.fixture
async def peer(addresses):
    async with at.connect(addresses[0], timeout=30) as peer:
        await at.rpc_call(peer, "take_gradients")
        yield peer.with_options(grad=True)


@pytest.fixture
def training(local):
    """`local`, with `grad=True`."""

    async def serve(*functions, **options):
        peer = await local(*functions, **options)
        view = peer.with_options(grad=True)
        view.server = peer.server
        return view

    return serve
