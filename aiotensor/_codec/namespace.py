"""The globals of this process's script or notebook, and which of them its code uses.

Another process can't import `__main__`, so its code can't be pickled by name. Jobs (`own_code`)
and pools (`_pool.pickling`) each solve that in their own way, and share these tools.
"""

import builtins
import dis
import functools
import importlib
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeGuard

import cloudpickle

from aiotensor._internals.bytecode import MARK

MAIN = ("__main__", "__mp_main__")
"""A child of `multiprocessing` runs the script again, under the second name."""

CACHED = type(functools.cache(len))

_GLOBAL_OPS = {
    "LOAD_GLOBAL",
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "LOAD_NAME",
    "LOAD_FROM_DICT_OR_GLOBALS",
}


def namespace() -> dict[str, Any]:
    """The globals of the script's functions."""
    names = vars(sys.modules["__main__"])
    if names["__name__"] == "__mp_main__":  # That module has only a copy of them.
        return next((fn.__globals__ for fn in list(names.values()) if is_scripts(fn)), names)
    return names


def is_scripts(value: object) -> TypeGuard[FunctionType]:
    """Whether `value` is a function whose globals are the script's."""
    return type(value) is FunctionType and value.__globals__.get("__name__") in MAIN


def look_up(qualname: str) -> Any:
    """What the script has under a dotted name, or None."""
    first, *rest = qualname.split(".")
    found = namespace().get(first)
    for name in rest:
        found = vars(found).get(name) if isinstance(found, type) else None
        if isinstance(found, staticmethod | classmethod):
            found = found.__func__
    return found


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and classes defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=4096)
def globals_used(code: CodeType) -> tuple[str, ...]:
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    names = dict.fromkeys(step.argval for step in steps if step.opname in _GLOBAL_OPS)
    return tuple(name for name in names if not name.startswith(MARK))


def submodules_used(function: FunctionType) -> list[str]:
    """Those that it may reach as attributes, as in `concurrent.futures`, so must be imported."""
    values = [function.__globals__.get(name) for name in globals_used(function.__code__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            values.append(cell.cell_contents)
    names = {name for code in codes_in(function.__code__) for name in code.co_names}
    found = [value.__name__ for value in values if isinstance(value, ModuleType)]
    packages = len(found)
    for package in found:
        found += [module for name in names if (module := f"{package}.{name}") in sys.modules]
    return found[packages:]


def annotations_of(owner: FunctionType | type) -> dict[str, Any]:
    """From Python 3.14 they are evaluated now. If one names something undefined, all are text."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        try:
            return inspect.get_annotations(owner)
        except Exception:
            return inspect.get_annotations(owner, format=Format.STRING)
    hints = vars(owner).get("__annotations__") if isinstance(owner, type) else owner.__annotations__
    return hints if type(hints) is dict else {}


def names_in_annotations(owner: FunctionType | type) -> list[str]:
    """The script's types and modules that quoted annotations name, for `get_type_hints` to find."""
    pending, words = list(annotations_of(owner).values()), []
    for hint in pending:
        if isinstance(text := getattr(hint, "__forward_arg__", hint), str):
            words += re.findall(r"(?<![.\w])\w+", text)
        elif not isinstance(hint, type):
            pending += hint if type(hint) is list else typing.get_args(hint)
    names = namespace()
    return [word for word in words if word in names and _is_hint(names[word])]


def _is_hint(value: object) -> bool:
    return isinstance(value, type | ModuleType) or (
        type(value).__module__ in ("typing", "typing_extensions") or bool(typing.get_args(value))
    )


def home_of(function: FunctionType) -> str | None:
    """The module whose globals a function has, if a receiver has that module too.

    A decorator's wrapper, or a lambda, can't be imported. But it must see the receiver's state of
    its module, as the functions beside it do, and not copies of the sender's.
    """
    return "__main__" if is_scripts(function) else module_with(function.__globals__)


def module_with(names: object) -> str | None:
    """The module whose globals are `names`, if a receiver has that module too."""
    if type(names) is not dict or type(name := names.get("__name__")) is not str:
        return None
    if name in MAIN:
        return "__main__" if names is namespace() else None
    if not names.get("__spec__") or getattr(sys.modules.get(name), "__dict__", None) is not names:
        return None
    by_value = cloudpickle.list_registry_pickle_by_value()
    return None if any(f"{name}.".startswith(f"{each}.") for each in by_value) else name


def globals_of(home: str) -> dict[str, Any]:
    """At a receiver: the globals that `home_of` named."""
    if home != "__main__":
        return vars(importlib.import_module(home))
    namespace().setdefault("__builtins__", vars(builtins))  # As `exec` does; Dynamo reads it.
    return namespace()


class Call:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced
