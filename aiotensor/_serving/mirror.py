"""Keeping a worker's copies of the script's objects in step with the parent's.

The parent numbers each mutable object that it sends, and stamps it with the time at which it was
last seen to have changed. A global or a class attribute is a *variable*, stamped in the same way.
A message has a record of everything that its function can reach, so it depends on no earlier one.

A worker makes one copy for each number, so whatever shares an object in the parent shares its copy,
whenever each arrives. A newer record is written into that copy. No write is lost on the way: a
variable that the worker has assigned is left alone, and an object changed by both is refused.

A record for each row of a data set would cost twenty times its pickle. So a long container of plain
data is *packed* in one record, and a row that something else holds is sent as its place in there.
"""

import gc
import importlib
import io
import pickle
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

import cloudpickle
from numpy import ndarray
from torch import Tensor, UntypedStorage

from aiotensor._codec.namespace import globals_used, is_scripts, namespace, submodules_used
from aiotensor._serving import shallow
from aiotensor._serving.assignments import was_assigned, watched, watched_setattr
from aiotensor._serving.shallow import Shallow

Key: TypeAlias = int | tuple[int | None, str]
"""An object's number, or a variable: its class's number, or None for a global, and its name."""

_ABSENT: Any = object()
_SPACE = 48
"""A number's bits above these are random, and tell which process gave it."""
_HERE = secrets.randbits(62) + 1
_numbers = count(_HERE << _SPACE)
_lock = threading.RLock()
_LONG = 1000
"""Items from which a container is packed. As many records take about 10 ms."""
_FRAMES = 4000
"""Enough for a chain of 400 instances, at ten frames each; pickle itself manages about 330."""


@contextmanager
def _walking() -> Iterator[None]:
    """One walk at a time."""
    with _lock:
        depth = sys.getrecursionlimit()
        sys.setrecursionlimit(depth + _FRAMES)
        try:
            yield
        finally:
            sys.setrecursionlimit(depth)


class Record(NamedTuple):
    """An object or a variable, as its parent saw it."""

    key: Key
    time: int
    origin: int
    name: str
    """Of a function or a class."""
    packed: bool
    holds: tuple[Key, ...]
    imports: tuple[str, ...]
    shell: bytes
    contents: bytes
    leaves: list[Any] | None
    """None from a worker that passes the record on, but has written to the leaves."""
    shell_digest: bytes
    digest: bytes


class _Route(NamedTuple):
    """How an object was reached, for an error message."""

    user: str
    variable: str | None = None

    def to(self, key: Key, holder: str) -> "_Route":
        if type(key) is not tuple:
            return self
        return _Route(holder, key[1]) if key[0] is None else _Route(self.user, f"{holder}.{key[1]}")

    def __str__(self) -> str:
        what = (
            "holds an object" if self.variable is None else f"uses the script's {self.variable!r}"
        )
        return f"{self.user} {what}"


# The parent's side


class Original:
    """An object or a variable that has been sent. It is remembered while something holds this."""

    __slots__ = ("__weakref__", "digest", "get", "holds", "key", "members", "pack", "time")

    def __init__(self, key: Key, obj: object = None) -> None:
        self.key, self.time, self.digest = key, 0, b""
        self.holds: list[Original] = []
        self.members: dict[int, tuple[int, Any]] | None = None
        """If it is packed, the objects inside and their places, by id."""
        self.pack = _pack_of(obj)
        self.get: Callable[[], Any]
        try:
            self.get = weakref.ref(obj, lambda _, holds=self.holds: holds.clear())  # type: ignore[misc]
        except TypeError:  # Only holding a list or a dict keeps another from getting its id.
            self.get = lambda: obj


_originals: WeakValueDictionary[Key, Original] = WeakValueDictionary()
_originals_by_id: WeakValueDictionary[int, Original] = WeakValueDictionary()
_packs: WeakSet[Original] = WeakSet()
_memories: dict[type, WeakSet[Original]] = {}
"""The arrays, and the storages, that the other kind may turn out to be a view of."""
_globals: dict[int, tuple[dict[str, Any], list[Original]]] = {}
"""By the id of a global's value: its namespace, and what is remembered for its sake."""


def _original_of(obj: object) -> Original | None:
    original = _originals_by_id.get(id(obj))
    return original if original is not None and original.get() is obj else None


def _pack_of(obj: object) -> Original | None:
    return next((pack for pack in _packs if id(obj) in (pack.members or ())), None)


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

    def _variable(self, key: Key, *value: Any) -> Key:
        self.originals[key] = _originals.setdefault(key, Original(key))
        self._values.setdefault(key, value)
        return key

    def records(self, keys: list[Key], user: str) -> list[Record]:
        """Those of `keys` and of all that they hold."""
        with _walking():
            if _on_collection not in gc.callbacks:
                gc.callbacks.append(_on_collection)
            _forget_unbound()
            routes = {key: _Route(user).to(key, user) for key in keys}
            pending, records = list(routes), []
            for key in pending:
                try:
                    record = self._record(key)
                except Exception as error:
                    raise pickle.PicklingError(
                        f"{routes[key]}, which must be made in the worker, by init: {error}"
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
        elif type(obj) in shallow.CONTAINERS and (packed := self._pack(original, obj, refer)):
            parts = packed
        else:
            parts = shallow.take_apart(obj, refer)
            if is_scripts(obj):
                name, imports = obj.__qualname__, submodules_used(obj)
                variables = self.globals(globals_used(obj.__code__), obj.__globals__)
            elif isinstance(obj, type):
                name, variables = obj.__qualname__, self._attributes(original, obj)
        holds.update(dict.fromkeys(variables))
        if parts.digest != original.digest:
            original.time, original.digest = monotonic_ns(), parts.digest
        original.holds[:] = [self.originals[held] for held in holds]
        if type(key) is tuple and key[0] is None:
            kept = _globals.setdefault(id(obj[0]), (obj[1], []))[1]
            kept[:] = {original, *original.holds, *kept}
        head = key, original.time, _HERE, name, packed is not None, (*holds,), (*imports,)
        record = self._records[key] = Record(*head, *parts)
        return record

    def _pack(self, original: Original, container: Any, refer: shallow.Refer) -> Shallow | None:
        if not original.members and len(container) < _LONG:
            return None
        members: list[Any] = []
        places: dict[int, tuple[int, Any]] = {}
        others = [pack.members or () for pack in _packs if pack is not original]

        def refer_or_keep(obj: object) -> int | None:
            if type(obj) not in shallow.CONTAINERS and not shallow.is_plain(type(obj)):
                if isinstance(obj, type | Tensor | ndarray):
                    return refer(obj)
                raise _NotPlain
            if id(obj) not in places:
                sent = _original_of(obj)
                if sent.pack is not original if sent else any(id(obj) in ids for ids in others):
                    return refer(obj)
                places[id(obj)] = len(members), obj
                members.append(obj)
            return None

        try:
            parts = shallow.pack(container, refer_or_keep, members)
        except _NotPlain:
            original.members = None
            return None
        original.members = places
        _packs.add(original)
        return parts

    def _attributes(self, original: Original, cls: type) -> list[Key]:
        attributes, _ = cloudpickle.Pickler(io.BytesIO()).reducer_override(cls)[2]
        if "_abc_impl" in attributes:
            attributes["_abc_impl"] = tuple(attributes["_abc_impl"])
        for base in cls.__bases__:  # cloudpickle leaves out what a base has too.
            for name in vars(cls).keys() & vars(base).keys() - attributes.keys():
                if name[0] != "_" and vars(cls)[name] is vars(base)[name]:
                    attributes[name] = vars(cls)[name]
        keys = [self._variable((original.key, n), value) for n, value in attributes.items()]  # type: ignore[arg-type]
        deleted = {held.key for held in original.holds if type(held.key) is tuple}.difference(keys)
        return keys + [self._variable(key) for key in deleted]

    def _alias(self, original: Original, obj: object) -> tuple[Any, ...] | None:
        """How to make `obj`, if it is a part of something else that has been sent."""
        if (pack := original.pack) is not None:
            self._record(self.key_of(pack.get()))
            if pack.members and id(obj) in pack.members:
                return _member, (pack.get(), pack.time, pack.members[id(obj)][0])
            original.pack = None
        # Nothing leads from `torch.from_numpy(array)` to the array but its address.
        if not (own := shallow.span(obj)):
            return None
        owners = _memories.setdefault(type(obj), WeakSet())
        if original in owners:
            return None
        for other in [each for kind in _memories.values() if kind is not owners for each in kind]:
            memory = other.get()
            theirs = shallow.span(memory)
            if theirs and theirs.start < own.stop and own.start < theirs.stop:
                if own.start < theirs.start or theirs.stop < own.stop:
                    raise ValueError(
                        "a part of its memory was sent before, as a tensor or array of its own; "
                        "convert the whole between NumPy and torch and slice that, or copy the part"
                    )
                return shallow.reduce_alias(obj, memory, own.start - theirs.start)
        owners.add(original)
        return None


def was_sent(obj: object) -> bool:
    return _original_of(obj) is not None


# The worker's side


class Copy:
    """An object or a variable that has arrived. It is remembered while something holds this."""

    __slots__ = ("__weakref__", "copied", "digest", "holds", "members", "obj", "pack", "record")

    def __init__(self, record: Record, obj: Any) -> None:
        self.record, self.obj = record, obj
        self.holds: list[Copy] = []
        self.digest: bytes | None = None
        """Of `obj` when it was last filled."""
        self.members: tuple[int, list[Any]] = 0, []
        """If it came packed, that record's time and the objects in it."""
        self.pack: object = None
        """The packed container of which `obj` is a member."""
        self.copied: Iterable[Key] = ()
        """What its record holds and `obj` doesn't, since `__setstate__` made copies."""

    def take_apart(self, met: set[int]) -> Shallow | None:
        def refer(other: object) -> int | None:
            copy = _copies_by_id.get(id(other))
            if copy is None or copy.obj is not other or copy.pack is self.obj:
                return None
            met.add(id(other))
            return id(other)

        with suppress(Exception):  # The worker may have put anything in it.
            return shallow.take_apart(self.obj, refer)
        return None

    def has_changed(self) -> bool:
        if self.digest is None:
            return False
        parts = self.take_apart(set())
        return parts is None or parts.digest != self.digest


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


def key_of_copy(obj: object) -> Key | None:
    copy = _copies_by_id.get(id(obj))
    return None if copy is None or copy.obj is not obj else copy.record.key


def globals_holding(obj: object) -> list[Key]:
    return [key for key, copy in _kept.copy().items() if copy.obj is obj and type(key) is tuple]


def pass_on(keys: Iterable[Key]) -> list[Record]:
    """The parent's records of `keys` and all that they hold, with none of this worker's writes."""
    with _walking():
        pending = [copy for key in keys if (copy := _copies.get(key)) is not None]
        seen, records = set(pending), []
        for copy in pending:
            record = copy.record
            if record.leaves != [] and copy.has_changed():
                record = record._replace(leaves=None)
            elif record.leaves is None and (parts := copy.take_apart(set())):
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
    with _walking():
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
        self._routes: dict[Key, _Route] = {}
        self._to_fill: dict[Key, None] = {}
        self._to_make: set[Key] = set()
        self._filled: dict[Key, Copy] = {}
        self._copies: dict[Key, Copy] = {}

    def plan(self, keys: list[Key], user: str) -> None:
        routes = self._routes = {key: _Route(user).to(key, user) for key in keys}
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
            copy = self._copies.get(key)
            if copy is not None and copy.has_changed():
                raise RuntimeError(
                    f"{routes[key]}, which the parent and this worker have both changed in place. "
                    "Assign a new object to it: in the parent to replace the worker's, or in the "
                    "worker to make it the worker's own"
                )
            if self._records[key].leaves is None:
                raise RuntimeError(
                    f"{routes[key]}, which the worker that sent it has changed in place, and this "
                    "one lacks. Use it in init, so that every worker has the parent's"
                )

    def _plan_holders(self) -> None:
        """What holds an object that can't be written in place must be given the new one."""
        changed: list[Key] = [
            key for key in self._to_fill if key in self._copies and type(key) is int
        ]
        if not changed:
            return
        holders: dict[Key, list[Copy]] = {}
        everywhere = any(key in self._to_make for key in changed)
        for copy in list((_copies if everywhere else self._copies).values()):
            for key in copy.record.holds if everywhere else copy.copied:
                holders.setdefault(key, []).append(copy)
        for key in changed:
            for holder in holders.get(key, ()):
                own, record = holder.record.key, holder.record
                if key not in self._to_make and key not in holder.copied:
                    continue
                if self._is_own(record, holder) or own in self._to_make or holder.pack is not None:
                    continue
                in_shell: set[Key] = set()
                if record.shell:
                    shallow.references(record.shell, in_shell)
                if key in in_shell:
                    self._to_make.add(own)
                elif own in self._to_fill:
                    continue
                if own not in self._to_fill:
                    self._records[own], self._copies[own], self._to_fill[own] = record, holder, None
                    self._routes.setdefault(own, self._routes[key])
                changed.append(own)

    def _owner(self, key: tuple[int | None, str]) -> Any:
        if key[0] is None:
            return namespace()
        copy = _copies.get(key[0])
        return None if copy is None else copy.obj

    def _is_own(self, record: Record, copy: Copy | None) -> bool:
        key = record.key
        if type(key) is not tuple:
            return record.origin == _HERE and _original(key) is not None
        if record.origin == _HERE:  # It has come home.
            return key[0] is None or _original(key[0]) is not None
        if (owner := self._owner(key)) is None:
            return False
        now = (owner if key[0] is None else vars(owner)).get(key[1], _ABSENT)
        if now is not (_ABSENT if copy is None else copy.obj) and now is not watched_setattr:
            return True
        return was_assigned(owner, key[1])

    def apply(self, keys: list[Key]) -> list[Any]:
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
                self._settle(copy)
        return [obj for key, obj in zip(keys, objects, strict=True) if type(key) is int]

    def _settle(self, copy: Copy) -> None:
        """Note how `copy` looks before the worker has used it."""
        if is_scripts(copy.obj):
            watch(copy.obj)
        if type(copy.obj) is UntypedStorage and copy.record.leaves:
            copy.digest = copy.record.digest  # Spares a copy from the device.
        elif (parts := copy.take_apart(met := set[int]())) is not None:
            copy.digest = parts.digest
            objects = [held for held in copy.holds if type(held.record.key) is int]
            copy.copied = [held.record.key for held in objects if id(held.obj) not in met]
        if shallow.is_memory(copy.obj) and copy.record.leaves:
            copy.record = copy.record._replace(leaves=None)  # `obj` has the only copy.

    def _find(self, key: Key) -> Any:
        if key in self._to_fill:
            if type(key) is tuple:
                self._assign(key)
                return None
            self._update(key)
        if type(key) is tuple:
            return None
        copy = self._copies.get(key) or _copies.get(key)
        if key >> _SPACE == _HERE and (obj := _original(key)) is not None:  # type: ignore[operator]
            return obj
        if copy is None:
            raise LookupError("an object of the script is missing from the message")
        return copy.obj

    def _load(self, record: Record, data: bytes) -> Any:
        return shallow.load(data, record.leaves or [], self._find)

    def _update(self, key: Key) -> None:
        record, made = self._records[key], key in self._to_make
        if record.packed:  # A class's methods may use a member, which needs this to be loaded.
            for held in record.holds:
                if (other := self._records.get(held)) is not None and other.name:
                    self._find(held)
            if key not in self._to_fill:
                return
        if made:
            make, args = self._load(record, record.shell)
            if key not in self._to_fill:  # Something in its shell holds it, and has had it made.
                return
            obj = make(*args)
            copy = _copies_by_id[id(obj)] = self._copies.setdefault(key, Copy(record, obj))
            copy.obj, copy.pack = obj, args[0] if make is _member else None
        del self._to_fill[key]
        copy = self._filled[key] = self._copies[key]
        copy.digest = None
        contents = self._load(record, record.contents)
        contents, members = contents if record.packed else (contents, [])
        copy.members = record.time, members
        shallow.fill(copy.obj, record.shell, contents, again=not made)
        for held in record.holds:
            if type(held) is tuple:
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
        cls = self._find(number)
        if not value:
            with suppress(AttributeError):
                delattr(cls, name)
        elif name == "_abc_impl":
            for subclass in value[0]:
                cls.register(subclass)
        else:
            setattr(cls, name, value[0])
            _class_attributes.add(name)
        copy.obj = vars(cls).get(name, _ABSENT)


def _shell(record: Record) -> tuple[bytes, bytes]:
    return record.shell, record.shell_digest


def _original(key: Key) -> Any:
    original = _originals.get(key)
    return None if original is None else original.get()
