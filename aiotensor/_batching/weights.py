"""Telling whether a CUDA graph still computes what its function would.

A graph holds the addresses of the weights that it reads, and the Python values that it met, as
they were at its capture. A write in place shows through. Three other changes would not:

- Weights are moved or freed. Their storages are held weakly, and asked for their addresses.
- Weights are replaced, and the old ones live on.
- A setting changes, such as a module's `training` or a global temperature.

For the last two, the function's objects are walked once, by the names that its code mentions. The
path to each weight and setting is kept as a list of look-ups, and is followed again for each batch.
The paths hold no object, so they keep no model alive.
"""

import dis
import inspect
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from operator import attrgetter, call, getitem, is_, itemgetter
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage

from aiotensor import _device
from aiotensor._tree import ATOMS, OPAQUE, find_arrays

Step: TypeAlias = Callable[[Any], Any]

_MOST_OBJECTS = 50_000
"""That a walk visits, nearest first: about 50 ms. A BERT has under 1,000."""
_LONGEST = 4096
"""A longer list or dict is data, such as a vocabulary, and no part of a model."""
_SETTINGS = frozenset({type(None), bool, int, float, str})
_CALLED = {"forward", "__call__", "training"}
"""Names that are read although no code of the user's mentions them."""


class Weights:
    """What the graphs of one function depend on."""

    def __init__(self, on_freed: Callable[[Any], None]) -> None:
        self._on_freed = on_freed
        self._storages: list[weakref.ref[UntypedStorage]] = []
        self._addresses: list[int] = []
        self._steps: list[Step] = []
        self._parents: list[int] = []
        """For each step: the index of what it is applied to. The function's is 0."""
        self._checked: list[int] = []
        self._expected: list[Any] = []
        self._aliases: list[int] = []
        self._originals: list[int] = []
        """Pairs of indices that must lead to the same object."""

    def hold(self) -> list[Any] | None:
        """What keeps the weights' memory valid for a launch; None if it has moved or gone."""
        storages = [*map(call, self._storages)]
        try:
            addresses = [*map(UntypedStorage.data_ptr, storages)]  # type: ignore[arg-type]
        except TypeError:
            return None
        return storages if addresses == self._addresses else None

    def are_reached_by(self, fn: Callable[..., Any]) -> bool:
        """Whether `fn` still leads to the same weights and settings."""
        found: list[Any] = [fn]
        at = found.__getitem__
        try:
            deque(map(found.append, map(call, self._steps, map(at, self._parents))), 0)
            same = [*map(at, self._checked)] == self._expected
        except Exception:
            return False
        return same and all(map(is_, map(at, self._aliases), map(at, self._originals)))

    def extended(self, fn: Callable[..., Any], read: Iterable[UntypedStorage]) -> "Weights":
        """These weights, and those that a new capture of `fn` has `read`."""
        storages = {id(each): each for each in [*(self.hold() or ()), *read]}
        names = set(_CALLED)
        while True:  # Code that is found late may name what was passed over early.
            known, walk = len(names), _Walk(fn, names)
            if len(names) == known:
                break
        ends: dict[int, Any] = dict(walk.settings)
        for index, tensor in walk.tensors.items():
            own = [each.untyped_storage() for each in find_arrays(tensor)]
            # A compiled kernel's reads are not seen, so whatever a module holds counts as read.
            if index in walk.of_modules or any(id(each) in storages for each in own):
                storages |= {id(each): each for each in own}
                ends[walk.add(index, Tensor.data_ptr, None)] = tensor.data_ptr()
        weights = Weights(self._on_freed)
        weights._storages = [weakref.ref(each, self._on_freed) for each in storages.values()]
        weights._addresses = [each.data_ptr() for each in storages.values()]
        weights._keep_paths(walk, ends)
        return weights

    def _keep_paths(self, walk: "_Walk", ends: dict[int, Any]) -> None:
        needed = {0}

        def need(index: int) -> None:
            while index not in needed:
                needed.add(index)
                index = walk.parents[index]

        for index in ends:
            need(index)
        aliases = {alias: first for alias, first in walk.aliases.items() if first in needed}
        for index in aliases:
            need(index)
        kept = {index: place for place, index in enumerate(sorted(needed))}
        self._steps = [walk.steps[index] for index in kept if index]
        self._parents = [kept[walk.parents[index]] for index in kept if index]
        self._checked, self._expected = [*map(kept.__getitem__, ends)], [*ends.values()]
        self._aliases = [*map(kept.__getitem__, aliases)]
        self._originals = [*map(kept.__getitem__, aliases.values())]


class _Walk:
    """What a function leads to, breadth first. It adds to `names` those that its code reads."""

    def __init__(self, fn: Callable[..., Any], names: set[str]) -> None:
        self._names, self._written = names, set[str]()
        self._package = _package_of(inspect.unwrap(fn))
        self._objects: list[Any] = [fn]
        self.steps: list[Step] = [call]
        self.parents = [0]
        self.tensors: dict[int, Tensor] = {}
        self.of_modules: set[int] = set()
        self.aliases: dict[int, int] = {}
        """Further ways to a module or tensor, each with the first."""
        settings, first = [], {id(fn): 0}
        pending = deque([0])
        while pending and len(self._objects) < _MOST_OBJECTS:
            parent = pending.popleft()
            in_module = parent in self.of_modules or _is_module(self._objects[parent])
            for name, step, child in self._children(self._objects[parent]):
                if type(child) in ATOMS or (type(child) in (dict, list) and not child):
                    # `train` and `eval` reach a module's children, so the outermost tells of all.
                    inner = name == "training" and parent in self.of_modules
                    if name in names and type(child) in _SETTINGS and child == child and not inner:
                        settings.append((name, self.add(parent, step, child), child))
                    continue
                is_tensor = issubclass(type(child), Tensor)
                if id(child) in first and not (is_tensor or _is_module(child)):
                    continue
                index = self.add(parent, step, child)
                if first.setdefault(id(child), index) != index:
                    self.aliases[index] = first[id(child)]
                elif not is_tensor:
                    pending.append(index)
                elif _device.backend.device_of(child) is not None:
                    self.tensors[index] = child
                if in_module and (is_tensor or type(child) is dict or _is_module(child)):
                    self.of_modules.add(index)
        self.settings = {at: value for name, at, value in settings if name not in self._written}

    def add(self, parent: int, step: Step, child: Any) -> int:
        self._objects.append(child)
        self.steps.append(step)
        self.parents.append(parent)
        return len(self.steps) - 1

    def _children(self, value: Any) -> Iterator[tuple[Any, Step, Any]]:
        """What `value` holds, each with its name and the way to it. No user's code is run."""
        kind = type(value)
        if kind is FunctionType:
            yield from self._of_function(value)
        elif kind in (MethodType, partial):
            for name in ("__func__", "__self__", "func", "args", "keywords"):
                if name in vars(kind):
                    yield None, attrgetter(name), getattr(value, name)
        elif issubclass(kind, dict):
            if len(value) <= _LONGEST:
                for key, child in [*dict.items(value)]:
                    if type(key) in ATOMS:
                        yield key, itemgetter(key), child
        elif issubclass(kind, list | tuple):
            if len(value) <= _LONGEST:
                for index, child in enumerate([*value]):
                    yield None, itemgetter(index), child
        elif kind is ModuleType:
            if self._is_users(value.__name__):
                yield from _attributes(vars(value), self._names)
        elif not issubclass(kind, OPAQUE) and _package_of(kind) != "aiotensor":
            users = self._is_users(kind.__module__)
            own = vars(value) if kind.__dictoffset__ else {}
            yield from _attributes(own, self._names if users and not _is_module(value) else own)
            for name in [*self._names] if users else ():
                if type(method := inspect.getattr_static(kind, name, None)) is FunctionType:
                    yield None, attrgetter(f"__class__.{name}"), method
        elif "__wrapped__" in getattr(value, "__dict__", ()) and not issubclass(kind, OPAQUE):
            yield None, attrgetter("__wrapped__"), value.__wrapped__

    def _of_function(self, fn: FunctionType) -> Iterator[tuple[Any, Step, Any]]:
        if self._is_users(fn.__globals__.get("__name__", "")):
            read, written = _names_in(fn.__code__)
            self._names |= read
            self._written |= written
            for name in read.intersection(fn.__globals__):
                yield name, partial(_global, name), fn.__globals__[name]
            yield None, attrgetter("__defaults__"), fn.__defaults__
        elif "__wrapped__" in vars(fn):
            yield None, attrgetter("__wrapped__"), vars(fn)["__wrapped__"]
            return
        for index, cell in enumerate(fn.__closure__ or ()):
            if cell != CellType():
                yield fn.__code__.co_freevars[index], partial(_free, index), cell.cell_contents

    def _is_users(self, module: str) -> bool:
        """Whether a module is the function's own package, or is no library."""
        package = str(module).partition(".")[0]
        if package in ("torch", "aiotensor") or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
        return package == self._package or not installed


def _attributes(own: dict[str, Any], names: Iterable[str]) -> Iterator[tuple[Any, Step, Any]]:
    for name in [*names]:
        if name in own and type(name) is str and name.isidentifier():
            yield name, attrgetter(name), own[name]


def _global(name: str, fn: FunctionType) -> Any:
    return getitem(fn.__globals__, name)


def _free(index: int, fn: Any) -> Any:
    return fn.__closure__[index].cell_contents


def _is_module(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module)


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names and keys that some code may read, and those that it may assign, as to a counter."""
    keys = {each for each in code.co_consts if type(each) is str and each.isidentifier()}
    read, written = {*code.co_names, *code.co_freevars, *keys}, set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            written.add(instruction.argval)
        elif instruction.opname == "STORE_SUBSCR":
            written |= keys
    for inner in code.co_consts:
        if type(inner) is CodeType:
            read |= _names_in(inner)[0]
            written |= _names_in(inner)[1]
    return frozenset(read), frozenset(written)
