"""Pickling the functions and classes of `__main__` (the script) for a peer that may run it too.

A function that is pickled by value brings copies of its globals, so it would neither see nor change
the receiver's. So what a `def` or `class` statement of the script has named travels as that name
and a fingerprint of its code, and the receiver uses its own definition if the two match.

    between the ranks of a job (`in_job`)
        All run the same script, so a missing or different definition is an error. Lambdas and
        nested functions travel by value, but use the receiver's globals.
    to any other trusted peer (`to_any_peer`, for functions only)
        It may run another program, so a copy travels too, for when it has no match. The copy
        brings copies of its globals, and is refused if it assigns to them.

Both take `reduced`, what cloudpickle's `reducer_override` gave for the value (`NotImplemented` for
ordinary pickling), and return what to use in its place.

A pool's workers don't run the script, so `_pool.pickling` sends them its code and its globals.
"""

import dis
import functools
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from aiotensor._codec.namespace import MAIN, codes_in, is_scripts, look_up, namespace
from aiotensor._codec.reducers import reduce_code, reduce_special
from aiotensor._internals.operators import CustomOpDef, reduce_by_name


def in_job(value: Any, reduced: Any) -> Any:
    """Send the script's code with none of its globals. The `Codec.reducer` between ranks."""
    if type(value) is CustomOpDef:
        return reduce_by_name(value)
    may_be_scripts = value.__module__ in MAIN if isinstance(value, type) else callable(value)
    if may_be_scripts and (place := _place_of(value)) is not None:
        return _own, (*place, _fingerprint(value))
    return reduce_code(value, reduced)


def to_any_peer(value: Any, reduced: Any) -> Any:
    """Send a script's function both by name and by value. For a codec with no `reducer`."""
    if type(value) is CustomOpDef:
        return reduce_by_name(value)
    if isinstance(value, type) or (type(value) is FunctionType and reduced is NotImplemented):
        return reduced
    if not is_scripts(value):
        return reduce_special(value) or reduced
    # `make(*args)` builds a bare function; `fill(function, state)` adds its globals and the rest.
    make, args, state, _, _, fill = reduced
    own = (*place, _fingerprint(value)) if (place := _place_of(value)) else None
    return _own_or_copy, (own, make, args), (fill, state), None, None, _fill_copy


def _own_or_copy(own: tuple[str, int, bytes] | None, make: Any, args: tuple[Any, ...]) -> Any:
    """At the receiver: its own function if that matches, or else a bare copy for `_fill_copy`."""
    with suppress(LookupError):
        if own is not None:
            return _own(*own)
    function = make(*args)
    function.__globals__["__name__"] = "<sent>"  # So `is_scripts` is false of the copy.
    for step in (s for code in codes_in(function.__code__) for s in dis.get_instructions(code)):
        if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            raise RuntimeError(
                f"{function.__code__.co_qualname} assigns to the global {step.argval!r}, which is "
                "only a copy here: define the function in the receiver, or use a remote object"
            )
    return function


def _fill_copy(function: FunctionType, state: tuple[Any, Any]) -> None:
    """Fill in a copy only: the sender's globals must not overwrite the receiver's own."""
    if function.__globals__ is not namespace():
        fill, rest = state
        fill(function, rest)


def _layers(value: Any) -> list[Any]:
    """`value`, and then what its decorators hold, whether or not they use `functools.wraps`."""
    layers = [value]
    for layer in layers:
        inside = []
        if isinstance(layer, type):
            continue
        if "__wrapped__" in getattr(layer, "__dict__", ()):
            inside = [layer.__wrapped__]
        elif isinstance(layer, staticmethod | classmethod):
            inside = [layer.__func__]
        elif isinstance(layer, functools.partial):
            inside = [layer.func, *layer.args]
        elif isinstance(layer, FunctionType):
            for cell in layer.__closure__ or ():
                with suppress(ValueError):  # It is empty.
                    inside.append(cell.cell_contents)
        elif type(layer).__module__ in MAIN:
            inside = list(getattr(layer, "__dict__", {}).values())
        layers += [f for f in inside if callable(f) and not any(f is seen for seen in layers)]
    return layers


def _place_of(value: Any) -> tuple[str, int] | None:
    """Where the script has `value`: (name, depth), for `_layers(look_up(name))[depth]`.

    None if no name leads to it, as when its qualified name has `<lambda>` or `<locals>` in it.
    """
    for layer in _layers(value):
        if is_scripts(layer) or (isinstance(layer, type) and layer.__module__ in MAIN):
            name = layer.__qualname__
            if "<" not in name and (named := look_up(name)) is not None:
                for depth, other in enumerate(_layers(named)):
                    if other is value:
                        return name, depth
    if isinstance(value, type):  # Made by a call, such as `namedtuple`, under another name.
        names = [name for name, other in namespace().copy().items() if other is value]
        return (names[0], 0) if names and "<" not in value.__qualname__ else None
    return None


def _fingerprint(value: Any) -> bytes:
    """A hash of the bytecode. It ignores line numbers, defaults, and closed-over or global data."""
    return hashlib.sha256(b"".join(map(_digest, _codes(value)))).digest()[:8]


def _codes(value: Any) -> Iterator[CodeType]:
    """The script's code in `value`: that of its layers, and of a class's methods and getters."""
    for layer in _layers(value):
        if is_scripts(layer):
            yield layer.__code__
        elif isinstance(layer, type):
            for cls in layer.__mro__:
                members = vars(cls) if cls.__module__ in MAIN else {}
                for name in sorted(members):
                    member = members[name]
                    member = member.fget if isinstance(member, property) else member
                    if hasattr(type(member), "__get__"):
                        yield from (f.__code__ for f in _layers(member) if is_scripts(f))


@functools.lru_cache(maxsize=4096)
def _digest(code: CodeType) -> bytes:
    parts: object
    if "__firstlineno__" in code.co_names:
        # From Python 3.13 a class's body stores its line number: as a constant, which moves the
        # others, or from 3.14 as an operand.
        steps = [step for step in dis.get_instructions(code) if step.opcode != dis.EXTENDED_ARG]
        parts = [
            (step.opname, _stable(step.argval))
            for step, following in pairwise(steps)
            if following.argval != "__firstlineno__"
        ]
    else:
        constants = [_stable(constant) for constant in code.co_consts]
        parts = code.co_code, constants, code.co_names, code.co_varnames, code.co_exceptiontable
    return hashlib.sha256(repr(parts).encode()).digest()


def _stable(constant: object) -> object:
    """A constant in a form whose `repr` is the same in every process. A set's order is not."""
    if type(constant) is CodeType:
        return _digest(constant)
    return sorted(map(repr, constant)) if type(constant) is frozenset else constant


def _own(name: str, depth: int, fingerprint: bytes) -> Any:
    """At the receiver: its own definition at a place from `_place_of`, if it is the same code."""
    if (named := look_up(name)) is None:
        raise LookupError(
            f"the script of the rank that receives {name!r} has not defined it: "
            "define it on every rank, before join"
        )
    layers = _layers(named)
    if depth >= len(layers) or _fingerprint(layers[depth]) != fingerprint:
        raise LookupError(
            f"the script of the rank that receives {name!r} defines it differently: "
            "use one definition on every rank, or expose it there and call it by its name"
        )
    return layers[depth]
