"""One small interface over devices, and the choice of its implementation."""

from collections.abc import Iterator
from contextlib import contextmanager

from aiotensor._device.base import Backend, Event, HostBackend, Placement, Stream

__all__ = ["Backend", "Event", "HostBackend", "Placement", "Stream", "backend", "use_backend"]

backend: Backend = HostBackend()
"""The backend in force. Read it as `_device.backend` at each use: tests replace it."""


@contextmanager
def use_backend(replacement: Backend) -> Iterator[None]:
    """Put `replacement` in force for the whole process."""
    global backend
    previous, backend = backend, replacement
    try:
        yield
    finally:
        backend = previous
