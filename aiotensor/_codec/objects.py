"""Instances of Python classes: dataclasses, named tuples, enums and the like.

An instance is the built-in value that it extends, if any, and its attributes. It is rebuilt
without a constructor: the only code of the class that a message reaches is `__setstate__`.
"""

import dataclasses
import enum
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from aiotensor._codec.arrays import is_cupy_array, pack_cupy
from aiotensor._codec.names import ALWAYS_ALLOWED, build_class, pack_class
from aiotensor._codec.plain import build_attributes, pack_attributes
from aiotensor._codec.walk import OR_TRUST, Reader, Writer, a, builds, name_of, packs
from aiotensor._codec.wire import MEMBER, OBJECT, Node, Refusal

# For each base that can be extended: the type of its contents, and how they are copied out.
_BASES: dict[type, tuple[type, Callable[[Any], Any]]] = {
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
_IMMUTABLE = (tuple, frozenset, str, bytes, int, float)
_FACTORIES: dict[str | None, Any] = {None: None} | {
    cls.__name__: cls for cls in (bool, int, float, str, list, tuple, dict, set)
}

_HEAP_TYPE, _IMMUTABLE_TYPE, _NO_INSTANCES = 1 << 9, 1 << 8, 1 << 7


def _is_native(cls: type) -> bool:
    """Whether a class is compiled code, whose instances may hold state that Python can't see."""
    flags = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANCES)
    return flags != _HEAP_TYPE or isinstance(vars(cls).get("__new__"), BuiltinFunctionType)


class _Plan:
    """What is known about a class before any instance is seen."""

    def __init__(self, cls: Any) -> None:
        natives = [base for base in cls.__mro__ if _is_native(base)]
        if cls is object or not all(base in _BASES for base in natives):
            raise Refusal(a(cls), f"it is not data; send what describes it, {OR_TRUST}")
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
        record = is_dataclass or self.length is not None
        self.prefers_pickle = name_of(cls) not in ALWAYS_ALLOWED and (reduces or not record)


_plan: Callable[[Any], _Plan] = lru_cache(maxsize=1024)(_Plan)


@packs(object, subclasses=True)
def _pack(writer: Writer, value: Any, depth: int) -> Node:
    cls = type(value)
    if is_cupy_array(value):
        return pack_cupy(writer, value, depth)
    plan = _plan(cls)
    if plan.prefers_pickle and writer.codec.trusted and name_of(cls) not in writer.codec.allowed:
        raise Refusal(a(cls), "it is for pickle")
    return writer.shared(value, _new, depth) if plan.shared else _new(writer, value, depth)


def _new(writer: Writer, value: Any, depth: int) -> Node:
    cls = type(value)
    plan = _plan(cls)
    setting = value.maxlen if plan.base is deque else None
    if plan.base is defaultdict:
        setting = getattr(value.default_factory, "__name__", None)
        if _FACTORIES.get(setting) is not value.default_factory:
            raise Refusal(a(cls), f"its factory is not a built-in type; send a dict, {OR_TRUST}")
    name = pack_class(writer, cls)
    contents = writer.pack(_BASES[plan.base][1](value), depth + 1)
    try:
        state: Any = plan.getstate(value)
    except Exception as error:
        raise Refusal(a(cls), f"its __getstate__ raised {error!r}") from error
    if plan.setstate is not None and state is not None:
        state = [writer.pack(state, depth)]
    else:
        if type(state) is tuple:
            state = (state[0] or {}) | state[1]
        state = pack_attributes(writer, state or {}, depth)
    return [name, plan.shared, setting, contents, state, OBJECT]


@builds(OBJECT)
def _build(reader: Reader, node: Node, depth: int) -> Any:
    name, shared, setting, contents, state = node
    cls = build_class(reader, name)
    plan = _plan(cls)
    base = plan.base
    contents = reader.fresh(contents, depth + 1, _BASES[base][0])
    if issubclass(cls, enum.Enum) or (shared and not plan.shared):
        raise _differs(cls, "it is another kind of class")
    if plan.length is not None and len(contents) != plan.length:
        raise _differs(cls, f"it has {len(contents)} fields, not {plan.length}")
    value = base.__new__(cls, contents) if base in _IMMUTABLE else base.__new__(cls)
    if base is deque:
        deque.__init__(value, contents, setting)
    elif base is defaultdict:
        defaultdict.__init__(value, _FACTORIES[setting], contents)
    elif base is OrderedDict:
        for key, item in contents.items():
            OrderedDict.__setitem__(value, key, item)
    elif base in (list, dict, set):
        base.__init__(value, contents)
    if type(state) is not list:
        _fill(value, plan, build_attributes(reader, state, depth))
    elif plan.setstate is None:
        raise _differs(cls, "it has a __setstate__")
    else:
        plan.setstate(value, reader.build(state[0], depth))
    if shared:
        reader.made.append(value)
    return value


def _fill(value: Any, plan: _Plan, attributes: dict[str, Any]) -> None:
    cls = type(value)
    if plan.getstate is object.__getstate__ and not plan.field_names <= attributes.keys():
        for field in plan.fields:
            if field.init and field.name not in attributes:
                if field.default_factory is not dataclasses.MISSING:
                    attributes[field.name] = field.default_factory()
                elif field.name in plan.slots and field.default is not dataclasses.MISSING:
                    attributes[field.name] = field.default
                elif field.name in plan.slots or not hasattr(cls, field.name):
                    raise _differs(cls, f"it has no field {field.name!r}")
    for name, member in plan.slots.items():
        if name in attributes:
            member.__set__(value, attributes.pop(name))
    if attributes:
        if not cls.__dictoffset__:
            raise _differs(cls, f"it has the attribute {next(iter(attributes))!r:.60}")
        object.__getattribute__(value, "__dict__").update(attributes)


def _differs(cls: type, how: str) -> Refusal:
    return Refusal(a(cls), f"the sender's class differs ({how}); use one version on both ends")


def _pack_member(writer: Writer, member: enum.Enum, depth: int) -> Node:
    key = member.value if isinstance(member, enum.Flag) else member.name
    return [pack_class(writer, type(member)), writer.pack(key, 0), MEMBER]


packs(enum.Enum, subclasses=True)(_pack_member)


@builds(MEMBER)
def _build_member(reader: Reader, node: Node, depth: int) -> Any:
    name, key = node
    cls = build_class(reader, name, enum.Enum)
    if issubclass(cls, enum.Flag):
        return cls(reader.fresh(key, 0, int))
    if (key := reader.fresh(key, 0, str)) not in cls.__members__:
        raise _differs(cls, f"it has the member {key!r:.60}")
    return cls.__members__[key]
