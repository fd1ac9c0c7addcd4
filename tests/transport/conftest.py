import asyncio
import ssl

import pytest
import trustme

from aiotensor import _transport
from tests.transport.peers import SECRET, Collector, Server, connect


@pytest.fixture(scope="session")
def tls():
    """Contexts for a server on 127.0.0.1, and for a client that trusts it."""
    authority = trustme.CA()
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(client)
    return server, client


class Network:
    """Makes servers and links, and ends them all after the test."""

    def __init__(self):
        self.servers, self.listeners, self.accepted, self.dialled = [], [], [], []

    def server(self, address=None, **options):
        self.servers.append(Server(address, **options))
        return self.servers[-1]

    async def listen(self, address=None, receiver=Collector, **options):
        def accept(link):
            self.accepted.append(receiver(link))
            return self.accepted[-1]

        options.setdefault("secret", SECRET)
        self.listeners.append(await _transport.listen(address, accept, **options))
        return self.listeners[-1]

    async def connect(self, target, **options):
        self.dialled.append(await connect(getattr(target, "address", target), **options))
        return self.dialled[-1]

    async def pair(self, address=None, limits=None, **server_options):
        """Both ends of a link within this process."""
        listener = await self.listen(address, **server_options)
        return await self.connect(listener, limits=limits), self.accepted[-1]

    async def end(self):
        for listener in self.listeners:
            listener.close()
        for end in self.accepted + self.dialled:
            end.link.abort()
        await asyncio.gather(*(end.lost for end in self.accepted + self.dialled))
        for server in self.servers:
            server.kill()


@pytest.fixture
async def net():
    network = Network()
    yield network
    await network.end()


@pytest.fixture(params=[None, "tcp://127.0.0.1:0"], ids=["unix", "tcp"])
def address(request):
    return request.param
