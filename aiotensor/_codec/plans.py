"""What a Python class's instances are made of, and how a new one is given its attributes."""

import dataclasses
import enum
from collections import OrderedDict, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, MappingView
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from aiotensor._codec.names import ALWAYS_ALLOWED
from aiotensor._codec.walk import OR_TRUST, a, name_of
from aiotensor._codec.wire import Refusal

# For each base that can be extended: the type of its contents, and how they are copied out.
BASES: dict[type, tuple[type, Callable[[Any], Any]]] = {
    object: (type(None), lambda value: None),
    SimpleNamespace: (type(None), lambda value: None),
    tuple: (tuple, lambda value: tuple(tuple.__iter__(value))),
    list: (list, list.copy),
    deque: (list, lambda value: list(deque.__iter__(value))),
    dict: (dict, lambda value: dict(dict.items(value))),
    defaultdict: (dict, lambda value: dict(dict.items(value))),
    OrderedDict: (dict, lambda value: dict(OrderedDict.items(value))),
    set: (set, lambda value: set(set.__iter__(value))),
    frozenset: (frozenset, lambda value: frozenset(frozenset.__iter__(value))),
    str: (str, str.__str__),
    bytes: (bytes, lambda value: bytes(memoryview(value))),
    int: (int, int.__int__),
    float: (float, float.__float__),
}

_HEAP_TYPE, _IMMUTABLE_TYPE, _NO_INSTANCES = 1 << 9, 1 << 8, 1 << 7


def _is_native(cls: type) -> bool:
    """Whether a class is compiled code, whose instances may hold state that Python can't see."""
    flags = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANCES)
    return flags != _HEAP_TYPE or isinstance(vars(cls).get("__new__"), BuiltinFunctionType)


def _remedy(cls: type) -> str:
    if issubclass(cls, Awaitable):
        return "await it, and send its result"
    if issubclass(cls, Iterator | MappingView):
        return "send a list of its items"
    return f"send what describes it, {OR_TRUST}"


class Plan:
    """What is known about a class before any instance is seen."""

    def __init__(self, cls: Any) -> None:
        natives = [base for base in cls.__mro__ if _is_native(base)]
        if cls is object or not all(base in BASES for base in natives):
            raise Refusal(a(cls), f"it is not data; {_remedy(cls)}")
        self.base: Any = natives[0]
        self.shared = cls.__hash__ in (None, object.__hash__)
        self.slots = {
            name: member
            for base in reversed(cls.__mro__)
            if not _is_native(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType) and member.__objclass__ is base
        }
        # Those that `dataclass` generates go by position, which a changed class would misread.
        setstate = getattr(cls, "__setstate__", None)
        generated = getattr(setstate, "__module__", None) == "dataclasses"
        self.setstate = None if generated else setstate
        self.getstate = object.__getstate__ if generated else cls.__getstate__
        is_dataclass = dataclasses.is_dataclass(cls)
        self.fields = dataclasses.fields(cls) if is_dataclass else ()
        self.field_names = {field.name for field in self.fields}
        self.length = len(cls._fields) if self.base is tuple and hasattr(cls, "_fields") else None
        reduces = any(
            "__reduce__" in vars(base) or "__reduce_ex__" in vars(base)
            for base in cls.__mro__
            if not _is_native(base)
        )
        record = (is_dataclass or self.length is not None) and not issubclass(cls, enum.Enum)
        self.record = record
        self.prefers_pickle = name_of(cls) not in ALWAYS_ALLOWED and (reduces or not record)
        self.tabular = (
            record
            and not (reduces or self.setstate)
            and self.getstate is object.__getstate__
            and self.base in (object, tuple)
            and (self.base is tuple) + bool(self.slots) + bool(cls.__dictoffset__) == 1
        )
        """An instance is its items, its slots or its `__dict__`, and nothing else."""


plan_of: Callable[[Any], Plan] = lru_cache(maxsize=1024)(Plan)


def fill(value: Any, plan: Plan, attributes: dict[str, Any]) -> None:
    cls = type(value)
    if plan.getstate is object.__getstate__ and not plan.field_names <= attributes.keys():
        for field in plan.fields:
            if field.init and field.name not in attributes:
                if field.default_factory is not dataclasses.MISSING:
                    attributes[field.name] = field.default_factory()
                elif field.name in plan.slots and field.default is not dataclasses.MISSING:
                    attributes[field.name] = field.default
                elif field.name in plan.slots or not hasattr(cls, field.name):
                    raise differs(cls, f"it has no field {field.name!r}")
    for name, member in plan.slots.items():
        if name in attributes:
            member.__set__(value, attributes.pop(name))
    if attributes:
        if not cls.__dictoffset__:
            raise differs(cls, f"it has the attribute {next(iter(attributes))!r:.60}")
        object.__getattribute__(value, "__dict__").update(attributes)


def differs(cls: type, how: str) -> Refusal:
    return Refusal(a(cls), f"the sender's class differs ({how}); use one version on both ends")
