"""Processes that trust and can reach each other: a host's pools, or the ranks of a job.

A handle's copy calls its home directly, so a message must say where that is. It does so with a
*place*, which only the pool or the job knows how to write and to read. The invariant: a place is
read only from a connection that belongs to a realm, and no stranger's connection does.
"""

import asyncio
from typing import Any


class Realm:
    """One loop's view of those processes. Its targets are `client.Target`s."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.kept: set[Any] = set()
        """References that were sent with no connection, as by a collective, and are still open."""

    def here(self) -> object:
        """This process's place."""
        raise NotImplementedError

    def place_of(self, target: Any) -> object:
        """Plain data, or None if the other processes can't reach `target`."""
        raise NotImplementedError

    def target_at(self, place: Any) -> Any:
        """The target for a place. It connects at its first call."""
        raise NotImplementedError
