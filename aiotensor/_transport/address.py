"""Where a server listens, and the care that a Unix socket needs.

A Unix socket takes no secret, so the operating system is what keeps strangers out. The invariants:
both ends of one belong to the same user, and a socket's file is removed only if it is a dead
server's, or by the process that made it.
"""

import errno
import ipaddress
import os
import secrets
import socket
import stat
import struct
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiotensor._errors import AuthError

_FORMS = "write unix://PATH or tcp://HOST:PORT, with an IPv6 host in brackets"


@dataclass(frozen=True, slots=True)
class Address:
    """`unix://PATH` or `tcp://HOST:PORT`. A path that starts with `@` is a Linux abstract name."""

    scheme: str
    path: str = ""
    host: str = ""
    port: int = 0

    @classmethod
    def parse(cls, text: "str | Address") -> "Address":
        """Equal for every spelling of one address. Raises `ValueError`."""
        if isinstance(text, Address):
            return text
        if not isinstance(text, str):
            raise TypeError(f"an address is a string, not {type(text).__name__}: {_FORMS}")
        scheme, _, rest = text.strip().partition("://")
        scheme = scheme.lower()
        if scheme == "unix" and rest and "\0" not in rest:
            path = rest if rest[0] == "@" else os.path.abspath(os.path.expanduser(rest))
            return cls("unix", path=path)
        if scheme == "tcp":
            with suppress(ValueError):
                url = urlsplit("//" + rest.removesuffix("/"))
                host, port = url.hostname, url.port
                if host and port is not None and not (url.path or url.query or "@" in rest):
                    with suppress(ValueError):
                        host = str(ipaddress.ip_address(host))
                    return cls("tcp", host=host, port=port)
        raise ValueError(f"{text!r} is not an address: {_FORMS}")

    @property
    def socket_name(self) -> str:
        """What `bind` and `connect` take for a Unix socket."""
        return "\0" + self.path[1:] if self.path[0] == "@" else self.path

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix://{self.path}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"

    def __repr__(self) -> str:
        return f"Address({str(self)!r})"


# Unix sockets


def credentials(sock: socket.socket) -> tuple[int, int] | None:
    """The process and user at the other end, where the OS tells."""
    if sock.family != socket.AF_UNIX or not hasattr(socket, "SO_PEERCRED"):
        return None
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def is_same_user(sock: socket.socket) -> bool:
    """Where the OS does not tell, the mode of the socket's file has kept other users out."""
    peer = credentials(sock)
    return peer is None or peer[1] == os.geteuid()


def check_server(sock: socket.socket, address: Address) -> None:
    """Raise `AuthError` unless this user runs the server."""
    peer = credentials(sock)
    owner = os.stat(address.path).st_uid if peer is None else peer[1]
    if owner != os.geteuid():
        raise AuthError(f"{address} belongs to another user (uid {owner}), and serves only them")


def private_address(cleanup: ExitStack) -> Address:
    """An abstract name, which no death can leave behind; off Linux, a file in a new directory."""
    if sys.platform == "linux" and hasattr(socket, "SO_PEERCRED"):
        return Address("unix", path=f"@aiotensor-{secrets.token_hex(12)}")
    directory = tempfile.mkdtemp(prefix="aiotensor-")
    _undo(cleanup, lambda: os.rmdir(directory))
    return Address("unix", path=os.path.join(directory, "socket"))


def bind_unix(sock: socket.socket, address: Address, cleanup: ExitStack) -> None:
    """Bind, in place of a dead server's file if there is one. `cleanup` removes the new file."""
    name = address.socket_name
    in_file = name == address.path
    try:
        if in_file and _is_stale(name):
            os.unlink(name)
        sock.bind(name)
    except OSError as error:
        raise OSError(
            error.errno or errno.EINVAL, f"can't listen on {address}: {error.strerror or error}"
        ) from None
    if in_file:
        ours = os.stat(name)
        _undo(cleanup, lambda: os.unlink(name) if os.path.samestat(os.stat(name), ours) else None)
        os.chmod(name, 0o600)  # Nobody can connect before `listen`.


def _is_stale(path: str) -> bool:
    """Whether `path` is a socket on which nobody listens."""
    if not os.path.exists(path) or not stat.S_ISSOCK(os.lstat(path).st_mode):
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) == errno.ECONNREFUSED


def _undo(cleanup: ExitStack, remove: Callable[[], None]) -> None:
    """Call `remove` with `cleanup`, or else at exit; never in a forked child."""
    pid = os.getpid()

    def once() -> None:
        if os.getpid() == pid:
            with suppress(OSError):
                remove()

    # The finalizer holds `remove`, so nothing but the call or the exit sets it off.
    cleanup.callback(weakref.finalize(remove, once))
