"""Services served in the test's own loop, over real sockets.

Nothing is mocked, so a test meets the encoding and the errors that a client in another process
would. Whatever is opened here is closed when the test ends, and is no leak.
"""

from typing import Any

from aiotensor._rpc import Peer, Server, Service, Target, connect, serve

_BOTH_ENDS = ("allow", "device", "limits", "secret", "trusted")


class Servers:
    """The `at_serve` fixture: `peer = await at_serve(service)`."""

    def __init__(self) -> None:
        self._servers: dict[Peer, Server] = {}

    async def __call__(
        self,
        service: Service | Target,
        address: str | None = None,
        *,
        timeout: float | None = 300,
        **options: Any,
    ) -> Peer:
        """Serve `service` and connect to it. `options` are `serve`'s, and reach both ends."""
        server = await serve(service, address, **options)
        shared = {name: options[name] for name in _BOTH_ENDS if name in options}
        try:
            peer = await connect(server.address, timeout=timeout, **shared)
        except BaseException:
            await server.aclose(0)
            raise
        self._servers[peer] = server
        return peer

    def server(self, peer: Peer) -> Server:
        """The server behind a peer that this returned."""
        if peer not in self._servers:
            raise ValueError(f"{peer!r} did not come from at_serve")
        return self._servers[peer]

    async def cut(self, peer: Peer) -> None:
        """Drop the server's connections. Calls in flight raise `PeerLost`; later ones reconnect."""
        for callee in list(self.server(peer)._callees):
            callee.abort("the test cut the connection")
        await peer.wait_lost()

    async def kill(self, peer: Peer) -> None:
        """End the server abruptly. Calls in flight and later ones raise `PeerLost`."""
        self.server(peer)._listener.close()
        await self.cut(peer)

    async def aclose(self) -> None:
        """Close every peer and server abruptly."""
        for peer, server in self._servers.items():
            await peer.aclose(0)
            await server.aclose(0)
