"""Telling quickly what a long container of plain data holds, and that it has not changed.

Each call must find out whether a global has changed, and a pickler that asks about every object in
a data set takes several times as long as plain pickle. These passes run in C for the most part.
"""

import gc
from collections.abc import Collection, Iterable, Iterator, KeysView
from itertools import chain
from operator import is_
from typing import Any
from weakref import WeakValueDictionary

from aiotensor._pool.shallow import CONTAINERS, SCALARS, Shallow

_BUILTIN = CONTAINERS | {tuple, frozenset}

claims: dict[int, list[Any]] = {}
"""By the id of each member of a `Pack`: its container's key, in a list that is that pack's own."""


def builtin_members(container: Any) -> dict[int, Any] | None:
    """The lists, dicts and sets inside, by id. None if it holds more than built-in values."""
    seen: dict[int, Any] = {}
    level = [container]
    while level:
        items = _contents(level, [each for each in level if type(each) is dict])
        found = {id(each): each for each in items if type(each) not in SCALARS}
        if id(container) in found or not _BUILTIN.issuperset(map(type, found.values())):
            return None
        level = [each for key, each in found.items() if key not in seen]
        seen |= found
    return {key: each for key, each in seen.items() if type(each) in CONTAINERS}


def ids_in(table: WeakValueDictionary[int, Any]) -> KeysView[int]:
    """Its keys, with some that have just gone, as a view that set operations read in C."""
    return table.data.keys()  # type: ignore[attr-defined,no-any-return]


def _contents(containers: Iterable[Any], dicts: Iterable[dict[Any, Any]]) -> Iterator[Any]:
    return chain.from_iterable(chain(containers, map(dict.values, dicts)))


class Pack:
    """A container as it was packed. It has not changed while every member holds the same objects.

    Those objects are kept, since another could otherwise take the id of one.
    """

    def __init__(
        self,
        key: Any,
        container: Any,
        members: dict[int, Any],
        parts: Shallow,
        held: Collection[Any],
    ) -> None:
        self.members = members
        self.parts = parts
        self.held = held
        """What the pickle only refers to."""
        self._containers = [container, *(m for m in members.values() if type(m) in CONTAINERS)]
        self._dicts = [each for each in self._containers if type(each) is dict]
        self._instances = [each for each in members.values() if type(each) not in CONTAINERS]
        self._sizes = list(map(len, self._containers))
        self._items: list[Any] | None = list(self._items_now())
        self._places: dict[int, int] = {}
        self._claim = [key]
        claims.update(dict.fromkeys(members, self._claim))

    def _items_now(self) -> Iterator[Any]:
        return chain(_contents(self._containers, self._dicts), gc.get_referents(*self._instances))

    def forget_contents(self) -> None:
        """Keep nothing alive but the members. From now on it counts as changed."""
        self._items, self.held = None, ()

    def is_current(self) -> bool:
        if self._items is None or self._sizes != list(map(len, self._containers)):
            return False
        now = self._items_now()
        return all(map(is_, chain(self._items, [self]), chain(now, [self])))

    def place_of(self, member: object) -> int | None:
        self._places = self._places or {key: place for place, key in enumerate(self.members)}
        return self._places.get(id(member))

    def __del__(self, claims: dict[int, list[Any]] = claims) -> None:
        for key in self.members:
            if claims.get(key) is self._claim:
                del claims[key]
