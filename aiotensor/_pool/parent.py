"""The way back to a pool's parent, for calls on the objects that it has shared.

A parent only calls, until it sends a handle on an object of its own. Then it starts a private
server, which lasts as long as the pool. That handle is on its way before the server can listen, so
callers wait for it at a `Gate`, as they do for a worker that is starting.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import Context

from aiotensor._rpc import Opening, Server
from aiotensor._state import capture, default_modes, start_task
from aiotensor._transport import Address
from aiotensor._transport.address import bind_unix, private_address
from aiotensor._transport.sockets import track


class Gate:
    """While a server starts, other processes wait for it in this socket's backlog.

    Nothing is ever accepted. Closing the gate, or dying, hangs up on them all.
    """

    def __init__(self, cleanup: ExitStack) -> None:
        own = cleanup.enter_context(ExitStack())
        self.address = private_address(own)
        sock = own.enter_context(track(socket.socket(socket.AF_UNIX)))
        bind_unix(sock, self.address, own)
        sock.listen(4096)
        self.close = own.close


async def wait_at(gate: Address) -> None:
    loop = asyncio.get_running_loop()
    with track(socket.socket(socket.AF_UNIX)) as sock, suppress(OSError):
        await loop.sock_connect(sock, gate.socket_name)
        await loop.sock_recv(sock, 1)


class ParentServer:
    """Has its address at once, and serves from the loop's next turn until `close`."""

    def __init__(self, serve: Callable[[str], Opening[Server]], ready: Callable[[Server], None]):
        cleanup = ExitStack()
        self.address = str(private_address(cleanup))
        self.gate = Gate(cleanup)
        with default_modes():
            state = capture()
        loop, context = asyncio.get_running_loop(), Context()
        task = start_task(self._run(serve, ready), state, loop=loop, context=context)
        task.add_done_callback(lambda _: cleanup.close(), context=context)
        self.close = task.cancel

    async def _run(
        self, serve: Callable[[str], Opening[Server]], ready: Callable[[Server], None]
    ) -> None:
        server = await serve(self.address)
        try:
            ready(server)
            self.gate.close()
            await asyncio.Event().wait()
        finally:
            await server.aclose(0)
