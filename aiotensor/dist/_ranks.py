"""Ranks as handles, and as the homes of remote objects.

Every rank can look up any other in the job's store, by the address that suits its own host. So a
rank's place in a message is only its number, which leads nowhere outside the job.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from aiotensor._codec.core import HANDLES
from aiotensor._errors import CodecError
from aiotensor._rpc import Peer, Target
from aiotensor._rpc.realm import Realm


class Rank(Peer):
    """The peer for one rank: `job[rank]`. It may be sent to any other rank."""

    rank: int


HANDLES.add(Rank)


class Ranks(Realm):
    """The ranks of the job that a loop has joined."""

    def __init__(self, own: Callable[[], int], peer_of: Callable[[int], Peer]) -> None:
        super().__init__(asyncio.get_running_loop())
        self._own, self._peer_of = own, peer_of

    def __enter__(self) -> None:
        joined[self.loop] = self

    def __exit__(self, *_: object) -> None:
        del joined[self.loop]
        self.kept.clear()

    def here(self) -> int:
        return self._own()

    def place_of(self, target: Target) -> int | None:
        return target.rank if isinstance(target, Rank) and target._codec.realm is self else None

    def target_at(self, place: Any) -> Peer:
        if type(place) is not int:
            raise CodecError("a handle that leads outside the job can't be received")
        return self._peer_of(place)


joined: dict[asyncio.AbstractEventLoop, Ranks] = {}
