"""Instances of Python classes: dataclasses, named tuples, enums and the like.

An instance is the built-in value that it extends, if any, and its attributes. It is rebuilt
without a constructor: the only code of the class that a message reaches is `__setstate__`.
"""

import enum
from collections import OrderedDict, defaultdict, deque
from typing import Any

from aiotensor._codec.arrays import is_cupy_array, pack_cupy
from aiotensor._codec.names import build_class, pack_class
from aiotensor._codec.plain import build_attributes, pack_attributes
from aiotensor._codec.plans import BASES, differs, fill, plan_of
from aiotensor._codec.walk import OR_TRUST, Reader, Writer, a, builds, name_of, packs
from aiotensor._codec.wire import MEMBER, OBJECT, Node, Refusal

_IMMUTABLE = (tuple, frozenset, str, bytes, int, float)
_FACTORIES: dict[str | None, Any] = {None: None} | {
    cls.__name__: cls for cls in (bool, int, float, str, list, tuple, dict, set)
}


@packs(object, subclasses=True)
def _pack(writer: Writer, value: Any, depth: int) -> Node:
    cls = type(value)
    if is_cupy_array(value):
        return pack_cupy(writer, value, depth)
    plan = plan_of(cls)
    if plan.prefers_pickle and writer.codec.trusted and name_of(cls) not in writer.codec.allowed:
        raise Refusal(a(cls), "it is for pickle")
    if plan.shared:
        return writer.shared(value, _new, depth)
    return writer.immutable(value, _new, depth)


def _new(writer: Writer, value: Any, depth: int) -> Node:
    cls = type(value)
    plan = plan_of(cls)
    setting = value.maxlen if plan.base is deque else None
    if plan.base is defaultdict:
        setting = getattr(value.default_factory, "__name__", None)
        if _FACTORIES.get(setting) is not value.default_factory:
            raise Refusal(a(cls), f"its factory is not a built-in type; send a dict, {OR_TRUST}")
    name = pack_class(writer, cls)
    contents = writer.pack(BASES[plan.base][1](value), depth + 1)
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
        writer.weight += len(state)
    return [name, plan.shared, setting, contents, state, OBJECT]


@builds(OBJECT)
def _build(reader: Reader, node: Node, depth: int) -> Any:
    name, shared, setting, contents, state = node
    cls = build_class(reader, name)
    plan = plan_of(cls)
    base = plan.base
    contents = reader.fresh(contents, depth + 1, BASES[base][0])
    if issubclass(cls, enum.Enum) or (shared and not plan.shared):
        raise differs(cls, "it is another kind of class")
    if plan.length is not None and len(contents) != plan.length:
        raise differs(cls, f"it has {len(contents)} fields, not {plan.length}")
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
        fill(value, plan, build_attributes(reader, state, depth))
    elif plan.setstate is None:
        raise differs(cls, "it has a __setstate__")
    else:
        plan.setstate(value, reader.build(state[0], depth))
    if shared:
        reader.made.append(value)
    return value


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
        raise differs(cls, f"it has the member {key!r:.60}")
    return cls.__members__[key]
