"""The parent's side of keeping a worker's copies of the script's objects up to date.

The parent numbers each mutable object that it sends, and stamps it with the time at which it was
last seen to have changed. A global, a class attribute or a tensor's `.grad` is a *variable*,
stamped in the same way. A message has a record of everything that its function can reach, so it
depends on no earlier one.

A worker (`copies`) makes one copy for each number, so whatever shares an object in the parent
shares its copy, whenever each arrives. A newer record is written into that copy. No write is lost
on the way: a variable that the worker has assigned is left alone, and so is a key or an attribute
that only the worker has changed. Where both have changed the same thing, and now differ, the
message is refused.

A record for each row of a data set would cost twenty times its pickle. So a long container of plain
data is *packed* in one record, and a row that something else holds is sent as its place in there.
"""

import functools
import gc
import os
import secrets
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from time import monotonic_ns
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet, WeakValueDictionary

from numpy import ndarray
from torch import Tensor

from aiotensor._codec.class_copies import take_class_apart
from aiotensor._codec.namespace import (
    MAIN,
    globals_used,
    is_scripts,
    look_up,
    names_in_annotations,
    namespace,
    submodules_used,
)
from aiotensor._errors import CodecError
from aiotensor._pool import shallow, views
from aiotensor._pool.operators import operators_used
from aiotensor._pool.packs import Pack, builtin_members, claims, ids_in
from aiotensor._pool.shallow import Shallow

Key: TypeAlias = int | tuple[int | None, str]
"""An object's number, or a variable: its owner's number, or None for a global, and its name."""

COUNTER_BITS = 48
"""A number's bits above these are random, and tell which process gave it."""
PROCESS_ID = secrets.randbits(62) + 1
_numbers = count(PROCESS_ID << COUNTER_BITS)
_lock = threading.RLock()
_LONG = 100
"""Items from which a container is packed. As many records take about 1 ms."""
_FRAMES = 4000
"""Enough for a chain of 400 instances, at ten frames each; pickle itself manages about 330."""


@contextmanager
def walking() -> Iterator[None]:
    """Allow one walk over the objects at a time, with room to recurse."""
    with _lock:
        depth = sys.getrecursionlimit()
        sys.setrecursionlimit(depth + _FRAMES)
        try:
            yield
        finally:
            sys.setrecursionlimit(depth)


def _after_fork() -> None:
    """The thread that held the lock is not in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


class Record(NamedTuple):
    """An object or a variable, as its parent saw it."""

    key: Key
    time: int
    origin: int
    """The `PROCESS_ID` of the process that has the original."""
    name: str
    """Of a function or a class."""
    packed: bool
    holds: tuple[Key, ...]
    """The objects that it refers to, and the variables that it uses."""
    imports: tuple[str, ...]
    shell: bytes
    contents: bytes
    leaves: list[Any] | None
    """None from a worker that passes the record on, but has written to the leaves."""
    shell_digest: bytes
    digest: bytes


class Route(NamedTuple):
    """How an object was reached, for an error message."""

    user: str
    variable: str | None = None

    def to(self, key: Key, holder: str) -> "Route":
        if type(key) is not tuple or (key[0] and not holder):  # A tensor has no name.
            return self
        return Route(holder, key[1]) if key[0] is None else Route(self.user, f"{holder}.{key[1]}")

    def __str__(self) -> str:
        what = (
            "holds an object" if self.variable is None else f"uses the script's {self.variable!r}"
        )
        return f"{self.user} {what}"


class Original:
    """An object or a variable that has been sent. It is remembered while something holds this."""

    __slots__ = ("__weakref__", "digest", "get", "holds", "key", "pack", "packed", "time")

    def __init__(self, key: Key, obj: object = None) -> None:
        self.key, self.time, self.digest = key, 0, b""
        self.holds: list[Original] = []
        self.packed: Pack | None = None
        """If it is packed, how it was."""
        self.pack = _pack_of(obj)
        """The packed container of which it is a member."""
        self.get: Callable[[], Any]
        try:
            self.get = weakref.ref(obj, lambda _, holds=self.holds: holds.clear())  # type: ignore[misc]
        except TypeError:  # Only holding a list or a dict keeps another from getting its id.
            self.get = lambda: obj


_originals: WeakValueDictionary[Key, Original] = WeakValueDictionary()
_originals_by_id: WeakValueDictionary[int, Original] = WeakValueDictionary()
_memories: dict[type, WeakSet[Original]] = {}
"""The arrays, and the storages, that the other kind may turn out to be a view of."""
_globals: dict[int, tuple[dict[str, Any], list[Original]]] = {}
"""By the id of a global's value: its namespace, and what is remembered for its sake."""


def _original_of(obj: object) -> Original | None:
    original = _originals_by_id.get(id(obj))
    return original if original is not None and original.get() is obj else None


def _pack_of(obj: object) -> Original | None:
    claim = claims.get(id(obj))
    return None if claim is None else _originals.get(claim[0])


def _forget_unbound() -> None:
    entries = _globals.copy()
    spaces = {id(names): names for names, _ in entries.values()}
    bound = {id(value) for names in spaces.values() for value in names.copy().values()}
    for key in entries.keys() - bound:
        _globals.pop(key, None)


def _on_collection(phase: str, info: dict[str, int]) -> None:
    """So `del data; gc.collect()` frees a list that was sent."""
    if phase == "start" and info["generation"] == 2 and _lock.acquire(blocking=False):
        try:
            _forget_unbound()
        finally:
            _lock.release()


def forget() -> None:
    """For when no worker is left that could hold a copy."""
    with _lock:
        _globals.clear()
        with suppress(ValueError):
            gc.callbacks.remove(_on_collection)


class _NotPlain(Exception):
    """A container holds an object that might lead back into it."""


class Sender:
    """Makes the records of one message. It takes each object apart once."""

    def __init__(self) -> None:
        self._records: dict[Key, Record] = {}
        self._values: dict[Key, Any] = {}
        self.originals: dict[Key, Original] = {}

    def key_of(self, obj: object) -> int:
        if (original := _original_of(obj)) is None:
            original = Original(next(_numbers), obj)
            _originals[original.key] = _originals_by_id[id(obj)] = original
        self.originals[original.key], self._values[original.key] = original, obj
        return original.key  # type: ignore[return-value]

    def globals(self, names: Iterable[str], space: dict[str, Any]) -> list[Key]:
        return [self._variable((None, name), space[name], space) for name in names if name in space]

    def globals_used(self, function: FunctionType) -> list[Key]:
        names = *globals_used(function.__code__), *names_in_annotations(function)
        operators = operators_used(function.__code__)
        return self.globals(names, function.__globals__) + self.globals(operators, operators)

    def _variable(self, key: Key, *value: Any) -> Key:
        self.originals[key] = _originals.setdefault(key, Original(key))
        self._values.setdefault(key, value)
        return key

    def records(self, keys: list[Key], user: str) -> list[Record]:
        """Those of `keys` and of all that they hold."""
        with walking():
            if _on_collection not in gc.callbacks:
                gc.callbacks.append(_on_collection)
            _forget_unbound()
            routes = {key: Route(user).to(key, user) for key in keys}
            pending, records = list(routes), []
            for key in pending:
                try:
                    record = self._record(key)
                except Exception as error:
                    raise CodecError(
                        f"{routes[key]}, which can't be sent: {error}; make it in the worker's init"
                    ) from error
                records.append(record)
                for held in record.holds:
                    if held not in routes:
                        routes[held] = routes[key].to(held, record.name)
                        pending.append(held)
            return records

    def _record(self, key: Key) -> Record:
        if key in self._records:
            return self._records[key]
        original, obj = self.originals[key], self._values[key]
        holds: dict[Key, None] = {}
        is_held = None if type(key) is tuple else shallow.held_by(obj)

        def refer(other: object) -> int | None:
            if is_held is None or _original_of(other) or is_held(other):
                holds[number := self.key_of(other)] = None
                return number
            return None

        name, imports, variables, packed = "", [], [], None
        if type(key) is tuple:
            parts = shallow.Pickler(refer).value(obj[:1])
        elif (alias := self._alias(original, obj)) is not None:
            parts = shallow.Pickler(refer).parts(alias)
        elif shallow.is_container(obj) and (packed := self._pack(original, obj, refer)):
            parts = packed
        else:
            parts = shallow.take_apart(obj, refer)
            if is_scripts(obj):
                name, imports = obj.__qualname__, submodules_used(obj)
                variables = self.globals_used(obj)
            elif isinstance(obj, type):
                name = obj.__qualname__
                variables = self._attributes(original, take_class_apart(obj)[1])
                if obj.__module__ in MAIN:
                    variables += self.globals(names_in_annotations(obj), namespace())
            elif isinstance(obj, Tensor):
                variables = self._attributes(original, views.gradient_of(obj))
            if name and look_up(name) is obj:  # The worker's own pickling looks for it there.
                variables += self.globals([name.partition(".")[0]], namespace())
        holds.update(dict.fromkeys(variables))
        if parts.digest != original.digest:
            original.time, original.digest = monotonic_ns(), parts.digest
        original.holds[:] = [self.originals[held] for held in holds]
        if type(key) is tuple and key[0] is None:
            kept = _globals.setdefault(id(obj[0]), (obj[1], []))[1]
            kept[:] = {original, *original.holds, *kept}
        head = key, original.time, PROCESS_ID, name, packed is not None, (*holds,), (*imports,)
        record = self._records[key] = Record(*head, *parts)
        return record

    def _pack(self, original: Original, container: Any, refer: shallow.Refer) -> Shallow | None:
        last = original.packed
        before = last.members if last else {}
        if not before and len(container) < _LONG:
            original.packed = None
            return None
        if last and last.is_current():
            for obj in last.held:
                refer(obj)
            return last.parts
        held: list[Any] = []

        def hold(obj: object) -> int | None:
            held.append(obj)
            return refer(obj)

        try:
            members, parts = _pack_anew(original, container, before, hold)
        except _NotPlain:
            original.packed = None
            return None
        if list(members) != list(before):  # An equal row may have replaced one.
            original.digest = b""
        original.packed = Pack(original.key, container, members, parts, held)
        if parts.leaves or any(isinstance(obj, Tensor | ndarray) for obj in held):
            original.packed.forget_contents()
        return parts

    def _attributes(self, original: Original, attributes: dict[str, Any]) -> list[Key]:
        """These as variables, and as deleted ones those that it had before."""
        keys = [self._variable((original.key, n), value) for n, value in attributes.items()]  # type: ignore[arg-type]
        before = {held.key for held in original.holds if type(held.key) is tuple and held.key[0]}
        return keys + [self._variable(key) for key in before.difference(keys)]

    def _alias(self, original: Original, obj: object) -> tuple[Any, ...] | None:
        """How to make `obj`, if it is a part of something else that has been sent."""
        if (pack := original.pack) is not None:
            self._record(self.key_of(pack.get()))
            if pack.packed and (place := pack.packed.place_of(obj)) is not None:
                return Member, (pack.get(), pack.time, place)
            original.pack = None
        # Nothing leads from `torch.from_numpy(array)` to the array but its address.
        if not (own := views.span(obj)):
            return None
        owners = _memories.setdefault(type(obj), WeakSet())
        if original in owners:
            return None
        for other in [each for kind in _memories.values() if kind is not owners for each in kind]:
            memory = other.get()
            theirs = views.span(memory)
            if theirs and theirs.start < own.stop and own.start < theirs.stop:
                if own.start < theirs.start or theirs.stop < own.stop:
                    raise ValueError(
                        "a part of its memory was sent before, as a tensor or array of its own; "
                        "convert the whole between NumPy and torch and slice that, or copy the part"
                    )
                return views.reduce_alias(obj, memory, own.start - theirs.start)
        owners.add(original)
        return None


def _pack_anew(
    original: Original, container: Any, before: dict[int, Any], refer: shallow.Refer
) -> tuple[dict[int, Any], Shallow]:
    """Its members, by id, and its parts. It only refers to what is sent apart from it."""
    if (inside := builtin_members(container)) is not None:
        new = inside.keys() - before.keys()
        if not (new & ids_in(_originals_by_id) or new & claims.keys()):
            return inside, shallow.pack(container, None, list(inside.values()))
    members: dict[int, Any] = {}
    listed: list[Any] = []
    is_plain: Callable[[type], bool] = functools.cache(shallow.is_plain)

    def refer_or_keep(obj: object) -> int | None:
        if type(obj) not in shallow.CONTAINERS and not is_plain(type(obj)):
            if isinstance(obj, type | Tensor | ndarray):
                return refer(obj)
            raise _NotPlain
        if id(obj) not in members:
            sent = _original_of(obj)
            pack = sent.pack if sent else _pack_of(obj)
            if pack is not None and pack.key > original.key:  # type: ignore[operator]
                raise _NotPlain  # Two that hold each other's members could not be loaded.
            if pack is not original and (sent or pack):
                return refer(obj)
            members[id(obj)] = obj
            listed.append(obj)
        return None

    return members, shallow.pack(container, refer_or_keep, listed)


def was_sent(obj: object) -> bool:
    return _original_of(obj) is not None


def original_by_key(key: Key) -> Any:
    original = _originals.get(key)
    return None if original is None else original.get()


class Member(NamedTuple):
    """Where in a packed container an object is, as that was at `time`."""

    container: Any
    time: int
    place: int
