"""The classes that annotations mention, and those that theirs mention in turn."""

import enum
import functools
import inspect
import sys
import typing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

_NOT_DATA = {"builtins", "typing", "typing_extensions", "abc", "types", "asyncio", "aiotensor"}


def classes_in(hints: Iterable[Any]) -> set[type]:
    """Every class that a value of these types may be made of."""
    found: set[type] = set()
    seen: dict[int, Any] = {}
    pending = list(hints)
    while pending:
        hint = pending.pop()
        if id(hint) in seen:
            continue
        seen[id(hint)] = hint
        if (origin := typing.get_origin(hint)) is not None:
            pending += [origin, *typing.get_args(hint)]
        elif isinstance(hint, enum.Enum):  # Inside a `Literal`.
            pending.append(type(hint))
        elif isinstance(hint, type):
            if _may_be_data(hint):
                found.add(hint)
                pending += _field_hints(hint)
        elif isinstance(hint, typing.TypeVar):
            pending += [hint.__bound__, *hint.__constraints__]
        elif isinstance(hint, typing.NewType):
            pending.append(hint.__supertype__)
        elif type(hint).__name__ == "TypeAliasType":
            with suppress(NameError):
                pending.append(hint.__value__)
    return found


def _may_be_data(cls: type) -> bool:
    # Before Python 3.12, what `make_dataclass` makes belongs to the module `types`.
    return cls.__module__.partition(".")[0] not in _NOT_DATA or is_dataclass(cls)


def _field_hints(cls: type) -> Iterator[Any]:
    for base in filter(_may_be_data, cls.__mro__):
        scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
        annotations = _annotations(base)
        yield from _resolve(annotations, scope, {base.__name__: base, **_nested(base)})
        for generic in vars(base).get("__orig_bases__", ()):
            yield from typing.get_args(generic)


def _annotations(owner: Any) -> Iterable[Any]:
    if sys.version_info >= (3, 14):
        # They are evaluated only now, and may name what is imported only for type checkers.
        from annotationlib import Format

        return inspect.get_annotations(owner, format=Format.FORWARDREF).values()
    return inspect.get_annotations(owner).values()


def _nested(cls: type) -> dict[str, type]:
    return {name: value for name, value in vars(cls).items() if isinstance(value, type)}


def signature_hints(fn: Any) -> Iterator[Any]:
    """The annotations of a callable."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        yield from signature_hints(fn.func)
        return
    if isinstance(fn, type):
        fn = inspect.getattr_static(fn, "__init__")
    elif callable(fn) and not inspect.isroutine(fn):
        fn = type(fn).__call__
    fn = inspect.unwrap(getattr(fn, "__func__", fn))
    if inspect.isfunction(fn):
        closure = {}
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not assigned yet.
                closure[name] = cell.cell_contents
        yield from _resolve(_annotations(fn), fn.__globals__, closure)


def _resolve(
    annotations: Iterable[Any], scope: dict[str, Any], local: dict[str, Any]
) -> Iterator[Any]:
    """One at a time, so that a name imported only for type checkers hides no other."""
    for annotation in annotations:
        holder = SimpleNamespace(__annotations__={"hint": annotation})
        try:
            yield typing.get_type_hints(holder, scope, local)["hint"]
        except Exception:
            yield annotation
