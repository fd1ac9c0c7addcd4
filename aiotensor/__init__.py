"""An asyncio-native tensor runtime. Names load on first use, so this imports no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from aiotensor._errors import (
    AiotensorError,
    AuthError,
    CodecError,
    DeadlineExceeded,
    DeviceError,
    Overloaded,
    PeerLost,
    RemoteError,
)

if TYPE_CHECKING:
    from aiotensor._futures.bridges import wrap as wrap
    from aiotensor._futures.context import Context as Context
    from aiotensor._futures.context import current_context as current_context
    from aiotensor._futures.context import stream as stream
    from aiotensor._futures.future import Future as Future
    from aiotensor._futures.future import ready as ready
    from aiotensor._futures.runtime import run as run
    from aiotensor._futures.runtime import runtime as runtime
    from aiotensor._futures.threads import offload as offload
    from aiotensor._futures.threads import to_thread as to_thread
    from aiotensor._futures.transfer import to as to

_HOMES = {
    "Context": "_futures.context",
    "Future": "_futures.future",
    "current_context": "_futures.context",
    "offload": "_futures.threads",
    "ready": "_futures.future",
    "run": "_futures.runtime",
    "runtime": "_futures.runtime",
    "stream": "_futures.context",
    "to": "_futures.transfer",
    "to_thread": "_futures.threads",
    "wrap": "_futures.bridges",
}

__all__ = [
    "AiotensorError",
    "AuthError",
    "CodecError",
    "DeadlineExceeded",
    "DeviceError",
    "Overloaded",
    "PeerLost",
    "RemoteError",
]

if not TYPE_CHECKING:
    __all__ += _HOMES

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'aiotensor' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"aiotensor.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
