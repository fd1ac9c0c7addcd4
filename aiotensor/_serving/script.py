"""The functions and classes of a script or notebook, which a worker can't import.

They travel by value with the globals that they use, and in a worker they all share the namespace
of its `__main__`. Each global and class attribute carries the time at which the parent saw it
change. A worker takes a value that is newer than the last one it was sent, unless it has assigned
to that name itself. So what `init` sets lasts, and what a notebook redefines arrives.
"""

import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from itertools import count
from time import monotonic_ns
from types import FunctionType, SimpleNamespace
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import cloudpickle

from aiotensor._codec import Codec

Stamped: TypeAlias = dict[str, tuple[int, Any]]
"""Names, each with a time and a value."""

_MAIN = "__main__"
_CACHED = type(functools.cache(len))
_ABSENT = object()


class _Globals:
    """Stands for the namespace of `__main__` in whichever process it is."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, ()


def _namespace() -> dict[str, Any]:
    return vars(sys.modules[_MAIN])


_GLOBALS = _Globals()

# By owner: a class, or `_GLOBALS`. What was sent is remembered by its digest alone.
_sent: WeakKeyDictionary[object, Stamped] = WeakKeyDictionary()
_received: WeakKeyDictionary[object, Stamped] = WeakKeyDictionary()

_identities: WeakKeyDictionary[object, int] = WeakKeyDictionary()
_numbers = count()


class Reducer:
    """A codec's `reducer`. Only a parent's states new values: a worker's passes on its parent's."""

    def __init__(self, codec: Codec, *, parent: bool) -> None:
        self._parent = parent
        # Any call may carry instances of the classes in a service's signatures.
        self._frequent: dict[type, bytes | None] = dict.fromkeys(codec.allowed.values())

    def __call__(self, value: Any, reduced: Any) -> Any:
        if reduced is not NotImplemented and isinstance(value, type) and value in self._frequent:
            if (definition := self._frequent[value]) is None:
                file = io.BytesIO()
                _Pickler(file, self._reduce).dump(value)
                definition = self._frequent[value] = file.getvalue()
            return _load_once, (definition,)
        return self._reduce(value, reduced)

    def _reduce(self, value: Any, reduced: Any) -> Any:
        if type(value) is _CACHED and value.__module__ == _MAIN:
            return _cache, (value.__wrapped__, value.cache_parameters())
        if reduced is NotImplemented:
            return reduced
        if type(value) is FunctionType and value.__globals__.get("__name__") == _MAIN:
            make, (code, per_pickle, *rest), (attributes, slots), _, _, fill = reduced
            # cloudpickle's stand-in for the globals, unused here, lasts as long as the pickle.
            names = self._stamp(_GLOBALS, slots["__globals__"], per_pickle.setdefault(_GLOBALS, {}))
            state = (fill, (attributes, slots | {"__globals__": {}}), names)
            return make, (code, _GLOBALS, *rest), state, None, None, _fill_function
        if isinstance(value, type) and self._is_scripts(value):
            make, arguments, (attributes, slots), _, _, fill = reduced
            state = (fill, slots, self._stamp(value, attributes, {}))
            return make, arguments, state, None, None, _fill_class
        return reduced

    def _is_scripts(self, cls: type) -> bool:
        if self._parent:
            return cls.__module__ == _MAIN and "<locals>" not in cls.__qualname__
        return bool(_received.get(cls))

    def _stamp(self, owner: object, values: dict[str, Any], digests: dict[str, bytes]) -> Stamped:
        if not self._parent:
            received = _received.get(owner, {})
            return {name: received[name] for name in values if name in received}
        sent = _sent.setdefault(owner, {})
        for name in values.keys() - digests.keys():
            digests[name] = _digest(name, values[name])
            if name not in sent or sent[name][1] != digests[name]:
                sent[name] = (monotonic_ns(), digests[name])
        return {name: (sent[name][0], value) for name, value in values.items()}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, reducer: Callable[[Any, Any], Any]) -> None:
        super().__init__(file, protocol=5)
        self._reducer = reducer

    def reducer_override(self, value: Any) -> Any:
        return self._reducer(value, super().reducer_override(value))


class _Digester(cloudpickle.Pickler):  # type: ignore[misc]
    """The script's code counts by its identity, since what it uses has digests of its own."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type | _CACHED) and value.__module__ == _MAIN:
            return int, (_identities.setdefault(value, next(_numbers)),)
        return super().reducer_override(value)


def _digest(name: str, value: object) -> bytes:
    digest = hashlib.sha256()
    try:
        _Digester(SimpleNamespace(write=digest.update), protocol=5).dump(value)
    except Exception as error:
        raise pickle.PicklingError(
            f"it uses the script's {name!r}, which must be made in the worker, by init: {error}"
        ) from error
    return digest.digest()


def _take(owner: object, names: Stamped, now: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `names` to assign, where `now` is what the owner holds."""
    sent, received, taken = _sent.get(owner, {}), _received.setdefault(owner, {}), {}
    for name, (time, value) in names.items():
        if name in received:
            if time <= received[name][0]:
                continue
            own = now.get(name, _ABSENT) is not received[name][1]
        elif name in sent:
            continue  # It has come home.
        else:
            own = owner is _GLOBALS and name in now
        received[name] = (time, value)
        if not own:
            taken[name] = value
    return taken


def _fill_function(function: FunctionType, state: tuple[Any, Any, Stamped]) -> None:
    fill, rest, names = state
    fill(function, rest)
    function.__globals__.update(_take(_GLOBALS, names, function.__globals__))


def _fill_class(cls: type, state: tuple[Any, Any, Stamped]) -> None:
    fill, slots, names = state
    fill(cls, (_take(cls, names, vars(cls)), slots))


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@functools.lru_cache(maxsize=256)
def _load_once(definition: bytes) -> Any:
    return pickle.loads(definition)
