"""Gives each task of one loop a state of its own.

Between callbacks the thread is in the loop's own state, `home`. A task whose state differs is
*parked*: each of its steps is a round trip from home. Other tasks need no record. After every
callback, one test tells whether it left the thread as it found it.
"""

import asyncio
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from aiotensor import _device
from aiotensor._device import cupy_state
from aiotensor._state.modes import Modes, Move, round_trip
from aiotensor._state.state import State, current, switch, switch_devices

Task: TypeAlias = asyncio.Task[Any]

_modules = sys.modules
_CACHED_TRIPS = 64


class _Parked:
    __slots__ = ("enter", "leave", "state", "task")

    def __init__(
        self, task: weakref.ref[Task], state: State, enter: list[Move], leave: list[Move]
    ) -> None:
        self.task, self.state, self.enter, self.leave = task, state, enter, leave


class Scheduler:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.home = current()
        self.on = True
        self.leaders: list[Task] = []
        """The tasks whose current and default device the loop's own state follows."""
        # By id, so that an abandoned task can be collected and a callback's owner be unhashable.
        self._parked: dict[int, _Parked] = {}
        self._trips: dict[Modes, tuple[list[Move], list[Move]]] = {}

    def run(self, callback: Callable[..., object], /, *args: Any) -> None:
        """Run one of the loop's callbacks. The `__self__` of a task's step is the task."""
        if self._parked and (parked := self._parked.get(id(getattr(callback, "__self__", None)))):
            state = parked.state
            try:
                for move in parked.enter:
                    move()
            except Exception as error:
                self._report(error)  # The step still runs: otherwise the task would hang.
        else:
            parked, state = None, self.home
        try:
            callback(*args)
        finally:
            backend = _device.backend
            placement = backend.placement()
            if not (
                state.modes.holds()
                and placement == state.placement
                and backend is state.backend
                and ("cupy" not in _modules or cupy_state.read(placement is None) == state.cupy)
            ):
                self._settle(getattr(callback, "__self__", None), state, parked)
            elif parked:
                if self.on and not callback.__self__.done():  # type: ignore[attr-defined]
                    for move in parked.leave:
                        move()
                else:
                    self._settle(callback.__self__, state, parked)  # type: ignore[attr-defined]

    def _settle(self, owner: object, expected: State, parked: _Parked | None) -> None:
        """Go home after a callback that changed its state, ended its task or ended the runtime."""
        if not (self.on or parked):
            return
        now = current()
        if parked:
            switch(now, expected)
            for move in parked.leave:
                move()
        else:
            switch(now, self.home)
        # The same state, but read again: a device may have come into use, or a test gone stale.
        self.home = home = current()
        if not self.on:
            switch(home, now)
        elif isinstance(owner, asyncio.Task):
            self.assign(owner, now)
            if owner in self.leaders:
                self._follow(now)

    def _follow(self, leader: State) -> None:
        home = wanted = self.home
        modes = home.modes.with_default_device_of(leader.modes)
        if modes is not home.modes:
            wanted = wanted.in_modes(modes)
        if leader.placement and home.placement and leader.placement[0] != home.placement[0]:
            wanted = wanted.placed((leader.placement[0], home.placement[1]))
        if wanted is not home:
            switch(home, wanted)
            self.move_home()

    def at_home(self) -> bool:
        return _same(current(), self.home)

    def move_home(self) -> None:
        """Make the thread's state the loop's own. Every task keeps the state that it has."""
        if not self.at_home():
            states = [(task, self.state_of(task)) for task in asyncio.all_tasks(self.loop)]
            self.home = current()
            self._trips.clear()
            for task, state in states:
                self.assign(task, state)

    def state_of(self, task: Task) -> State:
        """The state in which the next step of `task` will start."""
        parked = self._parked.get(id(task))
        return parked.state if parked else self.home

    def assign(self, task: Task, state: State) -> None:
        """Have the next step of `task` start in `state`."""
        home, key = self.home, id(task)
        if state is home or task.done() or _same(state, home):
            self._parked.pop(key, None)
            return
        enter, leave = self._trip(state.modes)
        if state.placement != home.placement or state.cupy != home.cupy:
            enter = [*enter, partial(switch_devices, home, state)]
            leave = [*leave, partial(switch_devices, state, home)]
        forget = partial(self._parked.pop, key)
        self._parked[key] = _Parked(weakref.ref(task, forget), state, enter, leave)

    def _trip(self, modes: Modes) -> tuple[list[Move], list[Move]]:
        if not modes.plain:
            return round_trip(self.home.modes, modes)
        trip = self._trips.get(modes)
        if trip is None:
            if len(self._trips) >= _CACHED_TRIPS:
                self._trips.clear()
            trip = self._trips[modes] = round_trip(self.home.modes, modes)
        return trip

    def _report(self, error: Exception) -> None:
        message = "aiotensor could not restore a task's modes, device or streams"
        self.loop.call_exception_handler({"message": message, "exception": error})

    def stop(self) -> None:
        """From now on, callbacks that are already scheduled share the thread's state."""
        self.on = False
        self._parked.clear()


def _same(one: State, other: State) -> bool:
    modes = one.modes
    return (
        (modes is other.modes or (modes.plain and modes == other.modes))
        and one.placement == other.placement
        and one.cupy == other.cupy
    )
