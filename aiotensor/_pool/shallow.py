"""Pickling one object without the objects that it holds, so that it can be updated in place.

pickle takes an object apart in two steps, and so does this: the *shell* is the call that makes it,
and the *contents* are what is then put in. New contents can be put into an object that exists. The
objects inside either are only referred to. `views` does the same for tensors and arrays.
"""

import copyreg
import enum
import gc
import hashlib
import io
import pickle
import pickletools
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple
from weakref import ReferenceType, WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from aiotensor._codec.adapted import reduce_adapted
from aiotensor._codec.arrays import is_cupy_array
from aiotensor._codec.class_copies import take_class_apart
from aiotensor._codec.core import HANDLES
from aiotensor._codec.namespace import (
    MAIN,
    annotations_of,
    globals_of,
    home_of,
    is_scripts,
    module_with,
)
from aiotensor._codec.reducers import reduce_own, reduce_special
from aiotensor._internals.compiled import CACHE_ATTRIBUTE
from aiotensor._internals.serialization import view_base
from aiotensor._pool.operators import Operators, reduce_operator
from aiotensor._pool.views import (
    Leaf,
    bytes_to_hash,
    identity,
    is_dense,
    reduce_array,
    reduce_storage,
    reduce_tensor,
)

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_PLAIN = SCALARS | {tuple, frozenset, CodeType}
_IMMUTABLE = (ModuleType, enum.Enum, np.generic, np.dtype, torch.dtype, torch.Size)
CONTAINERS: frozenset[type] = frozenset({list, dict, set})
_SHELLS = {cls: pickle.dumps((cls, ()), 5) for cls in CONTAINERS}
_CODE = (ModuleType, type, FunctionType)
_FUNCTION_SLOTS = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__code__", "__defaults__", "__kwdefaults__"),
)
_FOR_CHECKPOINTS = {
    "torch.nn.modules.module",  # Drops what `module.compile()` made.
    "torch.nn.utils.parametrize",  # Refuses.
    "torch.optim.optimizer",  # Drops its hooks, and a subclass's attributes.
}
"""Where torch defines a `__getstate__` that suits a checkpoint, and not a working copy."""


class Shallow(NamedTuple):
    """An object, taken apart."""

    shell: bytes
    contents: bytes
    leaves: list[Any]
    """The tensors, arrays and handles in either, which the codec carries."""
    shell_digest: bytes
    digest: bytes


Refer = Callable[[Any], int | None]
"""The number that stands for an object, or None to pickle it here."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes one object, or one value, apart."""

    def __init__(self, refer: Refer) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self._refer = refer
        self._inline: set[int] = set()
        self._plain: set[type] = set()
        """Classes that have turned out to be."""
        self._leaves: list[Any] = []
        self._hash = hashlib.sha256()

    def value(self, value: object) -> Shallow:
        """A value, which may be just a reference, as contents with no shell."""
        return Shallow(b"", self._dumps(value), self._leaves, b"", self._hash.digest())

    def parts(self, reduced: tuple[Any, ...]) -> Shallow:
        make, args, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
        if type(state) is dict:
            self._inline.add(id(state))
        shell = self._dumps((make, args))
        shell_digest = self._hash.digest()
        items, pairs = (None if each is None else tuple(each) for each in (items, pairs))
        contents = self._dumps((state, items, pairs, setter))
        return Shallow(shell, contents, self._leaves, shell_digest, self._hash.digest())

    def reduce(self, obj: Any) -> tuple[Any, ...]:
        """What `__reduce__` gives, for any object."""
        reduced = self.reducer_override(obj)
        if reduced is NotImplemented:
            by_type = self.dispatch_table.get(type(obj))
            reduced = by_type(obj) if by_type else obj.__reduce_ex__(5)
        if isinstance(reduced, str):  # It is pickled by name.
            self._inline.add(id(obj))
            return identity, (obj,)
        return reduced  # type: ignore[no-any-return]

    def _dumps(self, value: object) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        self.clear_memo()
        self.dump(value)
        self._hash.update(data := self._file.getvalue())
        return data

    def persistent_id(self, obj: Any) -> int | None:
        cls = type(obj)
        if cls in _PLAIN or id(obj) in self._inline or issubclass(cls, _IMMUTABLE):
            return None
        if cls is Leaf or cls in HANDLES:
            self._leaves.append(obj.value if cls is Leaf else obj)
            self._hash.update(bytes_to_hash(obj.value) if cls is Leaf else b"%d" % id(obj))
            return -len(self._leaves)
        if cls is BuiltinFunctionType and isinstance(obj.__self__, ModuleType | type | None):
            return None
        if (cls is FunctionType or issubclass(cls, type)) and _is_importable(obj):
            self._inline.add(id(obj))  # Each row of a data set mentions the same ones.
            return None
        return self._refer(obj)

    def reducer_override(self, obj: Any) -> Any:
        if (cls := type(obj)) in self._plain:
            return _reduce_plain(obj)
        if cls is FunctionType or issubclass(cls, type):
            if _is_importable(obj):
                unnamed = obj.__module__ == "builtins"
                return super().reducer_override(obj) if unnamed else NotImplemented
            if cls is not FunctionType:
                return take_class_apart(obj)[0]
        if (adapted := reduce_adapted(obj)) is not NotImplemented:
            return adapted
        if special := reduce_operator(obj) or reduce_special(obj) or reduce_own(obj):
            return special
        if cls in (WeakKeyDictionary, WeakValueDictionary):
            return cls, (), None, None, iter(obj.items())
        if cls is ReferenceType:  # One that is dead is made from a set that nothing else holds.
            return cls, (set() if (referent := obj()) is None else referent,)
        if is_plain(cls):
            if cls.__module__ in MAIN:  # Any other may have instances that are special.
                self._plain.add(cls)
            return _reduce_plain(obj)
        if cls is CellType:
            with suppress(ValueError):
                return _cell, (), (obj.cell_contents,), None, None, _fill_cell
            return _cell, (), (), None, None, _fill_cell
        if cls is FunctionType and (home := home_of(obj)):
            slots = tuple((name, getattr(obj, name)) for name in _FUNCTION_SLOTS)
            attributes = tuple(each for each in vars(obj).items() if each[0] != CACHE_ATTRIBUTE)
            state = slots, tuple(annotations_of(obj).items()), attributes
            shell = _function, (obj.__code__, home, obj.__closure__)
            return *shell, state, None, None, _fill_function
        getstate = getattr(cls.__getstate__, "__module__", None)
        if getstate in _FOR_CHECKPOINTS and _has_no_reduce(cls):
            return copyreg.__newobj__, (cls,), dict(vars(obj))  # type: ignore[attr-defined]
        if cls is UntypedStorage:
            return reduce_storage(obj)
        if issubclass(cls, Tensor):
            return reduce_tensor(obj)
        if cls is np.ndarray and obj.dtype.kind in "biufcmMSU" and not obj.dtype.metadata:
            return reduce_array(obj)
        if is_cupy_array(obj):
            return identity, (Leaf(obj),)
        return super().reducer_override(obj)


def is_plain(cls: Any) -> bool:
    """Whether an instance is just its attributes, or is a named tuple."""
    if not (cls.__new__ is object.__new__ or (issubclass(cls, tuple) and hasattr(cls, "_fields"))):
        return False
    stock = _has_no_reduce(cls) and cls.__getstate__ is object.__getstate__
    stock = stock and not hasattr(cls, "__setstate__")
    return stock and cls.__module__ != "builtins" and cls not in Pickler.dispatch_table


def _reduce_plain(obj: Any) -> tuple[Any, ...]:
    make, args, state = obj.__reduce_ex__(5)[:3]
    slots = tuple(state[1].items()) if type(state) is tuple else ()
    # The dict itself, since something else may hold `vars(obj)`.
    attributes = vars(obj) if type(obj).__dictoffset__ else None
    return make, args, (attributes, slots), None, None, _fill_plain


def _has_no_reduce(cls: Any) -> bool:
    return cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__


def is_container(obj: object) -> bool:
    """A module's globals are none: the receiver has its own."""
    return type(obj) in CONTAINERS and module_with(obj) is None


def take_apart(obj: Any, refer: Refer | None) -> Shallow:
    """`refer` is None for a container of built-in values that has nothing to refer to."""
    if is_container(obj):
        items = _items(obj)
        flat = refer is None or SCALARS.issuperset(map(type, items))
        return _container(type(obj), items, None if flat else refer)
    assert refer is not None
    pickler = Pickler(refer)
    if home := module_with(obj):
        return pickler.parts((globals_of, (home,)))
    return pickler.parts(pickler.reduce(obj))


def pack(container: Any, refer: Refer | None, members: list[Any]) -> Shallow:
    """`take_apart`, but with `members` in the contents: what `refer` has left in them."""
    others = refer and (lambda obj: None if obj is members else refer(obj))
    return _container(type(container), (_items(container), members), others)


def _container(cls: type, contents: object, refer: Refer | None) -> Shallow:
    if refer is not None:
        return Pickler(refer).value(contents)._replace(shell=_SHELLS[cls])
    data = pickle.dumps(contents, 5)  # The same bytes, many times as fast.
    return Shallow(_SHELLS[cls], data, [], b"", hashlib.sha256(data).digest())


def _items(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if type(container) is dict else tuple(container)


def load(data: bytes, leaves: list[Any], find: Callable[[int], Any]) -> Any:
    """A shell or contents, where `find` gives the object that a number stands for."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.leaves, unpickler.find = leaves, find
    return unpickler.load()


def references(shell: bytes) -> set[Any]:
    """The numbers that a shell refers to."""
    steps = pickletools.genops(shell) if shell else ()
    return {a[1] for a, b in pairwise(steps) if b[0].name == "BINPERSID"}


class _Unpickler(pickle.Unpickler):
    leaves: list[Any]
    find: Callable[[int], Any]

    def persistent_load(self, number: int) -> Any:
        return self.leaves[~number] if number < 0 else self.find(number)


def fill(obj: Any, shell: bytes, contents: Any, *, again: bool) -> None:
    """Put in contents as pickle would. With `again`, they replace those that `obj` has."""
    if shell in _SHELLS.values():
        if type(obj) is list:
            obj[:] = contents
            return
        obj.clear()
        obj.update(contents if type(obj) is set else entries_in(shell, contents))
        return
    state, items, pairs, setter = contents
    if again and (items is not None or pairs is not None):
        obj.clear()
    if again and setter is None:
        for name in _attributes((*Pickler(id).reduce(obj), None)[2]).keys() - _attributes(state):
            with suppress(AttributeError, TypeError):
                object.__delattr__(obj, name)
    for item in items or ():
        obj.append(item)
    for key, item in pairs or ():
        obj[key] = item
    if state is None:
        pass
    elif setter is not None:
        setter(obj, state)
    elif hasattr(obj, "__setstate__"):
        obj.__setstate__(state)
    else:
        attributes, slots = state if type(state) is tuple else (state, {})
        if attributes:
            vars(obj).update(attributes)
        for name, value in slots.items():
            setattr(obj, name, value)


def entries_in(shell: bytes, contents: Any) -> dict[Any, Any] | None:
    """The items of a dict or the attributes of an instance, if that is all that `contents` has."""
    if shell in _SHELLS.values():
        pairs = zip(contents, contents[len(contents) // 2 :], strict=False)
        return dict(pairs) if shell == _SHELLS[dict] else None
    state, *rest = contents
    return state if type(state) is dict and rest == [None] * 3 else None


def entries_of(obj: Any) -> dict[Any, Any]:
    """`entries_in`, for the object itself."""
    return obj if type(obj) is dict else _attributes(Pickler(id).reduce(obj)[2])


def with_entries(obj: Any, entries: dict[Any, Any]) -> Any:
    """The contents that have these `entries_in` them."""
    return _items(entries) if type(obj) is dict else (entries, None, None, None)


def _attributes(state: object) -> dict[str, Any]:
    """The attributes in the state of an instance, if it has the usual form."""
    dicts = state if type(state) is tuple and len(state) == 2 else (state,)
    return {key: value for each in dicts if type(each) is dict for key, value in each.items()}


def held_by(obj: object) -> Callable[[object], bool]:
    """Tells what `obj` holds, however deep, from what `__reduce__` makes anew at each call."""
    if type(obj) in CONTAINERS or type(obj) is CellType:
        return _always
    start = [obj]
    if isinstance(obj, np.ndarray):  # The garbage collector doesn't see into these.
        start += [obj.base, *(obj.flat if obj.dtype == object else ())]
    elif isinstance(obj, Tensor) and not is_lazy(obj) and is_dense(obj):
        start += [view_base(obj), obj.untyped_storage()]
    seen = {id(each): each for each in start}
    if isinstance(obj, FunctionType):
        function: Any = obj
        seen |= {id(each): each for each in (function.__globals__, function.__builtins__)}

    def levels() -> Iterator[bool]:
        level = [obj, *(each for each in start[1:] if not issubclass(type(each), _CODE))]
        while level:
            weak: list[Any] = [each for each in level if issubclass(type(each), ReferenceType)]
            held = chain(gc.get_referents(*level), (each() for each in weak))
            found = {id(each): each for each in held if id(each) not in seen}
            seen.update(found)
            level = [each for each in found.values() if not issubclass(type(each), _CODE)]
            yield True

    deeper = levels()

    def holds(other: object) -> bool:
        if issubclass(type(other), FunctionType | type | Operators):
            return True
        return any(id(other) in seen for _ in chain([True], deeper))

    return holds


def _always(_: object) -> bool:
    return True


def _is_importable(obj: Any) -> bool:
    if is_scripts(obj):  # `functools.wraps` may have given it the name of what it replaces.
        return False
    module: Any = getattr(obj, "__module__", None)
    found: Any = sys.modules.get(module) if module != "__main__" else None
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is obj and not cloudpickle.list_registry_pickle_by_value():
        return True
    if module == "builtins":  # Such as the type of a function, which cloudpickle has names for.
        return True
    if module == "__main__":
        return False
    return cloudpickle.Pickler(io.BytesIO()).reducer_override(obj) is NotImplemented


# What shells and contents call


def _fill_plain(obj: object, state: tuple[dict[str, Any] | None, Any]) -> None:
    attributes, slots = state
    if attributes is not None:
        object.__setattr__(obj, "__dict__", attributes)
    # Not by `getattr`, since a `__getattr__` may not work on an object that is still empty.
    for cls in type(obj).__mro__ if hasattr(type(obj), "__slots__") else ():
        for slot in vars(cls).values():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    slot.__delete__(obj)
    for name, value in slots:
        object.__setattr__(obj, name, value)


def _cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[Any, ...]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def _function(code: CodeType, home: str, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, globals_of(home), closure=closure)


def _fill_function(function: FunctionType, state: tuple[Any, Any, Any]) -> None:
    slots, annotations, attributes = state
    for name, value in slots:
        setattr(function, name, value)
    function.__annotations__, function.__dict__ = dict(annotations), dict(attributes)
