"""Instances of Python classes: dataclasses, named tuples, enums and the like.

An instance is the built-in value that it extends, if any, and its attributes. It is rebuilt
without a constructor: the only code of the class that a message reaches is `__setstate__`.
"""

import enum
from collections import defaultdict
from typing import Any

from aiotensor._codec.arrays import is_cupy_array, pack_cupy
from aiotensor._codec.names import build_class, pack_class
from aiotensor._codec.plain import build_attributes, pack_attributes
from aiotensor._codec.plans import (
    BASES,
    IMMUTABLE,
    Plan,
    attributes_in,
    contents_of,
    differs,
    fill,
    is_native,
    new_instance,
    plan_of,
    set_contents,
    set_state,
)
from aiotensor._codec.recipes import check_recipe
from aiotensor._codec.walk import (
    LIGHT,
    OR_TRUST,
    Reader,
    TooDeep,
    Writer,
    builds,
    describe_type,
    name_of,
    packs,
)
from aiotensor._codec.wire import MEMBER, OBJECT, Node, Refusal

_FACTORIES: dict[str | None, Any] = {None: None} | {
    cls.__name__: cls for cls in (bool, int, float, str, list, tuple, dict, set)
}


@packs(object, subclasses=True)
def _pack(writer: Writer, value: Any, depth: int) -> Node:
    cls = type(value)
    if is_cupy_array(value):
        return pack_cupy(writer, value, depth)
    plan = plan_of(cls)
    if writer.codec.trusted:
        # The annotated classes are spelled out, for a receiver that takes no pickle.
        unknown = plan.prefers_pickle and name_of(cls) not in writer.codec.allowed
        # Only pickle keeps one object for a key and for its other mentions.
        if unknown or (writer.in_key and plan.mutable and not plan.shared):
            raise Refusal(describe_type(cls), "it is for pickle")
    try:
        if plan.shared:
            return writer.shared(value, _new, depth)
        # One that can change is numbered however small it is, so that it arrives shared.
        return writer.immutable(value, _new, depth, LIGHT + 1 if plan.mutable else 1)
    except TooDeep:
        if writer.codec.trusted and plan.prefers_pickle:  # As it would be, had it no annotation.
            raise Refusal(describe_type(cls), "it is for pickle") from None
        raise


def _new(writer: Writer, value: Any, depth: int) -> Node:
    cls = type(value)
    plan = plan_of(cls)
    if plan.has_recipe:
        honor_recipe(writer, value, plan)
    contents = setting = None
    name = pack_class(writer, cls)
    if plan.base is not object:
        contents, setting = contents_of(value, plan)
        if plan.base is defaultdict:
            factory, setting = setting, getattr(setting, "__name__", None)
            if _FACTORIES.get(setting) is not factory:
                why = f"its factory is not a built-in type; send a dict, {OR_TRUST}"
                raise Refusal(describe_type(cls), why)
        writer.copied(contents)
        contents = writer.pack(contents, depth + 1)
    return [name, plan.shared, setting, contents, pack_state(writer, value, plan, depth), OBJECT]


def honor_recipe(writer: Writer, value: Any, plan: Plan) -> None:
    """Refuse, unless the attributes of `value` will do in place of its class's recipe."""
    if writer.codec.trusted:
        raise Refusal(describe_type(type(value)), "it is for pickle")
    check_recipe(value, plan)


def pack_state(writer: Writer, value: Any, plan: Plan, depth: int) -> Node:
    """A map of attributes, or a list of the one argument of `__setstate__`."""
    try:
        state: Any = plan.getstate(value)
    except Exception as error:
        raise Refusal(describe_type(type(value)), f"its __getstate__ raised {error!r}") from error
    if plan.setstate is not None and state is not None:
        return [writer.pack(state, depth)]
    node = pack_attributes(writer, attributes_in(state), depth)
    writer.weight += len(node)
    return node


def build_state(reader: Reader, value: Any, plan: Plan, node: Node, depth: int) -> None:
    if type(node) is not list:
        fill(value, plan, build_attributes(reader, node, depth))
    elif plan.setstate is None:
        raise differs(type(value), "it has a __setstate__")
    else:
        plan.setstate(value, reader.build(node[0], depth))


def reduce_container(value: Any) -> Any:
    """How a subclass of a built-in value is pickled, so that it arrives as it does without pickle.

    The standard recipes call constructors and `__setitem__`, and some forget the attributes.
    """
    cls = type(value)
    if is_native(cls) or isinstance(value, enum.Enum):
        return NotImplemented
    try:
        plan = plan_of(cls)
    except Refusal:
        return NotImplemented
    if plan.has_recipe:
        return NotImplemented
    base, contents, state = plan.base, contents_of(value, plan), value.__getstate__()
    if base in IMMUTABLE:
        return new_instance, (cls, base, *contents), state, None, None, set_state
    # Filled afterwards, as it may hold itself.
    return new_instance, (cls, base), ((base, *contents), state), None, None, _fill_container


def _fill_container(value: Any, parts: tuple[tuple[Any, ...], Any]) -> None:
    contents, state = parts
    set_contents(value, *contents)
    if state is not None:
        set_state(value, state)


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
    setting = _FACTORIES[setting] if base is defaultdict else setting
    value = new_instance(cls, base, contents, setting)
    build_state(reader, value, plan, state, depth)
    if shared:
        reader.made.append(value)
    return value


def _pack_member(writer: Writer, member: enum.Enum, depth: int) -> Node:
    key: Any = member._value_ if isinstance(member, enum.Flag) else member._name_
    if not isinstance(member, enum.Flag) and type(member).__members__.get(key) is not member:
        raise Refusal(
            describe_type(type(member)), f"it is not a listed member; send its value, {OR_TRUST}"
        )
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
