"""Finding out whose fault a batch's error is.

Halving finds one bad item among n in about 2 log n runs. But an error that is no item's fault, such
as a database that is down, would take 2n. So when both halves fail, a few items from all over the
batch are tried alone, and if they all fail alike the rest share their error.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch

from aiotensor._batching.rows import BadResult
from aiotensor._errors import DeviceError

T = TypeVar("T")

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)

_FATAL = (BadResult, DeviceError)
"""No smaller batch would cure these."""

_BLAMES_A_VALUE = (ValueError, TypeError, LookupError, ArithmeticError, AssertionError)
"""One caller may send any number of items that raise these, so each item gets a run of its own."""

_PROBES = 6
_SPREAD = 0.618
"""Multiples of the golden ratio lie evenly over a batch, and fall in with no period in it."""


class Isolation(Generic[T]):
    """The runs of one batch."""

    def __init__(
        self,
        attempt: Callable[[Sequence[T]], Awaitable[Exception | None]],
        fail: Callable[[Sequence[T], Exception], None],
        client_of: Callable[[T], Hashable],
    ) -> None:
        """`attempt` runs some calls together, and either answers them or gives their error."""
        self._attempt, self._fail, self._client_of = attempt, fail, client_of

    async def run(self, calls: Sequence[T], may_probe: bool = True) -> None:
        """Answer or fail every call."""
        if calls and (error := await self._attempt(calls)) is not None:
            await self._halve(calls, error, may_probe)

    async def _halve(self, calls: Sequence[T], error: Exception, may_probe: bool) -> None:
        if len(calls) == 1 or isinstance(error, _FATAL):
            self._fail(calls, error)
            return
        halves = calls[: len(calls) // 2], calls[len(calls) // 2 :]
        failed = [(half, own) for half in halves if (own := await self._attempt(half)) is not None]
        if may_probe and len(failed) == 2 and len(calls) > 2 * _PROBES:
            await self._probe(list(calls))
            return
        for half, own in failed:
            await self._halve(half, own, may_probe=False)

    async def _probe(self, calls: list[T]) -> None:
        kinds = set()
        counts = Counter(map(self._client_of, calls))
        for turn in range(_PROBES):
            # Whoever floods the batch with bad items has the most in it, and is asked last.
            fewest = min(counts[self._client_of(call)] for call in calls)
            among = [call for call in calls if counts[self._client_of(call)] == fewest]
            alone = [among[int(turn * _SPREAD % 1 * len(among))]]
            calls.remove(alone[0])
            if (error := await self._attempt(alone)) is not None:
                self._fail(alone, error)
                # An allocator's message has figures that differ each time.
                kinds.add((type(error), isinstance(error, OUT_OF_MEMORY) or repr(error.args)))
            if error is None or len(kinds) > 1:
                await self.run(calls, may_probe=False)
                return
        assert error is not None
        if not isinstance(error, _BLAMES_A_VALUE):
            self._fail(calls, error)
            return
        for call in calls:
            await self.run([call])
