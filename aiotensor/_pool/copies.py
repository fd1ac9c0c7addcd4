"""A worker's copies of the script's objects, brought up to date from the parent's records.

Each copy remembers a digest of how it looked when it was last filled. That tells the worker's own
changes from the parent's, so a newer record is written over no change of the worker's.
`originals` makes the records, and explains them.
"""

import importlib
from collections.abc import Iterable, KeysView
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, UntypedStorage

from aiotensor._codec.class_copies import set_attribute
from aiotensor._codec.namespace import globals_used, is_scripts, namespace
from aiotensor._internals.bytecode import was_assigned, watched, watched_setattr
from aiotensor._internals.storages import version_of
from aiotensor._pool import shallow, views
from aiotensor._pool.originals import (
    COUNTER_BITS,
    PROCESS_ID,
    Key,
    Member,
    Record,
    Route,
    original_by_key,
    walking,
)
from aiotensor._pool.packs import builtin_members, ids_in
from aiotensor._pool.shallow import Shallow

_ABSENT: Any = object()


class Copy:
    """An object or a variable that has arrived. It is remembered while something holds this."""

    __slots__ = (
        "__weakref__",
        "copied",
        "digest",
        "holds",
        "members",
        "met",
        "obj",
        "pack",
        "place",
        "record",
    )

    def __init__(self, record: Record, obj: Any) -> None:
        self.record, self.obj = record, obj
        self.holds: list[Copy] = []
        self.digest: bytes | None = None
        """Of `obj` when it was last filled."""
        self.met: dict[int, tuple[int, Any]] = {}
        """What that digest refers to, by id. Which objects are copies changes afterwards."""
        self.members: tuple[int, list[Any]] = 0, []
        """If it came packed, that record's time and the objects in it."""
        self.pack: object = None
        self.place = 0
        """The packed container of which `obj` is a member, and where."""
        self.copied: Iterable[Key] = ()
        """What its record holds and `obj` doesn't, since `__setstate__` made copies."""

    def take_apart(self, met: dict[int, tuple[int, Any]]) -> Shallow | None:
        """Refers to the other copies, and adds them to `met`."""

        def refer(other: object) -> int | None:
            if (key := key_of_copy(other)) is None or _copies_by_id[id(other)].pack is self.obj:
                return None
            return met.setdefault(id(other), (key, other))[0]

        return self._take_apart(refer, ids_in(_copies_by_id))

    def _take_apart(self, refer: shallow.Refer, known: KeysView[int]) -> Shallow | None:
        """`known` has the id of each object for which `refer` may have a number."""
        with suppress(Exception):  # The worker may have put anything in it.
            inside = builtin_members(self.obj) if self.record.packed else None
            if inside is not None and all(refer(inside[i]) is None for i in inside.keys() & known):
                return shallow.take_apart(self.obj, None)
            return shallow.take_apart(self.obj, refer)
        return None

    def is_left_behind(self) -> bool:
        """Whether it was a member of a packed container that has been filled again since."""
        if self.pack is None:
            return False
        _, members = _copies_by_id[id(self.pack)].members
        return self.place >= len(members) or members[self.place] is not self.obj

    def matches(self, record: Record) -> bool:
        parts = self.take_apart({})
        return parts is not None and parts.digest == record.digest

    def changes_in(self, record: Record) -> set[Any] | None:
        """The keys or attributes that `record` changes, unless the worker's own changes clash."""
        with suppress(Exception):  # Not all contents can be loaded without what they refer to.
            old, new = _outline(self.record), _outline(record)
            if old is None or new is None or _shell(record) != _shell(self.record):
                return None
            now = shallow.entries_of(self.obj)

            def differ(first: dict[Any, Any], second: dict[Any, Any], name: object) -> bool:
                return not _equal(first.get(name, _ABSENT), second.get(name, _ABSENT))

            changes = {name for name in old.keys() | new.keys() if differ(old, new, name)}
            if not any(differ(old, now, name) and differ(new, now, name) for name in changes):
                return changes if all(_equal(name, name, False) for name in changes) else None
        return None

    def has_changed(self) -> bool:
        if self.digest is None:
            return False
        parts = self._take_apart(lambda other: self.met.get(id(other), (None,))[0], self.met.keys())
        return parts is None or parts.digest != self.digest


@dataclass(frozen=True)
class _Reference:
    number: int


def _outline(record: Record) -> dict[Any, Any] | None:
    """A record's items or attributes, with no object made that it only refers to."""
    contents = shallow.load(record.contents, record.leaves or [], _Reference)
    contents, members = contents if record.packed else (contents, [])
    return None if members else shallow.entries_in(record.shell, contents)


def _equal(sent: Any, other: Any, references: bool = True) -> bool:
    """Whether a value from `_outline` is `other`. In doubt, it isn't."""
    if type(sent) is _Reference:
        if type(other) is _Reference:
            return references and sent == other
        return sent.number in _copies and _copies[sent.number].obj is other
    if type(sent) is not type(other):
        return False
    if type(sent) is tuple:
        pairs = zip(sent, other, strict=False)
        return len(sent) == len(other) and all(_equal(*pair, references) for pair in pairs)
    return sent is other or (type(sent) in shallow.SCALARS and sent == other)


_copies: WeakValueDictionary[Key, Copy] = WeakValueDictionary()
_copies_by_id: WeakValueDictionary[int, Copy] = WeakValueDictionary()
_kept: dict[Key, Copy] = {}
"""The globals, and what came with the service."""
_class_attributes: set[str] = set()
_in_worker = False


def _member(container: object, time: int, place: int) -> Any:
    packed_at, members = _copies_by_id[id(container)].members
    if packed_at != time:
        raise RuntimeError(
            "it uses a part of a long list or dict that the parent has since changed"
        )
    return members[place]


def key_of_copy(obj: object) -> int | None:
    copy = _copies_by_id.get(id(obj))
    return None if copy is None or copy.obj is not obj else copy.record.key  # type: ignore[return-value]


def globals_holding(obj: object) -> list[Key]:
    return [key for key, copy in _kept.copy().items() if copy.obj is obj and type(key) is tuple]


def pass_on(keys: Iterable[Key]) -> list[Record]:
    """The parent's records of `keys` and all that they hold, with none of this worker's writes."""
    with walking():
        pending = [copy for key in keys if (copy := _copies.get(key)) is not None]
        seen, records = set(pending), []
        for copy in pending:
            record = copy.record
            if record.leaves != [] and copy.has_changed():
                record = record._replace(leaves=None)
            elif record.leaves is None and (parts := copy.take_apart({})):
                record = record._replace(leaves=parts.leaves)
            records.append(record)
            for key in record.holds:
                if (held := _copies.get(key)) is not None and held not in seen:
                    seen.add(held)
                    pending.append(held)
        return records


def watch(function: FunctionType) -> None:
    """Have a function of the script mark what it assigns, if this is a worker."""
    if _in_worker:
        function.__code__ = watched(function.__code__, _class_attributes)
        if "setattr" in globals_used(function.__code__):
            function.__globals__.setdefault("setattr", watched_setattr)


def receive(records: Iterable[Record], keys: list[Key], user: str, keep: bool = False) -> list[Any]:
    """Bring `keys` up to date, with all that they hold. Returns the objects among them.

    `keep` is for what a worker starts with.
    """
    global _in_worker
    with walking():
        _in_worker = _in_worker or keep
        receiver = _Receiver({record.key: record for record in records})
        receiver.plan(keys, user)
        objects = receiver.apply(keys)
        if keep:
            _kept.update((key, _copies[key]) for key in keys)
        return objects


class _Receiver:
    """One message. `plan` changes nothing, so a refusal leaves the worker as it was."""

    def __init__(self, records: dict[Key, Record]) -> None:
        self._records = records
        self._routes: dict[Key, Route] = {}
        self._to_fill: dict[Key, None] = {}
        self._to_make: set[Key] = set()
        self._made: set[Key] = set()
        self._to_merge: dict[Key, set[Any]] = {}
        self._filled: dict[Key, Copy] = {}
        self._copies: dict[Key, Copy] = {}

    def plan(self, keys: list[Key], user: str) -> None:
        """Decide which copies to make anew, to fill again or to merge. Raise at a conflict."""
        routes = self._routes = {key: Route(user).to(key, user) for key in keys}
        pending = list(routes)
        for key in pending:
            record, copy = self._records.get(key), _copies.get(key)
            if record is None or self._is_own(record, copy):
                continue
            if copy is not None:
                self._copies[key] = copy
            if copy is None or record.time > copy.record.time:
                self._to_fill[key] = None
                if copy is None or _shell(record) != _shell(copy.record):
                    self._to_make.add(key)
            elif record.time == copy.record.time and copy.is_left_behind():
                self._to_fill[key] = None
                self._to_make.add(key)
            elif record.time == copy.record.time:  # A function may use globals that are new.
                if record.holds != copy.record.holds:
                    copy.record = copy.record._replace(holds=record.holds)
                    self._filled[key] = copy
            else:
                record = copy.record
            for module in record.imports:
                importlib.import_module(module)
            for held in record.holds:
                if held not in routes:
                    routes[held] = routes[key].to(held, record.name)
                    pending.append(held)
        self._plan_holders()
        for key in self._to_fill:
            self._check(self._records[key], self._copies.get(key), routes[key])

    def _check(self, record: Record, copy: Copy | None, route: Route) -> None:
        if record.leaves is None:
            raise RuntimeError(
                f"{route}, which the worker that sent it has changed in place, and this "
                "one lacks. Use it in init, so that every worker has the parent's"
            )
        if copy is None or not copy.has_changed() or copy.matches(record):
            return
        # A merge would go on holding an object that is to be made anew.
        replaced = any(key in self._to_make and key in self._copies for key in record.holds)
        replaced = replaced or any(key in self._to_fill for key in copy.copied)
        if replaced or (changes := copy.changes_in(record)) is None:
            raise RuntimeError(
                f"{route}, which the parent and this worker have both changed in place. "
                "Assign a new object to it: in the parent to replace the worker's, or in the "
                "worker to make it the worker's own"
            )
        self._to_merge[record.key] = changes

    def _plan_holders(self) -> None:
        """Fill again what holds an object that is made anew, or holds only a copy of one filled."""
        changed: list[Key] = [k for k in self._to_fill if k in self._copies and type(k) is int]
        copiers: dict[Key, list[Copy]] = {}
        holders: dict[Key, list[Copy]] = {}
        for copy in self._copies.values() if changed else ():
            for key in copy.copied:
                copiers.setdefault(key, []).append(copy)
        for key in changed:
            if key in self._to_make and not holders:
                for copy in list(_copies.values()):
                    for held in copy.record.holds:
                        holders.setdefault(held, []).append(copy)
            for holder in (holders if key in self._to_make else copiers).get(key, ()):
                own, record = holder.record.key, holder.record
                if own in self._to_make or self._is_own(record, holder):
                    continue
                if holder.pack is not None and own not in self._copies:
                    continue  # Its place may be out of date. It is made when it is next sent.
                if own in self._to_fill:
                    record = self._records[own]
                if key in shallow.references(record.shell):
                    self._to_make.add(own)
                elif own in self._to_fill:
                    continue
                self._records[own], self._copies[own], self._to_fill[own] = record, holder, None
                self._routes.setdefault(own, self._routes[key])
                changed.append(own)

    def _owner(self, key: tuple[int | None, str]) -> Any:
        if key[0] is None:
            return namespace()
        copy = _copies.get(key[0])
        return None if copy is None else copy.obj

    def _is_own(self, record: Record, copy: Copy | None) -> bool:
        """Whether this process has the original, or has assigned the variable: then it stays."""
        key = record.key
        if type(key) is not tuple:
            return record.origin == PROCESS_ID and original_by_key(key) is not None
        if record.origin == PROCESS_ID:  # This process sent it, and a worker has sent it back.
            return key[0] is None or original_by_key(key[0]) is not None
        if (owner := self._owner(key)) is None:
            return False
        now = _variables(owner).get(key[1], _ABSENT)
        if now is not (_ABSENT if copy is None else copy.obj) and now is not watched_setattr:
            return True
        if isinstance(owner, Tensor):  # A backward pass adds to a gradient in place.
            return now is not _ABSENT and bool(version_of(now))
        return was_assigned(owner, key[1])

    def apply(self, keys: list[Key]) -> list[Any]:
        """Carry out the plan, and return the objects among `keys`."""
        objects = [self._find(key) for key in keys]
        while self._to_fill:  # Those inside objects that have not changed.
            self._find(next(iter(self._to_fill)))
        filled = self._filled
        for key, copy in filled.items():
            if key in self._to_make or self._records[key].time > copy.record.time:
                copy.record = self._records[key]
            _copies[key] = copy
        for key, copy in filled.items():
            copy.holds = [held for each in copy.record.holds if (held := _copies.get(each))]
            if copy.digest is None and type(key) is int:
                self._note_state(copy)
        return [obj for key, obj in zip(keys, objects, strict=True) if type(key) is int]

    def _note_state(self, copy: Copy) -> None:
        """Note how `copy` looks before the worker has used it."""
        if is_scripts(copy.obj):
            watch(copy.obj)
        if type(copy.obj) is UntypedStorage and copy.record.leaves:
            copy.digest = copy.record.digest  # Spares a copy from the device.
        elif (parts := copy.take_apart(met := dict[int, Any]())) is not None:
            copy.digest, copy.met = parts.digest, met
            objects = [held for held in copy.holds if type(held.record.key) is int]
            copy.copied = [held.record.key for held in objects if id(held.obj) not in met]
        if views.is_memory(copy.obj) and copy.record.leaves:
            copy.record = copy.record._replace(leaves=None)  # `obj` has the only copy.

    def _find(self, key: Key) -> Any:
        """The object, brought up to date. A variable is assigned, and gives None."""
        if key in self._to_fill:
            if type(key) is tuple:
                self._assign(key)
                return None
            self._update(key)
        if type(key) is tuple:
            return None
        copy = self._copies.get(key) or _copies.get(key)
        if key >> COUNTER_BITS == PROCESS_ID and (obj := original_by_key(key)) is not None:  # type: ignore[operator]
            return obj
        if copy is None:
            raise LookupError("an object of the script is missing from the message")
        return copy.obj

    def _load(self, record: Record, data: bytes) -> Any:
        return shallow.load(data, record.leaves or [], self._make if record.packed else self._find)

    def _make(self, key: Key) -> Any:
        """The object, which may not be filled yet."""
        if key not in self._to_fill:
            return self._find(key)
        if key in self._to_make and key not in self._made:
            record = self._records[key]
            make, args = self._load(record, record.shell)
            if key not in self._made:  # Or something in its shell holds it, and has had it made.
                self._made.add(key)
                obj = _member(*args) if make is Member else make(*args)
                copy = _copies_by_id[id(obj)] = self._copies.setdefault(key, Copy(record, obj))
                copy.obj = obj
                copy.pack, _, copy.place = args if make is Member else (None, 0, 0)
        return self._copies[key].obj

    def _update(self, key: Key) -> None:
        record, made = self._records[key], key in self._to_make
        # A member exists only once its container is loaded, so that must not lead to one. Classes
        # may, and are filled before it; whatever else it holds is filled after.
        for held in record.holds if record.packed else ():
            if (other := self._records.get(held)) is not None and other.name:
                self._find(held)
        self._make(key)
        if key not in self._to_fill:
            return
        del self._to_fill[key]
        copy = self._filled[key] = self._copies[key]
        copy.digest = None
        contents = self._load(record, record.contents)
        contents, members = contents if record.packed else (contents, [])
        copy.members = record.time, members
        if (changes := self._to_merge.get(key)) is not None:
            sent = shallow.entries_in(record.shell, contents) or {}
            now = shallow.entries_of(copy.obj).items()
            entries = {name: value for name, value in now if name in sent or name not in changes}
            entries.update((name, value) for name, value in sent.items() if name in changes)
            contents, copy.digest = shallow.with_entries(copy.obj, entries), b"merged"
        shallow.fill(copy.obj, record.shell, contents, again=not made)
        for held in record.holds:
            if type(held) is tuple or record.packed:
                self._find(held)

    def _assign(self, key: tuple[int | None, str]) -> None:
        record, (number, name) = self._records[key], key
        del self._to_fill[key]
        value = self._load(record, record.contents)
        # The time stays 0 unless the whole message is taken in.
        copy = self._filled[key] = self._copies.setdefault(key, Copy(record._replace(time=0), None))
        if number is None:
            copy.obj = namespace()[name] = value[0]
            _copies[key] = _kept[key] = copy
            return
        owner = self._find(number)
        if not value:
            with suppress(AttributeError):
                delattr(owner, name)
        else:
            set_attribute(owner, name, value[0])
            if isinstance(owner, type):
                _class_attributes.add(name)
        copy.obj = _variables(owner).get(name, _ABSENT)


def _variables(owner: Any) -> Any:
    """Those of a namespace, a class or a tensor, by name."""
    if isinstance(owner, Tensor):
        return views.gradient_of(owner)
    return vars(owner) if isinstance(owner, type) else owner


def _shell(record: Record) -> tuple[bytes, bytes]:
    return record.shell, record.shell_digest
