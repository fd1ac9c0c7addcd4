"""Keeping one function's batches in order, although one is slow to stage or starts over.

One that starts over goes to the back of its thread's queue. So the younger ones that are queued
there must start over too, when their turn comes.
"""

import asyncio
import itertools


class BatchOrder:
    """Numbers the batches of one priority, and says when each may start."""

    def __init__(self) -> None:
        self.behind: set[int] = set()
        """The numbers of the batches whose function is yet to be called. Any thread may add one."""
        self._too_early: dict[int, bool] = {}
        """For each running batch: whether an older one has been queued behind it."""
        self._numbers = itertools.count()
        self._moved = asyncio.Event()

    def join(self) -> int:
        self.behind.add(number := next(self._numbers))
        self._too_early[number] = False
        return number

    def _is_first(self, number: int) -> bool:
        return min([number, *self.behind]) == number

    def may_start(self, number: int) -> bool:
        """On the worker thread. It reads in the opposite order to that in which `queued` writes."""
        return self._is_first(number) and not self._too_early.get(number)

    async def wait(self, number: int) -> None:
        while not self._is_first(number):
            self._moved.clear()
            await self._moved.wait()

    def queued(self, number: int) -> None:
        """Its function is called now, which may put it in a thread's queue."""
        self._too_early[number] = False
        if number in self.behind:
            self._too_early.update({other: True for other in self._too_early if other > number})
        self.behind.discard(number)
        self._moved.set()

    def leave(self, number: int) -> None:
        del self._too_early[number]
        self.behind.discard(number)
        self._moved.set()
