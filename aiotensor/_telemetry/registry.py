"""Finding a process's live objects of one kind, from any thread."""

import os
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")


class Registry(Generic[T]):
    """A weak set that one thread may list while another changes it. A forked child's is empty."""

    def __init__(self) -> None:
        self._members: WeakKeyDictionary[T, None] = WeakKeyDictionary()
        os.register_at_fork(after_in_child=self._members.clear)

    def add(self, member: T) -> None:
        self._members[member] = None

    def discard(self, member: T) -> None:
        self._members.pop(member, None)

    def members(self) -> list[T]:
        return [member for ref in self._members.keyrefs() if (member := ref()) is not None]
