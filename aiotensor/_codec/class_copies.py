"""Copying a class that the receiver can't import.

cloudpickle makes an empty class and then sets its attributes. That runs `__init_subclass__` and the
metaclass a second time, without the body and the keywords that they expect, although what they did
is already in the attributes and the globals. It also leaves out `__slots__`, the attributes of an
enum's members, how the class is registered as a pytree, and that pydantic's `Model[int]` is to give
it. This mends each.
"""

import enum
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import cloudpickle
import msgspec

from aiotensor._codec.namespace import MAIN, annotations_of
from aiotensor._codec.struct_classes import struct_maker
from aiotensor._internals.attachments import pytree_functions, register_pytree
from aiotensor._internals.generic_models import generic_parts, parametrized


def take_class_apart(cls: type) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call that makes it empty, and what to give to `set_attribute`.

    The entries that are not the class's own attributes are tuples, and so the same at each call.
    """
    annotations_of(cls)  # From Python 3.14 they are among its attributes only once asked for.
    make, args, (attributes, _), *_ = cloudpickle.Pickler(io.BytesIO()).reducer_override(cls)
    for base in cls.__bases__:  # cloudpickle leaves out what a base has too.
        for name in vars(cls).keys() & vars(base).keys() - attributes.keys():
            own = vars(cls)[name]
            if own is vars(base)[name] and (name[0] != "_" or own is None or type(own) is bool):
                attributes[name] = own
    if "_abc_impl" in attributes:
        attributes["_abc_impl"] = tuple(attributes["_abc_impl"])
    if functions := pytree_functions(cls):
        attributes["<pytree>"] = functions
    if issubclass(cls, enum.Enum):
        members = cls.__members__  # With the aliases and the named sets of flags.
        args = *args[:3], {name: member._value_ for name, member in members.items()}, *args[4:]
        attributes = {name: value for name, value in attributes.items() if name not in members}
        attributes["<members>"] = tuple(_member_attributes(cls))
    elif issubclass(cls, msgspec.Struct):
        args = struct_maker(cls), *args[1:]
    elif "__slots__" in vars(cls) and not issubclass(cls, tuple):  # `NamedTuple` adds its own.
        slots = vars(cls)["__slots__"]
        slots = (slots,) if isinstance(slots, str) else tuple(slots)
        args = *args[:3], args[3] | {"__slots__": slots}, *args[4:]
    shell = type(cls), cls.__bases__, make, args
    if generic := generic_parts(cls):
        return (_make_generic, (*generic, shell)), attributes
    return (_make, shell), attributes


def _member_attributes(cls: type[enum.Enum]) -> Iterator[tuple[str, str, Any]]:
    for member_name, member in cls.__members__.items():
        for name, value in vars(member).items():
            if name == "__doc__" or not (name[0] == name[-1] == "_"):
                yield member_name, name, value


def _make(meta: type, bases: tuple[type, ...], make: Callable[..., type], args: Any) -> type:
    hooks = [(cls, name) for cls in meta.__mro__ for name in ("__prepare__", "__new__", "__init__")]
    for cls in {cls for base in bases for cls in base.__mro__}:
        hooks.append((cls, "__init_subclass__"))
        if issubclass(cls, enum.Enum):
            hooks += [(cls, "__new_member__"), (cls, "__init__")]
    with ExitStack() as hidden:
        for cls, name in hooks:
            if cls.__module__ in MAIN and name in vars(cls):
                hidden.callback(type.__setattr__, cls, name, vars(cls)[name])
                type.__delattr__(cls, name)
        return make(*args)


def _make_generic(origin: type, arguments: tuple[Any, ...], shell: tuple[Any, ...]) -> type:
    """Not `origin[arguments]`, which needs classes that may not be filled yet."""
    return parametrized(origin, arguments, lambda: _make(*shell))


def set_attribute(cls: Any, name: str, value: Any) -> None:
    if name == "_abc_impl":
        for subclass in value:
            cls.register(subclass)
    elif name == "<pytree>":
        register_pytree(cls, value)
    elif name == "<members>":
        for member, attribute, each in value:
            vars(cls[member])[attribute] = each
    else:
        setattr(cls, name, value)


def fill_class(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        set_attribute(cls, name, value)
