"""Gives each task of one loop a state of its own.

Between callbacks the thread is in the loop's own state, *home*. A task whose state differs is
*away*: each of its steps is a round trip from home. Other tasks need no record. After every
callback, one test tells whether it left the thread as it found it. uvloop calls protocol methods
itself, so the modes are also tested before each callback.
"""

import asyncio
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from aiotensor import _device
from aiotensor._device import HostBackend
from aiotensor._internals import cupy_state, fingerprint
from aiotensor._internals.modes import Setter, has_objects, round_trip
from aiotensor._state.modes import Modes, cached_modes_of, modes_of
from aiotensor._state.snapshot import State, current, device_move, switch

Task: TypeAlias = asyncio.Task[Any]
Trip: TypeAlias = tuple[Sequence[Setter], Sequence[Setter]]

_modules = sys.modules


class TaskState:
    """A state in which callbacks run, with the way there from home and the way back."""

    __slots__ = (
        "backend",
        "enter",
        "is_placed",
        "leave",
        "no_cupy",
        "objects",
        "sighting",
        "state",
        "task",
    )

    task: weakref.ref[Task]

    def __init__(self, state: State, trip: Trip = ((), ())) -> None:
        self.state = state
        self.backend = backend = state.backend
        self.objects = None if state.modes.plain else state.modes.values
        """The modes, if they hold objects, which the fingerprint doesn't tell apart."""
        self.no_cupy = state.cupy is None and state.placement is not None
        host_only = type(backend) is HostBackend
        self.is_placed = None if host_only else backend.prepare_test(state.placement)
        self.sighting = cached_modes_of(state.modes)
        self.enter, self.leave = trip


class StateSwitcher:
    """Only the thread that runs the loop may use it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.on = True
        self.leaders: Counter[Task] = Counter()
        """The tasks whose current and default device the loop's own state follows, each with the
        number of blocks that it has open."""
        self.when_all_home: Callable[[], None] | None = None
        """Called after a step that leaves no task away."""
        self._first, self._second = fingerprint.views()
        self._cupy_now, self._cupy_default = cupy_state.witness()
        self._home = TaskState(current())
        # By id, so that an abandoned task can be collected and a callback's owner be unhashable.
        self._away: dict[int, TaskState] = {}
        self._trips: dict[int, Trip] = {}

    def run(self, callback: Any, args: tuple[Any, ...]) -> None:
        """Run one of the loop's callbacks. The `__self__` of a task's step is the task."""
        stay = home = self._home
        sighting, first, second = home.sighting, self._first, self._second
        if sighting.first != first or sighting.second != second:
            self._settle(None, home)
            stay = home = self._home
            sighting = home.sighting
        if self._away and (away := self._away.get(id(getattr(callback, "__self__", None)))):
            stay, sighting = away, away.sighting
            try:
                for move in away.enter:
                    move()
            except Exception as error:
                self._report(error)  # The step still runs: otherwise the task would hang.
        try:
            callback(*args)
        finally:
            del args  # A traceback may keep this frame, and must not keep its own future.
            # This is `current() == stay.state`, spelled out because it runs at every step.
            if not (
                sighting.first == first
                and sighting.second == second
                and (stay.objects is None or has_objects(stay.objects))
                and _device.backend is stay.backend
                and (stay.is_placed is None or stay.is_placed())
                and (
                    (stay.no_cupy and self._cupy_now == self._cupy_default)
                    or "cupy" not in _modules
                    or cupy_state.read(not stay.state.placement) == stay.state.cupy
                )
            ):
                self._settle(getattr(callback, "__self__", None), stay)
            elif stay is not home:
                if callback.__self__.done() or not self.on:
                    self._settle(callback.__self__, stay)
                else:
                    for move in stay.leave:
                        move()

    def _settle(self, owner: object, stay: TaskState) -> None:
        """Go home after a callback that may have changed its state, or ended its task."""
        if not (self.on or stay.leave):
            return
        now = current()
        changed = not _same(now, stay.state)
        if changed:
            switch(now, stay.state)
        else:
            fresh = cached_modes_of(now.modes)
            stay.sighting.first, stay.sighting.second = fresh.first, fresh.second
        for move in stay.leave:
            move()
        if not self.on:  # The runtime ended in this step: the thread keeps the task's state.
            switch(self._home.state, now)
            return
        if not _same_devices(now, stay.state):
            # The same home, read again: a device may have come into use, or the backend changed.
            self._home = TaskState(current())
        if isinstance(owner, asyncio.Task) and (changed or owner.done()):
            self.assign(owner, now)
            if owner in self.leaders:
                self._follow(now)
        if self.when_all_home is not None and not self._away:
            self.when_all_home()

    def _follow(self, leader: State) -> None:
        home = self._home.state
        wanted = home
        if leader.modes.values.functions or home.modes.values.functions:
            values = home.modes.values.with_default_device_of(leader.modes.values)
            wanted = wanted.in_modes(modes_of(values))
        if leader.placement and home.placement and leader.placement[0] != home.placement[0]:
            wanted = wanted.placed((leader.placement[0], home.placement[1]))
        if not _same(wanted, home):
            switch(home, wanted)
            self._move_home()

    def resume(self) -> None:
        """The loop runs again, perhaps on another thread, in whatever state that is in now."""
        self._first, self._second = fingerprint.views()
        self._cupy_now, self._cupy_default = cupy_state.witness()
        self._move_home()

    def _move_home(self) -> None:
        """Make the thread's state the loop's own. Every task keeps the state that it has."""
        states = [(task, self.state_of(task)) for task in asyncio.all_tasks(self.loop)]
        self._home = TaskState(current())
        self._away.clear()
        self._trips.clear()
        for task, state in states:
            self.assign(task, state)

    def at_home(self) -> bool:
        return _same(current(), self._home.state)

    def others_away(self) -> bool:
        """Whether any task but the running one is away."""
        return bool(self._away.keys() - {id(asyncio.current_task(self.loop))})

    def state_of(self, task: Task) -> State:
        """The state in which the next step of `task` will start."""
        return self._away.get(id(task), self._home).state

    def assign(self, task: Task, state: State) -> None:
        """Have the next step of `task` start in `state`."""
        home, key = self._home.state, id(task)
        if state is home or task.done() or _same(state, home):
            if self._away:
                self._away.pop(key, None)
            return
        enter, leave = self._trip(state.modes)
        if not _same_devices(state, home):
            enter = [*enter, device_move(home, state)]
            leave = [*leave, device_move(state, home)]
        stay = self._away[key] = TaskState(state, (enter, leave))
        stay.task = weakref.ref(task, partial(self._away.pop, key))

    def _trip(self, modes: Modes) -> Trip:
        trip = self._trips.get(id(modes))
        if trip is None:
            trip = round_trip(self._home.state.modes.values, modes.values)
            if modes.plain:
                self._trips[id(modes)] = trip
        return trip

    def _report(self, error: Exception) -> None:
        message = "aiotensor could not restore a task's modes, device or streams"
        self.loop.call_exception_handler({"message": message, "exception": error})

    def stop(self) -> None:
        """From now on, callbacks that are already scheduled share the thread's state."""
        self.on = False
        self._away.clear()
        self._first, self._second = fingerprint.BLIND  # They may run after this thread has ended.


def _same(one: State, other: State) -> bool:
    return one.modes is other.modes and _same_devices(one, other)


def _same_devices(one: State, other: State) -> bool:
    return (
        one.placement == other.placement and one.backend is other.backend and one.cupy == other.cupy
    )
