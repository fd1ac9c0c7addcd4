"""The order in which the jobs that wait for an executor's threads start.

A higher priority goes first. Within one, connections take turns, so that one client's flood delays
another's call by one job: each job gets the *round* after that of its connection's last. Jobs of
one connection keep their order. A job that is of no one connection, such as a batch or a local
call, could be part of anybody's order, so within its priority it neither passes nor is passed.

A job whose client is not reading its replies is *parked*, since running it would only add to them.

Nothing here blocks or locks: the executor holds its lock around every use.
"""

from heapq import heapify, heappop, heappush
from itertools import chain
from typing import Generic, Protocol, TypeAlias, TypeVar

from aiotensor._futures.triage import Reader

_SLACK = 64
"""Withdrawn jobs that are tolerated beyond one for each live job. Any small number would do."""


class Queued(Protocol):
    queued: bool
    """True from `push` until it is popped or withdrawn."""
    reader: Reader | None
    """The connection that it is for."""
    parks: bool
    """Its result is the reply to that connection, and nobody else can be waiting for it."""
    passes: bool
    """Set if it may start before a job that was pushed earlier."""


J = TypeVar("J", bound=Queued)
_Entry: TypeAlias = tuple[int, int, int, int, J]
"""Epoch, negated priority, round, serial number, job."""


class JobQueue(Generic[J]):
    """A heap. A withdrawn job stays in it until it comes up, or such jobs are half of it."""

    def __init__(self) -> None:
        self.live = 0
        """Jobs that wait, the parked ones too."""
        self._heap: list[_Entry[J]] = []
        self._parked: dict[Reader, list[_Entry[J]]] = {}
        self._epoch = 0
        """Counts fences, which no job passes in either direction."""
        self._serial = self._round = self._floor = self._top = 0
        self._rounds: dict[tuple[int, int], int] = {}
        """The last round of each connection, by its id and the priority."""
        self._last: tuple[int, int, int] = (0, 0, 0)
        """The place that is furthest back."""

    def push(self, job: J, priority: int) -> None:
        job.queued = True
        if not self.live:  # Everything starts afresh.
            self.live, self._last = 1, (self._epoch, -priority, 0)
            self._heap = [(self._epoch, -priority, 0, 0, job)]
            self._rounds, self._parked = {(id(job.reader), priority): 0}, {}
            self._round = self._floor = self._top = 0
            return
        if job.reader is None:
            turn = self._floor = self._top
        else:
            flow = id(job.reader), priority
            turn = max(self._rounds.get(flow, -1) + 1, self._round, self._floor)
            self._rounds[flow] = turn
            self._top = max(self._top, turn)
        place = self._epoch, -priority, turn
        if place < self._last:
            job.passes = True
        else:
            self._last = place
        self._serial += 1
        heappush(self._heap, (*place, self._serial, job))
        self.live += 1
        if len(self._rounds) > 2 * self.live + _SLACK:
            self._compact()

    def push_fence(self, job: J) -> None:
        """`job` starts after all that are here, and before all later ones."""
        self._epoch += 1
        self.push(job, 0)
        self._epoch += 1

    def pop(self) -> tuple[J | None, list[Reader]]:
        """The next job, and the connections whose jobs began to be parked on the way to it."""
        heap, parked, stalled = self._heap, self._parked, []
        while heap:
            job = (entry := heappop(heap))[-1]
            if not job.queued:
                continue
            reader = job.reader
            if reader is not None and job.parks and (reader.backed_up or reader in parked):
                if reader not in parked:
                    stalled.append(reader)
                parked.setdefault(reader, []).append(entry)
            elif parked and (reader is None or reader in parked):
                # It may not pass them, and others may be waiting for it: so they all run.
                heappush(heap, entry)
                for other in [*parked] if reader is None else [reader]:
                    self.unpark(other, for_good=True)
            else:
                self._round = entry[2]
                job.queued = False
                job.passes |= bool(parked)
                self.live -= 1
                return job, stalled
        return None, stalled

    def unpark(self, reader: Reader, for_good: bool = False) -> None:
        for entry in self._parked.pop(reader, ()):
            entry[-1].parks &= not for_good
            heappush(self._heap, entry)

    def withdraw(self, job: J) -> bool:
        """Returns whether it was still waiting, and so will never start."""
        if not job.queued:
            return False
        job.queued = False
        self.live -= 1
        if not self.live or len(self._heap) > 2 * self.live + _SLACK:
            self._compact()
        return True

    def in_order(self) -> list[J]:
        """The jobs that wait, but for the parked ones."""
        return [entry[-1] for entry in sorted(self._heap) if entry[-1].queued]

    def _compact(self) -> None:
        for entries in self._heap, *self._parked.values():
            entries[:] = [entry for entry in entries if entry[-1].queued]
        heapify(self._heap)
        self._rounds.clear()
        for _, negated, turn, _, job in chain(self._heap, *self._parked.values()):
            flow = id(job.reader), -negated
            self._rounds[flow] = max(turn, self._rounds.get(flow, 0))
