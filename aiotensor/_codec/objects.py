"""Instances of classes, the members of enums, and the value types that every receiver builds.

An instance is its class's name, the built-in value that it extends, and its state. The receiver
calls no constructor, so a message can run no code but an allowed class's `__setstate__`.
"""

import datetime as dt
import enum
from collections import defaultdict
from collections.abc import Callable
from decimal import Decimal
from operator import attrgetter
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID, SafeUUID
from zoneinfo import ZoneInfo

import numpy as np
import torch

from aiotensor._codec import columns  # noqa: F401  (it fills the dispatch tables)
from aiotensor._codec.adapted import pack_adapted
from aiotensor._codec.adapters.table import POINTER, adapter_of
from aiotensor._codec.arrays import is_cupy_array, pack_cupy
from aiotensor._codec.classes import build_class, pack_class
from aiotensor._codec.containers import build_attributes, pack_attributes
from aiotensor._codec.core import (
    OR_TRUST,
    SMALL,
    Reader,
    TooDeep,
    Writer,
    builds,
    describe,
    describe_type,
    name_of,
    packs,
)
from aiotensor._codec.plans import (
    BASES,
    IMMUTABLE,
    ClassPlan,
    attributes_in,
    check_reduce,
    contents_of,
    differs,
    fill,
    new_instance,
    plan_of,
    set_contents,
    set_state,
)
from aiotensor._codec.wire import MEMBER, OBJECT, Node, Refusal
from aiotensor._internals.serialization import is_native

_FACTORIES: dict[str | None, Any] = {None: None} | {
    cls.__name__: cls for cls in (bool, int, float, str, list, tuple, dict, set)
}


@packs(object, subclasses=True)
def _pack(writer: Writer, value: Any, depth: int) -> Node:
    cls = type(value)
    if is_cupy_array(value):
        return pack_cupy(writer, value, depth)
    if adapter_of(cls):
        return pack_adapted(writer, value, depth)
    plan = plan_of(cls)
    if writer.codec.trusted:
        # The allowed classes travel as attributes, for a receiver that takes no pickle.
        unknown = plan.prefers_pickle and name_of(cls) not in writer.codec.allowed
        # Only pickle keeps one object for a key and for its other mentions.
        if unknown or (writer.in_key and plan.mutable and not plan.shared):
            raise Refusal(describe_type(cls), "it is for pickle")
    try:
        if plan.shared:
            return writer.shared(value, _new, depth)
        # One that can change is numbered however small it is, so that it arrives shared.
        return writer.immutable(value, _new, depth, SMALL + 1 if plan.mutable else 1)
    except TooDeep:
        if writer.codec.trusted and plan.prefers_pickle:  # As it would be, had it no annotation.
            raise Refusal(describe_type(cls), "it is for pickle") from None
        raise


def _new(writer: Writer, value: Any, depth: int) -> Node:
    cls = type(value)
    plan = plan_of(cls)
    if plan.has_reduce:
        refuse_custom_reduce(writer, value, plan)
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


def refuse_custom_reduce(writer: Writer, value: Any, plan: ClassPlan) -> None:
    """Refuse, unless the attributes of `value` will do in place of its class's `__reduce__`."""
    if writer.codec.trusted:
        raise Refusal(describe_type(type(value)), "it is for pickle")
    writer.ran_code = True
    check_reduce(value, plan)


def pack_state(writer: Writer, value: Any, plan: ClassPlan, depth: int) -> Node:
    """A map of attributes, or a list of the one argument of `__setstate__`."""
    if writer.before_objects:
        writer.meet_object()
    if plan.getstate is not object.__getstate__:
        writer.ran_code = True
    try:
        state: Any = plan.getstate(value)
    except Exception as error:
        raise Refusal(describe_type(type(value)), f"its __getstate__ raised {error!r}") from error
    if plan.setstate is not None and state is not None:
        return [writer.pack(state, depth)]
    node = pack_attributes(writer, attributes_in(state), depth)
    writer.weight += len(node)
    return node


def build_state(reader: Reader, value: Any, plan: ClassPlan, node: Node, depth: int) -> None:
    if type(node) is not list:
        fill(value, plan, build_attributes(reader, node, depth))
    elif plan.setstate is None:
        raise differs(type(value), "it has a __setstate__")
    else:
        state = reader.build(node[0], depth)
        # It is likely to be copied, though it may be a reference, or a range of any length.
        if type(state) in (dict, list, tuple, range) and not reader.codec.trusted:
            reader.spend(POINTER * len(state), type(value))
        plan.setstate(value, state)


def reduce_container(value: Any) -> Any:
    """How a subclass of a built-in value is pickled, so that it arrives as it does without pickle.

    The standard reductions call constructors and `__setitem__`, and some forget the attributes.
    """
    cls = type(value)
    if is_native(cls) or isinstance(value, enum.Enum):
        return NotImplemented
    try:
        plan = plan_of(cls)
    except Refusal:
        return NotImplemented
    if plan.has_reduce:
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
    if contents is not None or base is not object:
        contents = reader.fresh(contents, depth + 1, BASES[base][0])
    if plan.is_enum or (shared and not plan.shared):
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


# The value types of Python, torch and NumPy that every receiver builds


def _add(cls: Any, form: type, to_plain: Callable[[Any], Any], make: Any = None) -> None:
    describe(cls, to_plain, make or cls, name_of(cls), form)


def _add_record(cls: Any, *fields: str, make: Any = None) -> None:
    """A class whose constructor takes these attributes, in order."""
    to_plain = attrgetter(*fields) if fields else lambda _: ()
    _add(cls, tuple, to_plain, lambda plain: (make or cls)(*plain))


def _range(start: int, stop: int, step: int) -> range:
    if step.bit_length() > 4096:  # A range divides by its step, in quadratic time.
        raise ValueError("a range's step has over 4096 bits")
    return range(start, stop, step)


def _zone_key(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise Refusal("a ZoneInfo", "it was read from a file; use ZoneInfo(key)")
    return zone.key


def _folded(cls: Any) -> Callable[..., Any]:
    return lambda *fields: cls(*fields[:-1], fold=fields[-1])


_DATE = "year", "month", "day"
_TIME = "hour", "minute", "second", "microsecond", "tzinfo", "fold"

_add_record(complex, "real", "imag")
_add_record(range, "start", "stop", "step", make=_range)
_add_record(slice, "start", "stop", "step")
_add_record(type(...))
_add_record(dt.date, *_DATE)
_add_record(dt.time, *_TIME, make=_folded(dt.time))
_add_record(dt.datetime, *_DATE, *_TIME, make=_folded(dt.datetime))
_add_record(dt.timedelta, "days", "seconds", "microseconds")
_add(dt.timezone, tuple, lambda zone: zone.__getinitargs__(), lambda plain: dt.timezone(*plain))
_add(ZoneInfo, str, _zone_key)
_add(
    UUID,
    tuple,
    lambda uuid: (uuid.bytes, SafeUUID(uuid.is_safe).value),
    lambda plain: UUID(bytes=plain[0], is_safe=SafeUUID(plain[1])),
)
for _cls in (Decimal, PosixPath, PurePosixPath, PureWindowsPath, torch.device):
    _add(_cls, str, str)

_add(np.str_, str, lambda text: "".join(str.__iter__(text)))
_add(np.bytes_, str, lambda data: bytes.hex(data), lambda text: np.bytes_(bytes.fromhex(text)))
_add(torch.Size, tuple, tuple)

for _kind in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme):
    _constants = {str(value): value for value in vars(torch).values() if type(value) is _kind}
    _add(_kind, str, str, _constants.__getitem__)

for _result in torch.return_types.all_return_types:
    _add(_result, tuple, tuple)
