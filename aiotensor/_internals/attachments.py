"""What a script attaches to tensors and classes, which pickle drops and torch offers no getter for.

A copy without them computes something else: a gradient is not clipped, or a class is a leaf.
"""

from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from aiotensor._internals import startup_check

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_HOOK_IDS = 1 << 40
"""More hooks than any process registers: at a million a second, two weeks' worth."""


def gradient_hooks(tensor: torch.Tensor) -> tuple[Any, ...]:
    """For each kind, None or the dict that its `RemovableHandle`s refer to."""
    return tuple(getattr(tensor, name) for name in _HOOKS)


def set_gradient_hooks(tensor: torch.Tensor, hooks: tuple[Any, ...]) -> None:
    for name, each in zip(_HOOKS, hooks, strict=True):
        if each is not None:
            setattr(tensor, name, each)


def next_hook_id() -> int:
    return RemovableHandle.next_id


def number_hooks_apart_from(parents: int) -> None:
    """A module keeps its hooks by number, so one of this process's would replace a parent's."""
    RemovableHandle.next_id += parents + _HOOK_IDS


def pytree_functions(cls: type) -> tuple[Any, ...] | None:
    """How a class is flattened, if it is registered."""
    node = pytree.SUPPORTED_NODES.get(cls)
    return node and (node.flatten_fn, node.unflatten_fn, node.flatten_with_keys_fn)


def register_pytree(cls: type, functions: tuple[Any, ...]) -> None:
    flatten, unflatten, with_keys = functions
    if cls not in pytree.SUPPORTED_NODES:
        pytree.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=with_keys)


with startup_check("torch's hooks and pytrees"):
    if any(gradient_hooks(torch.empty(0, device="cpu"))) or not pytree_functions(list):
        raise ValueError("a new tensor has hooks, or list is no pytree")
    next_hook_id()
