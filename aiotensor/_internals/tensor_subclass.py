"""What a tensor subclass needs in order to see every operation. Simulated devices use it.

`__torch_dispatch__` is documented, but the tools for writing one are private.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from aiotensor._internals import startup_check

with startup_check("the tools for tensor subclasses"):
    from torch.utils._mode_utils import no_dispatch as no_dispatch
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map_only as tree_map_only

    NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
    """As a class's `__torch_function__`, it leaves every operation to `__torch_dispatch__`."""
    make_subclass: Callable[[type, torch.Tensor], torch.Tensor] = torch.Tensor._make_subclass
    """A tensor of another class on the same memory, with no operation dispatched."""
    parse_to: Callable[..., Any] = torch._C._nn._parse_to
    """The arguments of `Tensor.to`, as device, dtype, non_blocking and memory format."""
    schema_of: Callable[[Any], Any] = attrgetter("_schema")
    """An operator's signature, which says which arguments it writes to."""
    READ_SCALAR = torch.ops.aten._local_scalar_dense
    """The operator behind `item()`."""
    UNSAFE_VIEW = torch.ops.aten._unsafe_view
    """A view that its schema doesn't declare as one."""

    assert parse_to("cpu", torch.int8, True)[:3] == (torch.device("cpu"), torch.int8, True)
    assert schema_of(torch.ops.aten.add_.Tensor).arguments[0].alias_info.is_write


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor on the same memory, whose use no subclass sees."""
    with no_dispatch():
        return make_subclass(torch.Tensor, tensor)
