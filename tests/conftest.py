import contextlib

import pytest

import aiotensor as at
from tests.devices import BACKENDS, open_rig


@pytest.fixture(params=BACKENDS)
def rig(request):
    with open_rig(request.param) as opened:
        yield opened


@pytest.fixture
async def local():
    """Serves a service, or some functions, in this process, and gives a peer for it."""
    async with contextlib.AsyncExitStack() as stack:

        async def serve(*functions, **options):
            service = functions[0]
            if not isinstance(service, at.Service | at.Target):
                service = at.Service()
                for function in functions:
                    service.expose(function)
            server = await at.serve(service, **options)
            stack.push_async_callback(server.aclose, 0)
            peer = await at.connect(
                server.address, timeout=30, trusted=options.get("trusted", False)
            )
            stack.push_async_callback(peer.aclose, 0)
            peer.server = server
            return peer

        yield serve
