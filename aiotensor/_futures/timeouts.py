"""A timeout that doesn't blame the other side for the time that our own loop was held.

A plain timer that comes due during a long blocking call fires right after it, before the loop has
read the answer that arrived meanwhile. So the time is counted in steps, each timed from the one
before: however long the loop is held, the other side loses only one step.
"""

import asyncio
from collections.abc import Callable

_STEPS = 8
"""So a held loop costs the other side at most an eighth of its time."""


class StallTimer:
    """Calls `expire` once `stalled()` has been true at each step for `seconds`."""

    def __init__(
        self,
        seconds: float,
        expire: Callable[[], object],
        stalled: Callable[[], bool] = lambda: True,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._step, self._expire, self._stalled = seconds / _STEPS, expire, stalled
        self._timer = self._loop.call_later(self._step, self._look, 0)

    def _look(self, steps: int) -> None:
        steps = steps + 1 if self._stalled() else 0
        if steps == _STEPS:
            self._expire()
        else:
            self._timer = self._loop.call_later(self._step, self._look, steps)

    def cancel(self) -> None:
        self._timer.cancel()
