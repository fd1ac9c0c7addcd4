"""torch's table of the classes that hold tensors, and a copy of many tensors in one kernel.

Libraries register their containers with `torch.utils._pytree`, which has no public reader. And
cutting 64 rows on a GPU takes 64 launches, unless they are copied by a `foreach` operation.
"""

from collections.abc import Sequence
from typing import Any

import torch

from aiotensor._internals import startup_check
from aiotensor._internals.address_space import INTEGERS

with startup_check("torch's pytrees and foreach operations"):
    from torch.utils._pytree import SUPPORTED_NODES

    _pair: Any = SUPPORTED_NODES[tuple]
    assert _pair.unflatten_fn(*_pair.flatten_fn((1, 2))) == (1, 2)
    _multiply_each = torch._foreach_mul


def registered_node(value: object) -> Any:
    """What has the `flatten_fn` and `unflatten_fn` for the class of `value`, or None."""
    return SUPPORTED_NODES.get(type(value))


def copy_rows(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """A copy of each row of a dense real tensor.

    Not every supported torch has a `foreach` clone. Its integers times 1 keep every bit, NaNs' too.
    """
    integers = tensor.resolve_neg().view(INTEGERS[tensor.itemsize])
    return [row.view(tensor.dtype) for row in _multiply_each(integers.unbind(), 1)]
