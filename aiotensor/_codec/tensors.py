"""What a tensor has beside its elements: its class, its attributes, its place in autograd."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from aiotensor import _device
from aiotensor._codec.dense import DENSE_NAMES, pack_dense
from aiotensor._codec.layouts import pack_layout
from aiotensor._codec.names import build_class, pack_class
from aiotensor._codec.plain import build_attributes, pack_attributes
from aiotensor._codec.walk import OR_TRUST, Reader, Writer, a, builds, packs
from aiotensor._codec.wire import DRESSED, WRAPPER, Node, Refusal

_NO_GRAD, _LEAF, _GRAPH = range(3)
_STRIDED = torch.strided


@packs(Tensor, subclasses=True)
def _pack(writer: Writer, tensor: Tensor, depth: int) -> Node:
    if (
        type(tensor) is Tensor
        and tensor.layout is _STRIDED
        and not (tensor.requires_grad or tensor.__dict__ or tensor.is_nested or tensor.is_meta)
        and tensor.dtype in DENSE_NAMES
    ):
        return pack_dense(writer, tensor)
    return pack_tensor(writer, tensor, depth, _attributes(tensor))


def is_torchs_own(tensor: Tensor) -> bool:
    """Whether the class, and any attributes, follow from the tensor's device or layout."""
    cls = type(tensor)
    return cls is not Tensor and (
        cls is _device.backend.tensor_type or tensor.layout is torch.jagged
    )


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass computes on other tensors, and so has no elements of its own."""
    own = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return own and not is_torchs_own(tensor)


def _attributes(tensor: Tensor) -> dict[str, Any]:
    return {} if is_torchs_own(tensor) or is_wrapper(tensor) else tensor.__dict__


def pack_tensor(writer: Writer, tensor: Tensor, depth: int, attributes: dict[str, Any]) -> Node:
    """The node of any tensor, with these attributes."""
    own = is_torchs_own(tensor)
    if not tensor.requires_grad and (own or (type(tensor) is Tensor and not tensor.__dict__)):
        return _pack_bare(writer, tensor, depth)

    def dress(writer: Writer, tensor: Tensor, depth: int) -> Node:
        cls = type(tensor)
        grad = _NO_GRAD if not tensor.requires_grad else _LEAF if tensor.is_leaf else _GRAPH
        if is_wrapper(tensor):
            bare, name = _pack_wrapper(writer, tensor, depth), None
        elif own or cls is Tensor:
            bare, name = _pack_bare(writer, tensor.detach(), depth), None
        else:
            plain = tensor if cls is Parameter else Tensor.as_subclass(tensor, Tensor)
            bare, name = _pack_bare(writer, plain.detach(), depth), pack_class(writer, cls)
        return [bare, name, grad, pack_attributes(writer, attributes, depth), DRESSED]

    return writer.shared(tensor, dress, depth)


def _pack_bare(writer: Writer, tensor: Tensor, depth: int) -> Node:
    strided = tensor.layout is _STRIDED and not (tensor.is_nested or tensor.is_quantized)
    if strided and (not tensor.is_meta or is_torchs_own(tensor)):
        return pack_dense(writer, tensor)
    return writer.shared(tensor, pack_layout, depth)


def _pack_wrapper(writer: Writer, tensor: Any, depth: int) -> Node:
    if not hasattr(tensor, "__tensor_flatten__"):
        raise Refusal(a(type(tensor)), f"it has no __tensor_flatten__; send its data, {OR_TRUST}")
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    return [
        pack_class(writer, type(tensor)),
        pack_attributes(writer, inner, depth),
        writer.pack(context, depth),
        tensor.shape,
        tensor.stride(),
        WRAPPER,
    ]


@builds(WRAPPER)
def _build_wrapper(reader: Reader, node: Node, depth: int) -> Any:
    name, inner, context, shape, strides = node
    cls = build_class(reader, name, Tensor)
    inner = build_attributes(reader, inner, depth + 1)
    context = reader.build(context, depth + 1)
    return cls.__tensor_unflatten__(inner, context, torch.Size(shape), tuple(strides))


class SentWithoutItsGraph(torch.autograd.Function):
    """Stands for a graph that stayed in another process."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, held: list[Tensor], origin: str) -> Tensor:
        # Held in a list, the tensor is no input, so the output is no view and can be written to.
        ctx.origin = origin
        return held[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(
            f"can't backpropagate through a tensor that came from {ctx.origin or 'a message'}: "
            "its graph stayed with the sender. Call .detach() on it, and send gradients back "
            "yourself if they are needed."
        )


@builds(DRESSED)
def _build(reader: Reader, node: Node, depth: int) -> Tensor:
    bare, name, grad, attributes = node
    # A new object: an earlier mention of the same elements keeps its own class and flags.
    tensor = Tensor.detach(reader.build(bare, depth + 1))
    cls = None if name is None else build_class(reader, name, Tensor)
    if grad == _GRAPH:
        anchor = torch.empty(0, requires_grad=True)
        tensor = SentWithoutItsGraph.apply(anchor, [tensor], reader.origin)  # type: ignore[no-untyped-call]
    if cls is Parameter:
        tensor = Parameter(tensor, requires_grad=False)
    elif cls is not None:
        if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise ValueError("a wrapper subclass came as plain elements")
        tensor = tensor.as_subclass(cls)
    if grad == _LEAF:
        tensor.requires_grad = True
    tensor.__dict__.update(build_attributes(reader, attributes, depth))
    reader.made.append(tensor)
    return tensor
