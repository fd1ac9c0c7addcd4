"""Tools for testing async tensor code without a GPU. Importing this imports no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aiotensor.testing._leaks import LeakWarning
    from aiotensor.testing._servers import Servers
    from aiotensor.testing._simulated import SimulatedDevices

__all__ = ["LeakWarning", "Servers", "SimulatedDevices"]

_HOMES = {
    "LeakWarning": "testing._leaks",
    "Servers": "testing._servers",
    "SimulatedDevices": "testing._simulated",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'aiotensor.testing' has no attribute {name!r}")
        return getattr(importlib.import_module(f"aiotensor.{_HOMES[name]}"), name)
