"""Tensors."""

from typing import Any

import torch

from aiotensor._codec.dense import pack_dense
from aiotensor._codec.walk import Writer, name_of, packs
from aiotensor._codec.wire import Node, Refusal


@packs(torch.Tensor)
def pack_tensor(writer: Writer, tensor: torch.Tensor, depth: int) -> Node:
    return pack_dense(writer, tensor.detach())


@packs(object)
def _pack_other(writer: Writer, value: Any, depth: int) -> Node:
    if isinstance(value, torch.Tensor):
        return pack_dense(writer, value.detach())
    raise Refusal(f"a {name_of(type(value))}", "send plain data or tensors")
