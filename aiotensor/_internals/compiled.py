"""Taking apart what `torch.compile` returns, so that another process can compile it again.

A compiled function is a closure over Dynamo's state, which can't be pickled, and a compiled module
pickles without `fullgraph`. Both are a *context*, which holds the options, applied to the original.
Nothing public gives either back. Dynamo takes seconds to import, so what is read here is checked
when it is first read, and not at start-up: a missing attribute refuses the value.
"""

import operator
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch

_DYNAMO = "torch._dynamo.eval_frame"
_WRAPPERS = ("compile_wrapper", "_fn")
"""The names of the code of a compiled function, and of one from `torch.compiler.disable`."""

CACHE_ATTRIBUTE = "__dynamo_disable"
"""Where torch keeps a wrapper on a function that it has called, such as `__torch_dispatch__`."""


def closure_of(function: Any) -> dict[str, Any]:
    """The variables that a function has captured, but for those not yet assigned."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def reduce_compiled(obj: Any) -> tuple[Any, ...] | None:
    """For a compiled function or module, or its context. None for anything else."""
    cls = type(obj)
    if cls is FunctionType:
        if obj.__code__.co_name in _WRAPPERS and obj.__globals__.get("__name__") == _DYNAMO:
            return operator.call, (closure_of(obj)["self"], obj._torchdynamo_orig_callable)
    elif cls.__module__ == _DYNAMO:
        if cls.__name__ == "OptimizedModule":
            return operator.call, (obj.dynamo_ctx, obj._orig_mod)
        if cls.__name__ == "DisableContext":
            return cls, (obj.msg, obj.wrapping)
        if cls.__name__ == "OptimizeContext":
            return _context, _options(obj)
    return None


def _options(context: Any) -> tuple[Any, ...]:
    """The backend, then each option that is set. Those with a default here are newer than 2.9."""
    backend, limit = context.callback._torchdynamo_orig_backend, None
    while hasattr(backend, "_torchdynamo_orig_backend"):
        limit = getattr(backend, "_recompile_limit", limit)
        backend = backend._torchdynamo_orig_backend
    options = {
        "nopython": context.fullgraph,
        "dynamic": context._dynamic,
        "guard_filter_fn": getattr(getattr(context, "_hooks", None), "guard_filter_fn", None),
        "recompile_limit": limit,
        "isolate_recompiles": getattr(context, "_isolate_recompiles_id", -1) != -1 or None,
        "shapes_spec": getattr(context, "_shapes_spec", None),
    }
    return backend, *((name, value) for name, value in options.items() if value is not None)


def _context(backend: Any, *options: tuple[str, Any]) -> Any:
    return torch._dynamo.optimize(backend, **dict(options))
