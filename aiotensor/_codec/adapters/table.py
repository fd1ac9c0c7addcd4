"""Which classes travel as other data, and which classes an annotation brings with it.

A copy of an instance's attributes won't do if it is compiled code, or if its class believes the
sizes and indices in its state. Such a class has an *adapter*: one function that turns an instance
into data, and one that checks data and makes an instance of it. Users `register` their own. Ours
are in this package's other modules, which find their library in `sys.modules` and never import it.

Our adapters get whatever an untrusted peer sent. So each field must be of the type that
`from_data` is annotated with, and what it will allocate is charged to the message beforehand.
"""

import importlib
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from aiotensor._codec.core import describe_type
from aiotensor._codec.wire import Refusal

F = TypeVar("F", bound=Callable[..., Any])

LIBRARIES = {
    "PIL": "pillow",
    "_io": "standard",
    "array": "standard",
    "msgspec": "structs",
    "numpy": "ndarrays",
    "pandas": "pandas_frames",
    "polars": "polars_frames",
    "pyarrow": "arrow",
    "pydantic": "pydantic_models",
    "pydantic_core": "pydantic_models",
    "re": "standard",
    "scipy.sparse": "sparse",
    "tensordict": "tensordicts",
    "tokenizers": "encodings",
    "transformers": "hugging_face",
}
"""For each library, the module of this package that adapts it."""

_MARKS = {"__pydantic_validator__": "pydantic", "_is_tensorclass": "tensordict"}
"""The attributes that tell a library's decorated classes, which have none of its bases."""

POINTER = 8
"""Bytes that a copy of a container takes for each item, at the least."""


class Adapter(NamedTuple):
    to_data: Callable[[Any], Any]
    from_data: Callable[..., Any]
    """Takes the class, and then the fields of the tuple that `to_data` gave."""
    kinds: tuple[Any, ...]
    """What `isinstance` must say of each field."""
    cost: Callable[..., Iterable[int]]
    """Takes the fields, and yields the bytes that `from_data` will allocate, a step at a time."""
    covers: Callable[[type], bool]
    """Whether it is also for a given subclass."""
    over_pickle: bool
    """Trusted peers use it too, because the library's own pickling loses something."""


class Family(NamedTuple):
    """Allowing a class that `opens` it allows the classes that are its `members`."""

    opens: Callable[[type], bool]
    members: Callable[[type], bool]
    load: Callable[[str], object] | None = None
    """Given the name of a module that is not imported yet, imports it if it is a known one."""


_ADAPTERS: dict[type, Adapter] = {}
FAMILIES: list[Family] = []

VALUE_CLASSES: list[type] = []
"""Their subclasses travel as values too, because a library's instances hold them."""

REGISTERED: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}
"""Users' `to_data` and `from_data`, which come before our adapters."""


def package_of(named: object) -> str:
    return str(getattr(named, "__module__", "")).partition(".")[0]


def one_copy(*fields: Any) -> Iterator[int]:
    """The `cost` of copying each field, but not what it holds."""
    for field in fields:
        if isinstance(field, np.ndarray):
            yield field.nbytes
        elif isinstance(field, str | bytes):
            yield len(field)
        elif isinstance(field, list | tuple | dict):
            yield POINTER * len(field)


def no_copy(*fields: Any) -> Iterable[int]:
    """The `cost` of an instance that only keeps its fields."""
    return ()


def adapts(
    *classes: type,
    to_data: Callable[[Any], tuple[Any, ...]],
    cost: Callable[..., Iterable[int]] = one_copy,
    covers: Callable[[type], bool] | None = None,
    over_pickle: bool = False,
) -> Callable[[F], F]:
    """Decorates a `from_data`. By default it covers the library's own subclasses, and no others.

    `to_data` raises a `Refusal` for an instance that would not arrive exactly.
    """
    packages = set(map(package_of, classes))

    def add(from_data: F) -> F:
        _, *fields = inspect.signature(from_data).parameters.values()
        kinds = tuple(_kind(field.annotation) for field in fields)
        own = covers or (lambda cls: package_of(cls) in packages)
        adapter = Adapter(to_data, from_data, kinds, cost, own, over_pickle)
        _ADAPTERS.update(dict.fromkeys(classes, adapter))
        return from_data

    return add


def _kind(hint: Any) -> Any:
    """An annotation in the form that `isinstance` takes. The items of a container are left out."""
    origin = typing.get_origin(hint)
    if origin in (typing.Union, type(int | None)):
        return tuple(map(_kind, typing.get_args(hint)))
    return object if hint is Any else origin or hint


def refuse(value: object, why: str) -> NoReturn:
    """For `to_data`. `why` ends in a remedy."""
    raise Refusal(describe_type(type(value)), f"{why}, or use trusted=True on both ends")


def refuse_additions(value: object, *own: str) -> None:
    """Refuse an instance that has public attributes other than the library's `own`."""
    for name in vars(value).keys() - {*own}:
        if not name.startswith("_"):
            refuse(value, f"its attribute {name!r} would be left behind; send that beside it")


def needs_trust(*classes: type, why: str) -> None:
    """No annotation makes these safe to build from an untrusted peer's state."""

    @adapts(*classes, to_data=lambda value: refuse(value, why), covers=lambda cls: True)
    def never(cls: type) -> NoReturn:
        raise Refusal(describe_type(cls), why)


def extends(*bases: type) -> Callable[[type], bool]:
    """`issubclass`, which not every class in an annotation can be asked."""
    return lambda cls: not set(bases).isdisjoint(cls.__mro__)


def adapted_in(*packages: str) -> Callable[[type], bool]:
    """Whether a class is one of these libraries' own, and has an adapter."""
    return lambda cls: package_of(cls) in packages and adapter_of(cls) is not None


def _load_for(cls: type) -> None:
    modules = {f"{base.__module__}." for base in cls.__mro__}
    modules |= {f"{library}." for mark, library in _MARKS.items() if hasattr(cls, mark)}
    for library, ours in LIBRARIES.items():
        if library in sys.modules and any(name.startswith(f"{library}.") for name in modules):
            importlib.import_module(f"aiotensor._codec.adapters.{ours}")


def _find_adapter(cls: type) -> Adapter | None:
    """Our adapter for `cls`: that of its nearest base that has one, if it covers `cls`."""
    _load_for(cls)
    adapter = next((_ADAPTERS[base] for base in cls.__mro__ if base in _ADAPTERS), None)
    return adapter if adapter and adapter.covers(cls) else None


adapter_of: Callable[[type], Adapter | None] = lru_cache(maxsize=1024)(_find_adapter)


def is_value(cls: type) -> bool:
    """Whether the class itself may be sent to a receiver that takes no pickle."""
    _load_for(cls)
    return extends(*VALUE_CLASSES)(cls)


def families_of(classes: Iterable[type]) -> frozenset[Family]:
    """The families that allowing these classes allows."""
    found: set[Family] = set()
    for cls in classes:
        _load_for(cls)
        found.update(each for each in FAMILIES if each.opens(cls))
    return frozenset(found)
