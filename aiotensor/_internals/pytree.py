"""torch's table of the classes that hold tensors, and a copy of many tensors in one kernel.

Libraries register their containers with `torch.utils._pytree`, which has no public reader. And
cutting 64 rows on a GPU takes 64 launches, unless they are copied by a `foreach` operation.
"""

from collections.abc import Sequence
from typing import Any

import torch

from aiotensor._internals import startup_check

with startup_check("torch's pytrees and foreach operations"):
    from torch.utils._pytree import SUPPORTED_NODES

    _pair: Any = SUPPORTED_NODES[tuple]
    assert _pair.unflatten_fn(*_pair.flatten_fn((1, 2))) == (1, 2)
    _multiply_each = torch._foreach_mul


def registered_node(value: object) -> Any:
    """What has the `flatten_fn` and `unflatten_fn` for the class of `value`, or None."""
    return SUPPORTED_NODES.get(type(value))


def copy_each(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Copies of floating-point tensors. torch has no `foreach` clone in all supported releases."""
    return _multiply_each(tuple(tensors), 1)
