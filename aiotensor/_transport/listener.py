"""Listening and dialling: sockets, TLS and authentication, up to a started link.

The invariant: a `Link` exists only once the handshake has succeeded. Until then the socket belongs
to an `ExitStack`, so an error or a cancellation at any await closes it. Handshakes in progress are
bounded in time and number, so that silent strangers can't keep clients out.
"""

import asyncio
import codecs
import errno
import ipaddress
import logging
import os
import socket
import ssl as tls
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch

from aiotensor._errors import AiotensorError, AuthError, PeerLost
from aiotensor._futures.timeouts import StallTimer
from aiotensor._transport import handshake
from aiotensor._transport.address import (
    Address,
    bind_unix,
    check_server,
    credentials,
    is_same_user,
    private_address,
)
from aiotensor._transport.connection import Link
from aiotensor._transport.delivery import Receiver
from aiotensor._transport.device_copies import ReceiveDevice
from aiotensor._transport.handshake import Verdict
from aiotensor._transport.limits import Limits
from aiotensor._transport.sockets import TlsSocket, attempt, shake_hands, track

Accept: TypeAlias = Callable[[Link], Receiver]
Device: TypeAlias = torch.device | str | int | None

_log = logging.getLogger("aiotensor")
_TLS_FIRST_BYTE = b"\x16"
"""The type of a TLS handshake record, with which every TLS client begins."""
_UNIX_BUFFER = 2 << 20
"""Room for two of the largest DATA frames. The kernel may allow less."""
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
"""`accept` fails with these while the connection stays queued, so retrying at once would spin."""
_SHORTAGE_PAUSE = 0.1
"""Seconds before accepting again. A choice."""
_BACKLOG = 4096
"""Linux's default cap on connections that wait to be accepted."""
_MIN_HANDSHAKES = 128
"""This many may be in progress, however low `max_connections` is. A choice."""


@dataclass(frozen=True)
class _Endpoint:
    """The settings that all the links of one `listen` or `dial` share."""

    address: Address
    accept: Accept
    secret: bytes
    context: tls.SSLContext | None
    limits: Limits
    receive_device: ReceiveDevice

    def link(self, sock: socket.socket, peer_timeout: float) -> Link:
        pid = 0
        if self.address.scheme == "unix":
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER)
            pid = (credentials(sock) or (0, 0))[0]
        stream = TlsSocket(sock) if isinstance(sock, tls.SSLSocket) else sock
        link = Link(stream, self.address, self.limits, self.receive_device, pid)
        link.start(self.accept, peer_timeout)
        return link


def _secret_for(address: Address, secret: str | bytes | None) -> bytes:
    if address.scheme == "unix":
        return b""
    given = os.environ.get("AIOTENSOR_SECRET", "") if secret is None else secret
    if not isinstance(given, str | bytes):
        raise TypeError(f"secret= must be str or bytes, not {type(given).__name__}")
    key = given.encode(errors="surrogateescape") if isinstance(given, str) else given
    # A file's byte order mark and line ending are no part of the secret in it.
    if key.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with suppress(UnicodeError):  # Random bytes may begin like that too.
            key = key.decode("utf-16").encode()
    key = key.strip().removeprefix(codecs.BOM_UTF8).strip()
    if not key:
        raise AuthError(
            f"{address} needs a secret, on loopback too: pass secret= or set AIOTENSOR_SECRET"
        )
    return key


def _context_for(address: Address, ssl: object) -> tls.SSLContext | None:
    if not isinstance(ssl, tls.SSLContext) and ssl is not None and ssl is not False:
        raise TypeError(f"ssl= must be an ssl.SSLContext, False or None, not {ssl!r}")
    return ssl if isinstance(ssl, tls.SSLContext) and address.scheme == "tcp" else None


async def _resolve(address: Address, ssl: object) -> list[tuple[int, Any]]:
    """Families and socket addresses, IPv4 first. Refuses to leave loopback unless `ssl` is set."""
    if address.scheme == "unix":
        return [(socket.AF_UNIX, address.socket_name)]
    found = await asyncio.get_running_loop().getaddrinfo(
        address.host, address.port, type=socket.SOCK_STREAM
    )
    if ssl is None and not all(_is_loopback(str(entry[4][0])) for entry in found):
        raise AuthError(
            f"{address} is not a loopback address: pass an ssl.SSLContext as ssl=, "
            "or ssl=False if the network is trusted"
        )
    return sorted(((entry[0], entry[4]) for entry in found), key=lambda e: e[0] != socket.AF_INET)


def _is_loopback(host: str) -> bool:
    ip = ipaddress.ip_address(host)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def _tune(sock: socket.socket, name: Any) -> None:
    """Before `connect` or `listen`. Accepted sockets inherit it."""
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux" and _is_loopback(name[0]):
            # Loopback has no congestion, and BBR would pace it. Some sandboxes lack the option.
            with suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


async def _start_tls(
    sock: socket.socket, context: tls.SSLContext, cleanup: ExitStack, **role: Any
) -> socket.socket:
    secured = context.wrap_socket(sock, do_handshake_on_connect=False, **role)
    cleanup.enter_context(track(secured))
    await attempt(secured, secured.do_handshake)
    return secured


async def dial(
    address: str | Address,
    accept: Accept,
    *,
    secret: str | bytes | None = None,
    ssl: tls.SSLContext | bool | None = None,
    limits: Limits | None = None,
    device: Device = None,
) -> Link:
    """One attempt to connect, with no deadline: a server whose loop is blocked answers late.

    Raises `PeerLost` if a retry may help, `AuthError` if not, and `Overloaded` for a full server.
    """
    address = Address.parse(address)
    key, context = _secret_for(address, secret), _context_for(address, ssl)
    endpoint = _Endpoint(address, accept, key, context, limits or Limits(), ReceiveDevice(device))
    with ExitStack() as cleanup:
        try:
            sock = cleanup.enter_context(await _connect(await _resolve(address, ssl)))
            if address.scheme == "unix":
                check_server(sock, address)
            if context is not None:
                sock = await _start_tls(sock, context, cleanup, server_hostname=address.host)
            timeout = await shake_hands(
                sock, handshake.as_client(key, endpoint.limits.heartbeat_timeout)
            )
        except (tls.SSLEOFError, tls.SSLSyscallError, tls.SSLZeroReturnError) as error:
            raise PeerLost(f"can't reach {address}: {error}", maybe_ran=False) from error
        except tls.SSLError as error:
            raise AuthError(
                f"TLS with {address} failed; check ssl= at both ends: {error}"
            ) from error
        except OSError as error:
            if isinstance(error, PermissionError) and address.scheme == "unix":
                raise AuthError(f"{address} belongs to another user") from error
            raise PeerLost(f"can't reach {address}: {error}", maybe_ran=False) from error
        link = endpoint.link(sock, timeout)
        cleanup.pop_all()
        return link


def link_pair(first: Accept, second: Accept, limits: Limits) -> None:
    """Connect two ends in this process. It has no address, so nobody else can reach it."""
    with ExitStack() as cleanup:
        address = Address("unix", path="@this-process")
        sockets = [cleanup.enter_context(track(sock)) for sock in socket.socketpair()]
        for sock, accept in zip(sockets, (first, second), strict=True):
            endpoint = _Endpoint(address, accept, b"", None, limits, ReceiveDevice(None))
            cleanup.callback(endpoint.link(sock, limits.heartbeat_timeout).abort)
        cleanup.pop_all()


async def _connect(targets: list[tuple[int, Any]]) -> socket.socket:
    errors = []
    for family, name in targets:
        with ExitStack() as cleanup:
            try:
                sock = cleanup.enter_context(track(socket.socket(family)))
                _tune(sock, name)
                await asyncio.get_running_loop().sock_connect(sock, name)
            except OSError as error:
                errors.append(error)
            else:
                cleanup.pop_all()
                return sock
    raise errors[0]


async def listen(
    address: str | Address | None,
    accept: Accept,
    *,
    secret: str | bytes | None = None,
    ssl: tls.SSLContext | bool | None = None,
    limits: Limits | None = None,
    device: Device = None,
) -> "Listener":
    """Call `accept` with each authenticated link. No address means a private Unix socket."""
    receive_device = ReceiveDevice(device)
    with ExitStack() as cleanup:
        address = private_address(cleanup) if address is None else Address.parse(address)
        key, context = _secret_for(address, secret), _context_for(address, ssl)
        family, name = (await _resolve(address, ssl))[0]
        sock = cleanup.enter_context(track(socket.socket(family)))
        if address.scheme == "unix":
            bind_unix(sock, address, cleanup)
        else:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            _tune(sock, name)
            sock.bind(name)
            address = replace(address, port=sock.getsockname()[1])
        sock.listen(_BACKLOG)
        endpoint = _Endpoint(address, accept, key, context, limits or Limits(), receive_device)
        return Listener(sock, endpoint, cleanup.pop_all())


class Listener:
    """A listening socket. Closing it leaves the links that it has made open."""

    def __init__(self, sock: socket.socket, endpoint: _Endpoint, cleanup: ExitStack) -> None:
        self.address = endpoint.address
        self._sock = sock
        self._endpoint = endpoint
        self._cleanup = cleanup
        self._loop = asyncio.get_running_loop()
        self._handshakes: dict[asyncio.Task[None], socket.socket] = {}
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()
        self._watch()

    def _watch(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.add_reader(self._sock.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock = track(self._sock.accept()[0])
        except OSError as error:
            if error.errno in _SHORTAGES:
                _log.warning("%s can't take a connection: %s", self.address, error)
                self._evict()
                self._loop.remove_reader(self._sock.fileno())
                self._loop.call_later(_SHORTAGE_PAUSE, self._watch)
            return
        if len(self._handshakes) >= max(self._endpoint.limits.max_connections, _MIN_HANDSHAKES):
            self._evict()
        task = self._loop.create_task(self._authenticate(sock), name="aiotensor-handshake")
        self._handshakes[task] = sock
        timer = StallTimer(self._endpoint.limits.handshake_timeout, task.cancel)
        task.add_done_callback(partial(self._handshake_ended, timer))

    def _evict(self) -> None:
        """Strangers who say nothing must not keep others out, so the oldest goes."""
        for task in self._handshakes:
            if not task.cancelling():
                task.cancel()
                return

    def _handshake_ended(self, timer: StallTimer, task: asyncio.Task[None]) -> None:
        timer.cancel()
        sock = self._handshakes.pop(task)
        if task.cancelled():
            sock.close()
        elif isinstance(error := task.exception(), OSError | AiotensorError):
            _log.info("%s refused a connection: %s", self.address, error)
        elif error is not None:
            _log.error("%s failed to accept a connection", self.address, exc_info=error)

    async def _authenticate(self, sock: socket.socket) -> None:
        endpoint, verdict = self._endpoint, Verdict.WELCOME
        with ExitStack() as cleanup:
            cleanup.enter_context(sock)
            if not is_same_user(sock):
                verdict = Verdict.OTHER_USER
            elif endpoint.context is not None:
                if await attempt(sock, lambda: sock.recv(1, socket.MSG_PEEK)) == _TLS_FIRST_BYTE:
                    sock = await _start_tls(sock, endpoint.context, cleanup, server_side=True)
                else:
                    verdict = Verdict.NEEDS_TLS
            steps = handshake.as_server(
                endpoint.secret, endpoint.limits.heartbeat_timeout, verdict, self._is_full
            )
            timeout = await shake_hands(sock, steps)
            self._links.add(endpoint.link(sock, timeout))
            cleanup.pop_all()

    def _is_full(self) -> bool:
        limit = self._endpoint.limits.max_connections
        return len(self._links) >= limit and sum(not link.closed for link in self._links) >= limit

    def close(self) -> None:
        """Stop accepting, drop handshakes in progress, and remove the socket's file."""
        if self._sock.fileno() >= 0 and not self._loop.is_closed():
            self._loop.remove_reader(self._sock.fileno())
            for task in self._handshakes:
                task.cancel()
        self._cleanup.close()
