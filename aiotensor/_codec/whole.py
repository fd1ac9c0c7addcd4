"""Tensors that are not all here: a collective still writes them, or other ranks hold the rest.

Their classes are looked up among the loaded modules. If a module isn't loaded, no such tensor
exists.
"""

import sys
from typing import Any

from torch import Tensor

from aiotensor._codec.wire import Refusal
from aiotensor._errors import CodecError


def _is(tensor: Tensor, module: str, name: str) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def is_pending(tensor: Tensor) -> bool:
    """Whether `tensor` stands for the result of a functional collective."""
    return _is(tensor, "_functional_collectives", "AsyncCollectiveTensor")


def finished(pending: Any) -> Tensor:
    """The collective's result. Like any other use, this waits; on a GPU only the stream does."""
    try:
        result: Tensor = pending.trigger_wait()
    except RuntimeError as error:
        # No `Refusal`, which pickle would try again: torch reports a failure only once.
        raise CodecError(f"can't send the result of a collective that failed: {error}") from error
    return result


def check_whole(tensor: Any) -> None:
    """Refuse a distributed tensor of which this rank holds only a piece, or a partial sum."""
    if _is(tensor, "tensor", "DTensor"):
        mesh = tensor.device_mesh
        spread = (
            mesh.size(n) > 1 and not p.is_replicate() for n, p in enumerate(tensor.placements)
        )
        if any(spread) or mesh.get_coordinate() is None:
            raise Refusal(
                f"a DTensor with placements {tensor.placements}",
                "this rank doesn't hold all of it; call .full_tensor() on every rank and send "
                "that, or send .to_local() for this rank's piece",
            )
    elif _is(tensor, "_shard.sharded_tensor", "ShardedTensor"):
        raise Refusal(
            "a ShardedTensor",
            "this rank doesn't hold all of it; .gather() it, or send its .local_tensor()",
        )
