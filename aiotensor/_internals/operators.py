"""Taking apart the objects of `torch.ops` and `torch.library.custom_op`, which can't be pickled.

An operator lives in its process's dispatcher, and the objects only name it. One from `custom_op`
also keeps the Python functions that it was given, so another process can define it from those.
"""

import functools
import inspect
from typing import Any

import torch
from torch._library import custom_ops
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace

from aiotensor._internals import startup_check
from aiotensor._internals.compiled import closure_of

__all__ = ["CustomOpDef"]

_FUNCTIONS = ("_init_fn", "_abstract_fn", "_backward_fn", "_setup_context_fn")
"""Attributes of a `CustomOpDef` that it reads at each call: to set one is to register it."""


def path_of(obj: Any) -> tuple[str, ...] | None:
    """The attributes that lead from `torch.ops` to a namespace, an operator or an overload."""
    cls = type(obj)
    if issubclass(cls, OpOverload):
        return *obj._schema.name.split("::"), obj._overloadname
    if issubclass(cls, OpOverloadPacket):
        return tuple(obj._qualified_op_name.split("::"))
    return (obj.name,) if cls is _OpNamespace else None


def find(path: tuple[str, ...], *_: object) -> Any:
    """What `path_of` names. Any other arguments are there to be unpickled first."""
    return functools.reduce(getattr, path, torch.ops)


def names_by_namespace() -> dict[str, frozenset[str]]:
    """Every operator that this process has, as "namespace::name.overload"."""
    found: dict[str, set[str]] = {}
    for name in torch._C._dispatch_get_all_op_names():
        found.setdefault(name.partition("::")[0], set()).add(name)
    return {namespace: frozenset(names) for namespace, names in found.items()}


def is_defined(name: str) -> bool:
    """Takes a name from `names_by_namespace`."""
    return bool(torch._C._dispatch_has_kernel(name))


def count_defined_in_python() -> int:
    return len(torch.library._defs)


def custom_ops_in(namespace: str) -> list[CustomOpDef]:
    return [op for op in list(custom_ops.OPDEFS.values()) if op._namespace == namespace]


def reduce_by_name(op: CustomOpDef) -> tuple[Any, ...]:
    return _own_custom_op, (op._qualname,)


def _own_custom_op(name: str) -> Any:
    if (op := custom_ops.OPDEFS.get(name)) is None:
        raise LookupError(f"the receiver has not defined the operator {name}: define it there too")
    return op


def module_of(op: CustomOpDef) -> str | None:
    """That of the function that `custom_op` was given."""
    return getattr(op._init_fn, "__module__", None)


def reduce_custom_op(op: Any) -> tuple[Any, ...]:
    if hasattr(op, "_autocast_dtype"):
        autocast = op._autocast_dtype
    else:  # Before torch 2.13.
        autocast = {"cpu": op._autocast_cpu_dtype, "cuda": op._autocast_cuda_dtype}
    kernels = {device: closure_of(inspect.unwrap(f))["fn"] for device, f in op._backend_fns.items()}
    calls = [
        *(("register_kernel", *each) for each in kernels.items()),
        *(("register_torch_dispatch", *each) for each in op._torch_dispatch_fns.items()),
        *(("register_autocast", *each) for each in autocast.items()),
        ("register_vmap", op._vmap_fn),
    ]
    functions = tuple(getattr(op, name) for name in _FUNCTIONS)
    state = functions, tuple(call for call in calls if call[-1] is not None)
    tags = tuple(tag.name for tag in op._tags)
    return _custom_op, (op._namespace, op._name, op._schema, tags), state, None, None, _register


def _custom_op(namespace: str, name: str, schema: str, tags: tuple[str, ...]) -> Any:
    """The one that this process has, if it is alike: to define it again invalidates the first."""
    op = custom_ops.OPDEFS.get(f"{namespace}::{name}")
    if op is not None and op._schema == schema:
        return op
    return CustomOpDef(namespace, name, schema, find, [getattr(torch.Tag, tag) for tag in tags])


def _register(op: CustomOpDef, state: tuple[Any, Any]) -> None:
    functions, calls = state
    vars(op).update(zip(_FUNCTIONS, functions, strict=True))
    for method, *arguments in calls:
        getattr(op, method)(*arguments)


with startup_check("torch's operators"):
    # Defining a custom operator here would leave it in the dispatcher. A change there is refused.
    _sample = torch.ops.aten.add.Tensor
    for _each in torch.ops.aten, torch.ops.aten.add, _sample:
        if find(path_of(_each) or ()) is not _each:
            raise ValueError(f"{_each} is not at {path_of(_each)}")
    if not is_defined(_sample.name()) or is_defined("aiotensor::none") or custom_ops_in("aten"):
        raise ValueError("the dispatcher gives wrong answers")
    count_defined_in_python()
