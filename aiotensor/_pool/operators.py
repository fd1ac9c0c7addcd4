"""Giving a worker the operators that a script's code reaches through `torch.ops`.

Such code names no function or module that defines them. They are there because the script used
`torch.library`, imported a package or loaded a library, none of which a worker has done. So each
namespace that the code mentions counts as a global, whose value defines them when it arrives.
"""

import functools
import importlib
import sys
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from aiotensor._codec.namespace import MAIN, codes_in, namespace
from aiotensor._internals import operators

_EVERYWHERE = {"aten", "prims", "prim"}
"""Namespaces that `import torch` fills."""


class Operators:
    """How to define the operators of one namespace. Unpickling it does so."""

    def __init__(self, name: str) -> None:
        self.name = name

    def update(self) -> None:
        self.names = tuple(sorted(_defined()[self.name]))
        self.custom = tuple(operators.custom_ops_in(self.name))
        self.libraries = tuple(sorted(torch.ops.loaded_libraries))
        self.modules = () if len(self.custom) == len(self.names) else _scripts_modules()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _received[self.name] = self
        # Nothing says which of these defines an operator. What none does is left for `init`.
        steps = [functools.partial(importlib.import_module, module) for module in self.modules]
        steps += [functools.partial(torch.ops.load_library, path) for path in self.libraries]
        for step in steps:
            if all(map(operators.is_defined, self.names)):
                break
            with suppress(Exception):
                step()


_own: dict[str, Operators] = {}
_received: dict[str, Operators] = {}


def operators_in(name: str) -> Operators | None:
    """None if the namespace is empty, or every process has it."""
    if name in _received and name not in _own:  # A worker may send back what it was sent.
        return _received[name]
    if name in _EVERYWHERE or name not in _defined():
        return None
    _own.setdefault(name, Operators(name)).update()
    return _own[name]


def reduce_operator(obj: object) -> tuple[Any, ...] | None:
    """For one of the objects under `torch.ops`. None for anything else."""
    path = operators.path_of(obj)
    return path and (operators.find, (path, operators_in(path[0])))


def operators_used(code: CodeType) -> dict[str, Operators]:
    """For each namespace that `code` may mention, by the name of the global that stands for it."""
    found = {f"__operators_{name}__": operators_in(name) for name in _names_beside_ops(code)}
    return {name: each for name, each in found.items() if each is not None}


@functools.lru_cache(maxsize=4096)
def _names_beside_ops(code: CodeType) -> list[str]:
    return [name for each in codes_in(code) if "ops" in each.co_names for name in each.co_names]


def _defined() -> dict[str, frozenset[str]]:
    python = operators.count_defined_in_python()
    return _defined_after(python, len(sys.modules), len(torch.ops.loaded_libraries))


@functools.lru_cache(maxsize=1)
def _defined_after(*counts: int) -> dict[str, frozenset[str]]:
    return operators.names_by_namespace()


def _scripts_modules() -> tuple[str, ...]:
    """The imported modules of each package that the script has imported anything from."""
    packages = {
        str(value.__name__ if type(value) is ModuleType else value.__module__).partition(".")[0]
        for value in namespace().copy().values()
        if type(value) is ModuleType or issubclass(type(value), type | FunctionType)
    }
    packages -= {*MAIN, *sys.stdlib_module_names, "torch", "numpy", "aiotensor"}
    return tuple(name for name in list(sys.modules) if name.partition(".")[0] in packages)
