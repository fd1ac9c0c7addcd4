"""The things in an ordinary script that cloudpickle refuses, or copies into something else.

Some are made by a call that keeps its state in closures or in C++, as `torch.compile` does: the
receiver makes that call again. Others belong to a library, as `dataclasses.MISSING` and the
generator behind `random.random` do, and a copy would be cut off from it: the receiver uses its own.
"""

import contextvars
import functools
import importlib
import io
import sys
import threading
import typing
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

import cloudpickle
import torch

from aiotensor._codec.class_copies import fill_class, take_class_apart
from aiotensor._codec.namespace import CACHED, MAIN, Call, globals_of, home_of
from aiotensor._internals import operators
from aiotensor._internals.compiled import CACHE_ATTRIBUTE, reduce_compiled
from aiotensor._internals.operators import CustomOpDef

Reduced: TypeAlias = tuple[Any, ...]

_RUNTIME = (sys.stdlib_module_names - {"builtins"}) | {"torch", "numpy"}
"""The packages whose globals are the state of a process, and never a script's data."""


def reduce_code(value: Any, reduced: Any) -> Any:
    """Improve on `reduced`, which cloudpickle gave. A function gets its receiver's globals."""
    if not isinstance(value, FunctionType | type):
        return reduce_special(value) or reduced
    if reduced is NotImplemented or len(reduced) == 2:  # It goes by name.
        return reduced
    if isinstance(value, type):
        shell, attributes = take_class_apart(value)
        return *shell, attributes, None, None, fill_class
    if (special := reduce_special(value)) or (home := home_of(value)) is None:
        return special or reduced
    make, (code, _, *rest), (attributes, slots), *_, fill = reduced
    attributes = {name: each for name, each in attributes.items() if name != CACHE_ATTRIBUTE}
    state = attributes, slots | {"__globals__": {}}
    if home != "__main__":  # It imports what it needs.
        state[1]["_cloudpickle_submodules"] = []
    return make, (code, Call(globals_of, home), *rest), state, None, None, fill


def reduce_special(obj: Any) -> Reduced | None:
    """None if cloudpickle will do. Not for a class, nor for a function that can be imported."""
    cls = type(obj)
    if cls is FunctionType:
        if obj.__code__.co_qualname == "singledispatch.<locals>.wrapper":
            registry = tuple(obj.registry.items())
            return functools.singledispatch, (obj.__wrapped__,), registry, None, None, _dispatch
        return reduce_compiled(obj)
    if (reduce := _BY_TYPE.get(cls)) is not None:
        return reduce(obj)
    if cls.__module__ in MAIN:
        return None
    if (path := operators.path_of(obj)) is not None:
        return operators.find, (path,)
    if issubclass(cls, ModuleType) and cls is not ModuleType:  # Such as `torch.backends.cudnn`.
        return (importlib.import_module, (obj.__name__,)) if obj.__name__ in sys.modules else None
    own = reduce_own(obj)
    if own and _is_runtime(own[1][0]) and _is_sentinel(obj):  # An argument keeps its state.
        return own
    return reduce_compiled(obj)


def _dispatch(function: Any, registry: Any) -> None:
    for cls, implementation in registry:
        function.register(cls, implementation)


# A library's own objects


def reduce_own(obj: object) -> Reduced | None:
    """For an object of a module that a script only gives a name, so the receiver uses its own."""
    cls: Any = type(obj)
    if cls.__module__ in MAIN:
        return None
    place = _instances(cls, len(sys.modules) if cls is object else 0).get(id(obj))
    if place is None or getattr(sys.modules.get(place[0]), place[1], None) is not obj:
        return None
    return (_global, place) if _is_runtime(place[0]) or _is_sentinel(obj) else None


def _is_runtime(module: str) -> bool:
    return module.partition(".")[0] in _RUNTIME


def _is_sentinel(obj: object) -> bool:
    return type(obj).__new__ is object.__new__ and object.__getstate__(obj) is None


@functools.lru_cache(maxsize=1024)
def _instances(cls: type, modules: int) -> dict[int, tuple[str, str]]:
    """The globals of this class in its own module, by id. A bare `object` may be in any."""
    homes = list(sys.modules) if modules else [cls.__module__, "numpy.random.mtrand"]
    return {
        id(value): (home, name)
        for home in reversed(homes)  # The first that has it wins: it was imported first.
        if home not in (*MAIN, "builtins") and issubclass(type(sys.modules.get(home)), ModuleType)
        for name, value in object.__getattribute__(sys.modules[home], "__dict__").copy().items()
        if type(value) is cls
    }


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _name_in(module: str | None, obj: object) -> tuple[str, str] | None:
    """Where a module that can be imported has `obj`."""
    if module is None or module in MAIN or module not in sys.modules:
        return None
    names = vars(sys.modules[module]).copy().items()
    return next(((module, name) for name, value in names if value is obj), None)


# What is made again


def _reduce_custom_op(op: Any) -> Reduced:
    place = _name_in(operators.module_of(op), op)
    return operators.reduce_custom_op(op) if place is None else (_global, place)


def _reduce_cached(function: Any) -> Reduced | None:
    """`functools.cache` pickles only by name."""
    found = None if function.__module__ in MAIN else sys.modules.get(function.__module__)
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    if found is function:
        return None
    return _cache, (function.__wrapped__, *function.cache_parameters().values())


def _cache(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def _reduce_code(code: CodeType) -> Reduced:
    """cloudpickle may drop the file's name, which tracebacks, `inspect` and Dynamo go by."""
    return _code, (code.co_filename, *cloudpickle.Pickler.dispatch_table[CodeType](code))


def _code(filename: str, make: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=filename)


def _reduce_variable(variable: contextvars.ContextVar[Any]) -> Reduced:
    try:
        return _variable, (variable.name, contextvars.Context().run(variable.get))
    except LookupError:
        return _variable, (variable.name,)


def _variable(name: str, *default: object) -> contextvars.ContextVar[Any]:
    if default:
        return contextvars.ContextVar(name, default=default[0])
    return contextvars.ContextVar(name)


def _script_function(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))


def _reduce_hint(obj: Any) -> Reduced | None:
    """For the objects of `typing` that pickle only by name."""
    if _name_in(obj.__module__, obj):
        return None
    values = [getattr(obj, name) for name in ("__supertype__", "__value__") if hasattr(obj, name)]
    return _hint, (type(obj), (obj.__name__, *values), getattr(obj, "__type_params__", ()))


def _hint(cls: type, args: tuple[Any, ...], parameters: tuple[Any, ...]) -> Any:
    keywords = {"type_params": parameters} if parameters else {}
    # Its module is that of the frame that makes it.
    names = {"__name__": "__main__", "cls": cls, "args": args, "keywords": keywords}
    return eval("cls(*args, **keywords)", names)


_BY_TYPE: dict[type, Callable[[Any], Reduced | None]] = {
    CustomOpDef: _reduce_custom_op,
    CACHED: _reduce_cached,
    functools.cached_property: lambda it: (type(it), (it.func,), {"attrname": it.attrname}),
    functools.partialmethod: lambda it: (type(it), (it.func,), vars(it)),
    CodeType: _reduce_code,
    contextvars.ContextVar: _reduce_variable,
    threading.local: lambda _: (threading.local, ()),  # The sender's threads are not there.
    **dict.fromkeys((typing.NewType, typing.ParamSpec, typing.TypeVarTuple), _reduce_hint),
}
if hasattr(torch.jit, "ScriptFunction"):  # TorchScript is on its way out.
    _BY_TYPE[torch.jit.ScriptFunction] = lambda it: (_script_function, (it.save_to_buffer(),))
if sys.version_info >= (3, 12):
    _BY_TYPE[typing.TypeAliasType] = _reduce_hint
