"""The globals of this process's script or notebook, and which of them its code uses.

Another process can't import `__main__`, so its code can't be pickled by name. Jobs (`own_code`)
and pools (`_pool.pickling`) each solve that in their own way, and share these tools.
"""

import dis
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeGuard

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


def reduce_cached(function: Any) -> tuple[Any, ...]:
    """`functools.cache` pickles only by name."""
    return _cache, (function.__wrapped__, function.cache_parameters())


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Globals:
    """Unpickles as the receiver's namespace."""

    def __reduce__(self) -> tuple[Any, ...]:
        return namespace, ()


def with_receivers_globals(reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """cloudpickle's form of a script's function, with no copy of the globals that it uses."""
    make, (code, _, *rest), (attributes, slots), *_, fill = reduced
    state = attributes, slots | {"__globals__": {}}
    return make, (code, _Globals(), *rest), state, None, None, fill
