"""Task-local torch and CuPy state: modes, current device and current streams."""

from aiotensor._state.check import check_torch
from aiotensor._state.hooks import start_task
from aiotensor._state.isolation import Strand, isolate, refuse_mode_decorated_async
from aiotensor._state.state import State, capture, neutral

__all__ = [
    "State",
    "Strand",
    "capture",
    "isolate",
    "neutral",
    "refuse_mode_decorated_async",
    "start_task",
]

check_torch()
