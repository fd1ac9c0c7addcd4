import contextlib
import multiprocessing
import ssl
import tempfile

import pytest
import trustme

import aiotensor as at
from tests.rpc import served

# Each server is a fresh process, but they share one import of torch.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([served.__name__])


@contextlib.contextmanager
def server_process(**options):
    with tempfile.TemporaryDirectory() as folder:
        options.setdefault("address", f"unix://{folder}/socket")
        ours, theirs = processes.Pipe()
        process = processes.Process(target=served.main, args=(theirs,), kwargs=options, daemon=True)
        process.start()
        try:
            with ours:
                theirs.close()
                process.addresses = ours.recv()
            process.address = process.addresses["unix"]
            yield process
        finally:
            process.kill()
            process.join()


@pytest.fixture
def start_server():
    """Starts server processes that a test may harm."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(server_process(**options))


@pytest.fixture(scope="package")
def server():
    """A server process that the tests share. `server.routes` has `connect`'s arguments by path."""
    authority = trustme.CA()
    context = ssl.create_default_context()
    authority.configure_trust(context)
    with (
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.tempfile() as certificate,
        server_process(certificate=certificate) as process,
    ):
        process.routes = {
            "unix": {"address": process.address},
            "tcp": {"address": process.addresses["tcp"], "secret": served.SECRET},
            "tls": {"address": process.addresses["tls"], "secret": served.SECRET, "ssl": context},
        }
        yield process


@pytest.fixture
async def peer(server):
    async with at.connect(server.address, timeout=30) as peer:
        await at.rpc_call(peer, "take_log")
        yield peer
