"""Where a server listens."""

import ipaddress
import os
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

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
