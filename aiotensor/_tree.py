"""Finding the tensors in a value, and rebuilding the value around new ones.

A future must know all the device memory in its result, whatever holds it: a dataclass, a closure, a
library's own class. A tensor that is missed is not waited for. So values are walked as the garbage
collector walks them, which needs no registry of containers and runs none of the user's code.
"""

import asyncio
import copy
import gc
import logging
import sys
import threading
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

import torch

from aiotensor._internals.extents import SPARSE_PIECES

T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type})

identity: Callable[[object], int] = object.__hash__
"""As `id`, but that calls the audit hooks, and `filelock` installs one written in Python."""


class Opaque:
    """The base of handles, whose attributes lead to connections, or to an object that stays put."""


# Each of these leads to most of the process, and none is a way of holding data.
OPAQUE = (
    Opaque,
    type,
    types.ModuleType,
    types.BuiltinFunctionType,
    types.CodeType,
    types.FrameType,
    types.TracebackType,
    types.GeneratorType,
    types.CoroutineType,
    types.AsyncGeneratorType,
    asyncio.AbstractEventLoop,
    asyncio.Future,
    Context,
    logging.Logger,
    threading.Thread,
)

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_NO_OVERRIDES = torch.nn.Parameter.__torch_function__
_without_overrides: Any = torch.Tensor.__torch_function__


def _contents(item: Any) -> Iterable[Any]:
    """What `item` holds, as the collector sees it: this runs none of the user's code."""
    kind = type(item)
    if kind is types.FunctionType:
        return item.__closure__ or ()
    if issubclass(kind, OPAQUE):
        return ()
    held = gc.get_referents(item)
    # A long list of numbers is passed over in C. For a short one that would save little.
    if len(held) > 16 and ATOMS.issuperset(map(type, held)):
        return ()
    return held


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is nothing but strided elements."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _memory_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Tensors on the memory of any other. Only dense ones can be recorded on a stream."""
    if tensor.layout is not torch.strided:
        return [piece(tensor) for piece in SPARSE_PIECES.get(tensor.layout, ())]
    storage = tensor.untyped_storage()
    if storage.device.type == "meta" or not storage.data_ptr():
        return []
    if type(tensor).__torch_function__ is _NO_OVERRIDES and is_dense(tensor):
        return [tensor]
    return [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)]


def find_arrays(value: object) -> list[Any]:
    """Dense tensors and CuPy arrays on all the memory that `value` holds."""
    if type(value) is torch.Tensor and is_dense(value):
        return [value]
    if type(value) in ATOMS:
        return []
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", ())
    found: list[Any] = []
    seen: dict[int, object] = {}
    stack: list[Any] = [value]
    while stack:
        item = stack.pop()
        kind = type(item)
        if kind in ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if issubclass(kind, torch.Tensor):
            if kind is not torch.Tensor:
                stack += vars(item).values()
            if kind in _ORDINARY and is_dense(item):
                found.append(item)
            elif not hasattr(kind, "__tensor_flatten__"):
                # A wrapper has no memory of its own, and says so or raises.
                with suppress(Exception):
                    found += _without_overrides(_memory_of, (), (item,))
        elif issubclass(kind, cupy_array):
            found.append(item)
        else:
            stack += _contents(item)
    return found


class Tree:
    """A value's leaves of some `kinds`, and the way to a copy with others in their places."""

    def __init__(self, value: object, kinds: tuple[type, ...] = (torch.Tensor,)) -> None:
        self.leaves: list[Any] = []
        self._value = value
        self._items: dict[int, object] = {id(value): value}
        self._holders: dict[int, list[int]] = {}
        stack = [value]
        while stack:
            item: Any = stack.pop()
            if issubclass(type(item), kinds):
                self.leaves.append(item)
            elif type(item) is not types.FunctionType:
                for held in _contents(item):
                    if type(held) not in ATOMS:
                        self._holders.setdefault(id(held), []).append(id(item))
                        if id(held) not in self._items:
                            self._items[id(held)] = held
                            stack.append(held)

    def instances(self, kind: type[T]) -> list[T]:
        """Whatever is of this class in the value, outside its leaves."""
        items: Iterable[Any] = self._items.values()
        return [item for item in items if issubclass(type(item), kind)]

    def rebuild(self, replacements: Mapping[int, object]) -> Any:
        """Copy only what leads to a leaf whose `id` is in `replacements`; share the rest.

        A module that is copied shares no submodule and no table of hooks: `eval()` on the copy
        must not reach the original's dropout.
        """
        if id(self._value) in replacements:
            return replacements[id(self._value)]
        memo: dict[int, Any] = {**self._items, **replacements}
        stack = list(replacements)
        while stack:
            for holder in self._holders.get(stack.pop(), ()):
                if (copied := memo.pop(holder, None)) is not None:
                    stack.append(holder)
                    if issubclass(type(copied), torch.nn.Module):
                        _unshare(copied, memo, stack)
        return copy.deepcopy(self._value, memo)


def _unshare(module: torch.nn.Module, memo: dict[int, Any], stack: list[int]) -> None:
    """Take the tables and children of `module` out of `memo`, and theirs, so they are copied."""
    for table in vars(module).values():
        if isinstance(table, dict | set) and memo.pop(id(table), None) is not None:
            stack.append(id(table))
    for child in module.children():
        if memo.pop(id(child), None) is not None:
            stack.append(id(child))
            memo.pop(id(vars(child)), None)
            _unshare(child, memo, stack)
