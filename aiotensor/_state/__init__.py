"""Task-local torch and CuPy state: modes, current device and current streams."""

from aiotensor._state.check import check_torch
from aiotensor._state.loop_hooks import start_task
from aiotensor._state.runner import StateRunner, isolate, refuse_mode_decorated_async
from aiotensor._state.snapshot import State, capture, default_modes

__all__ = [
    "State",
    "StateRunner",
    "capture",
    "default_modes",
    "isolate",
    "refuse_mode_decorated_async",
    "start_task",
]

check_torch()
