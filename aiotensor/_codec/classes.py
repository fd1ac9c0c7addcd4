"""How a message names a class, how the receiver finds it, and which classes are allowed.

Importing a name that a peer chose would run code. So an untrusted receiver only looks names up
among the classes that it allows, and their libraries' families. It imports nothing, but for the
few modules that such a family lists.
"""

import enum
import functools
import importlib
import inspect
import sys
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import tzinfo
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from aiotensor import _errors
from aiotensor._codec.adapters.table import LIBRARIES, REGISTERED, adapter_of, package_of
from aiotensor._codec.core import HANDLES, Reader, Writer, describe_type, name_of
from aiotensor._codec.wire import Node, Refusal, printable

_MAIN = "__main__."

ALWAYS_ALLOWED = {
    name_of(cls): cls
    for cls in (
        OrderedDict,
        Counter,
        defaultdict,
        deque,
        SimpleNamespace,
        torch.nn.Parameter,
        torch.nn.UninitializedParameter,
        torch.nn.UninitializedBuffer,
        *(cls for cls in vars(_errors).values() if isinstance(cls, type)),
    )
}


def _loaded(module: str, qualname: str) -> type | None:
    """A class of a module that is already imported. No `__getattr__` runs."""
    found: Any = sys.modules.get(module)
    for step in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found if isinstance(found, type) else None


def is_importable(cls: type) -> bool:
    """Whether any process with the same packages finds `cls` by its name."""
    main = cls.__module__ in ("__main__", "__mp_main__")
    return not main and _loaded(cls.__module__, cls.__qualname__) is cls


def pack_class(writer: Writer, cls: type) -> Node:
    """A name. Between trusted peers, a class that can't be imported brings its definition."""
    if writer.codec.trusted and not is_importable(cls):
        return writer.pack(cls, 0)
    return name_of(cls)


def find_class(reader: Reader, name: str) -> type | None:
    """The class called `name`, if this receiver may build it."""
    allowed = reader.codec.allowed
    cls = allowed.get(name) or ALWAYS_ALLOWED.get(name)
    if cls is not None or len(name) > 1000:
        return cls
    if REGISTERED:
        allowed = allowed | {name_of(each): each for each in REGISTERED.copy()}
        if name in allowed:
            return allowed[name]
    steps = name.split(".")
    splits = [(".".join(steps[:n]), ".".join(steps[n:])) for n in range(len(steps) - 1, 0, -1)]
    for module, qualname in splits:
        if reader.codec.trusted and module not in sys.modules:
            with suppress(ImportError):
                importlib.import_module(module)
        cls = _loaded(module, qualname)
        if cls and (reader.codec.trusted or _is_harmless(cls, steps[0])):
            return cls
        for family in reader.codec.families:
            if family.load and module not in sys.modules:
                family.load(module)
            if (cls := _loaded(module, qualname)) and family.members(cls):
                return cls
    # A script is `__main__` to itself, and has its file's name to whoever imports it.
    if name.startswith(_MAIN):
        same = {c for c in allowed.values() if c.__qualname__ == name.removeprefix(_MAIN)}
    else:
        same = {allowed[_MAIN + qualname] for _, qualname in splits if _MAIN + qualname in allowed}
    return same.pop() if len(same) == 1 else None


def _is_harmless(cls: type, package: str) -> bool:
    """Whether a loaded class needs no allowing: a standard exception, or part of a value that
    always travels, as a dtype's scalar type is, and the zone that pydantic gives a `datetime`.
    """
    standard = package in ("builtins", "torch") and issubclass(cls, BaseException)
    zone = issubclass(cls, tzinfo) and adapter_of(cls) is not None
    return standard or zone or issubclass(cls, np.generic)


def how_to_allow(name: str) -> str:
    outer, bracket, arguments = name.partition("[")
    short = outer.rpartition(".")[2] + bracket + arguments
    return f"give it allow=[{short}], or name the type in the function's annotations"


def build_class(reader: Reader, node: Node, base: type = object, adapted: bool = False) -> Any:
    """The subclass of `base` that `node` names. One with an adapter is built in no other way."""
    cls = find_class(reader, node) if type(node) is str else reader.build(node, 0)
    if cls is None and type(node) is str:
        name = printable(node[:200]).replace("\n", "\\n")
        raise Refusal(
            f"an object of type {name}",
            "the receiver can't import that type"
            if reader.codec.trusted
            else f"the receiver does not allow that type; {how_to_allow(name)}",
        )
    if not isinstance(cls, type) or not issubclass(cls, base):
        raise ValueError(f"a subclass of {base.__name__} is missing")
    if not (adapted or reader.codec.trusted) and (cls in REGISTERED or adapter_of(cls)):
        raise Refusal(
            describe_type(cls),
            "it came as attributes, but the receiver has an adapter; if that is from at.register, "
            "call it on both ends",
        )
    return cls


# The classes that annotations mention, and those that theirs mention in turn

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
            # A `RemoteObject[Model]` brings no `Model` with it.
            if origin not in HANDLES and origin is not typing.ClassVar:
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
    # attrs and pydantic know types that no annotation of the class holds, as in `Page[Item]`.
    yield from (field.type for field in getattr(cls, "__attrs_attrs__", ()))
    yield from (field.annotation for field in getattr(cls, "__pydantic_fields__", {}).values())
    yield getattr(cls, "__pydantic_generic_metadata__", {}).get("origin")
    for base in filter(_may_be_data, cls.__mro__):
        if adapter_of(base) and package_of(base) in LIBRARIES and not is_dataclass(base):
            continue  # Its annotations are of its inner workings, which don't travel.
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
