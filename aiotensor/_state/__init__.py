"""Task-local torch and CuPy state: modes, current device and current streams.

`snapshot` makes a thread's state a value. `runner` carries one through a coroutine, on any loop.
In a runtime, `loop_hooks` passes each of a loop's callbacks to `switcher`, which does so for every
task.
"""

from aiotensor._state.loop_hooks import hooked_loops, start_task, turn_off, turn_on
from aiotensor._state.runner import StateRunner, isolate, refuse_mode_decorated_async
from aiotensor._state.snapshot import State, capture, default_modes

__all__ = [
    "State",
    "StateRunner",
    "capture",
    "default_modes",
    "hooked_loops",
    "isolate",
    "refuse_mode_decorated_async",
    "start_task",
    "turn_off",
    "turn_on",
]
