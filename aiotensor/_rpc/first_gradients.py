"""Keeping a leaf's first gradient apart from the gradients that are still on their way.

To save a copy, torch makes the first gradient that reaches a leaf its `.grad`, even if that is a
view of one that the pass still needs. In `y + bias.unsqueeze(0)`, `bias.grad` is the very memory of
`y`'s gradient. One pass at a time never notices. But while ours waits for another process, a second
pass adds to `bias.grad`, and so changes what the first goes on with.

The invariant: such a gradient is copied before it reaches its leaf. A hook on every leaf would slow
every pass, so only those get one whose gradient may also have gone another way.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from aiotensor._internals.saved_tensors import can_save
from aiotensor._internals.storages import storage_id
from aiotensor._rpc import crossing
from aiotensor._tree import is_dense

_Gradients = tuple[Tensor | None, ...]


@cache
def _may_pass_on(kind: type) -> bool:
    """Whether a node may give the gradient that it got, or a view of it.

    Those of sums, views and `cat` do, and they save no tensors. A user's may do anything.
    """
    if issubclass(kind, BackwardCFunction):
        return kind.__name__ not in crossing.NODES
    return not can_save(kind) or kind.__name__.startswith(("Addcmul", "Addcdiv"))


def keep_apart(roots: Sequence[Tensor]) -> None:
    """Before a pass from `roots`. The hooks stay, for any later pass through these nodes."""
    stack: list[tuple[Any, bool]] = [(root.grad_fn, False) for root in roots if root.grad_fn]
    seen = set(stack)
    while stack:
        node, forked = stack.pop()
        edges = node.next_functions
        kind: type = type(node)
        forked = (forked or len(edges) > 1) and _may_pass_on(kind)
        leaves = {}
        for index, (following, _) in enumerate(edges):
            if following is None:
                continue
            if forked and (leaf := getattr(following, "variable", None)) is not None:
                leaves[index] = leaf
            if (step := (following, forked)) not in seen:
                seen.add(step)
                stack.append(step)
        if leaves and node.metadata.setdefault(keep_apart, leaves) is leaves:
            node.register_hook(partial(_copy_shared, leaves))


def _copy_shared(leaves: dict[int, Tensor], given: _Gradients, got: _Gradients) -> _Gradients:
    first = [index for index, leaf in leaves.items() if leaf.grad is None]
    if not first:
        return given
    storages = [
        storage_id(each.untyped_storage()) if each is not None and is_dense(each) else None
        for each in given + got
    ]
    gradients: list[Any] = list(given)
    for index in first:
        if storages[index] is not None and storages.count(storages[index]) > 1:
            gradients[index] = gradients[index].clone()
    return tuple(gradients)
