"""What a tensor has beside its elements: its class, its attributes, its place in autograd.

These arrive as they were, but for a graph, which stays with the sender. A tensor that had one
arrives with a node whose backward raises, so that a gradient is never silently lost. In a call with
`grad=True`, the codec's `crossing` gives it a node that leads back to the sender.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from aiotensor import _device
from aiotensor._codec.adapted import pack_adapted
from aiotensor._codec.adapters.table import adapter_of
from aiotensor._codec.classes import build_class, pack_class
from aiotensor._codec.containers import build_attributes, pack_attributes
from aiotensor._codec.core import OR_TRUST, Reader, Writer, builds, describe_type, packs
from aiotensor._codec.layouts import check_whole, finished, pack_dense, pack_layout, pack_memory
from aiotensor._codec.objects import build_state, pack_state, refuse_custom_reduce
from aiotensor._codec.plans import attributes_in, plan_of, same
from aiotensor._codec.wire import FULL_TENSOR, WRAPPER, Node, Refusal
from aiotensor._internals.extents import address_of
from aiotensor._internals.serialization import clear_cached_sizes, is_pending

_NO_GRAD, _LEAF, _GRAPH, _CROSSING = range(4)
"""A tensor's place in autograd. From `_CROSSING` up, it is that plus its number in a crossing."""
_STRIDED = torch.strided


@packs(Tensor, subclasses=True)
def _pack(writer: Writer, tensor: Tensor, depth: int) -> Node:
    if type(tensor) is Tensor and not tensor.__dict__:
        if tensor.requires_grad:
            return writer.shared(tensor, _pack_differentiable, depth)
        if (address := address_of(tensor)) and address not in writer.at:
            return pack_memory(writer, tensor, address)
        return _pack_bare(writer, tensor, depth, apart=True)
    if adapter_of(type(tensor)):
        return pack_adapted(writer, tensor, depth)
    return pack_tensor(writer, tensor, depth)


def _pack_differentiable(writer: Writer, tensor: Tensor, depth: int) -> Node:
    """A new node for a tensor with no class and no attributes of its own."""
    grad = _place(writer, tensor)
    return [_pack_bare(writer, tensor.detach(), depth), None, grad, {}, FULL_TENSOR]


def _place(writer: Writer, tensor: Tensor) -> int:
    if not tensor.requires_grad:
        return _NO_GRAD
    if (crossing := writer.codec.crossing) is not None:
        check_whole(tensor)
        return _CROSSING + crossing.depart(tensor)
    return _LEAF if tensor.is_leaf else _GRAPH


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


def pack_tensor(writer: Writer, tensor: Tensor, depth: int, with_state: bool = True) -> Node:
    """The node of any tensor. Without state, its attributes are left to the caller."""
    own = is_torchs_own(tensor)
    if not tensor.requires_grad and (own or (type(tensor) is Tensor and not tensor.__dict__)):
        return _pack_bare(writer, tensor, depth, apart=True)

    def pack_new(writer: Writer, tensor: Tensor, depth: int) -> Node:
        cls = type(tensor)
        grad = _place(writer, tensor)
        if cls is not Parameter:
            if is_pending(tensor):
                return [
                    writer.pack(finished(tensor).detach(), depth + 1),
                    None,
                    grad,
                    {},
                    FULL_TENSOR,
                ]
            check_whole(tensor)
        if own:
            return [_pack_bare(writer, tensor.detach(), depth), None, grad, {}, FULL_TENSOR]
        plan = plan_of(cls)
        if is_wrapper(tensor):
            if writer.codec.trusted and (plan.has_reduce or plan.setstate):
                raise Refusal(describe_type(cls), "it is for pickle")
            bare, added = _pack_wrapper(writer, tensor, depth)
            return [bare, None, grad, pack_attributes(writer, added, depth), FULL_TENSOR]
        if plan.has_reduce:
            refuse_custom_reduce(writer, tensor, plan)
        plain = tensor if cls in (Tensor, Parameter) else Tensor.as_subclass(tensor, Tensor)
        bare = _pack_bare(writer, plain.detach(), depth)
        name = None if cls is Tensor else pack_class(writer, cls)
        state = pack_state(writer, tensor, plan, depth) if with_state else {}
        return [bare, name, grad, state, FULL_TENSOR]

    return writer.shared(tensor, pack_new, depth)


def _pack_bare(writer: Writer, tensor: Tensor, depth: int, apart: bool = False) -> Node:
    strided = tensor.layout is _STRIDED and not (tensor.is_nested or tensor.is_quantized)
    if strided and (not tensor.is_meta or is_torchs_own(tensor)):
        return pack_dense(writer, tensor, apart=apart)
    return writer.shared(tensor, pack_layout, depth)


def _pack_wrapper(writer: Writer, tensor: Any, depth: int) -> tuple[Node, dict[str, Any]]:
    """Its node, and the attributes that `__tensor_unflatten__` would not give it back."""
    if not hasattr(tensor, "__tensor_flatten__"):
        raise Refusal(
            describe_type(type(tensor)), f"it has no __tensor_flatten__; send its data, {OR_TRUST}"
        )
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    node = [
        pack_class(writer, type(tensor)),
        pack_attributes(writer, inner, depth),
        writer.pack(context, depth),
        tensor.shape,
        tensor.stride(),
        WRAPPER,
    ]
    clear_cached_sizes(tensor)
    rebuilt = type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    had, has = (attributes_in(object.__getstate__(each)) for each in (tensor, rebuilt))
    return node, {k: v for k, v in had.items() if k not in has or not same(v, has[k])}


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
            "its graph stayed with the sender. Call .detach() on it, or make the call with "
            "rpc_call(to.with_options(grad=True), ...) and use `await aiotensor.backward(...)`."
        )


@builds(FULL_TENSOR)
def _build(reader: Reader, node: Node, depth: int) -> Tensor:
    bare, name, grad, attributes = node
    # A new object: an earlier mention of the same elements keeps its own class and flags.
    tensor = Tensor.detach(reader.build(bare, depth + 1))
    cls = None if name is None else build_class(reader, name, Tensor)
    if type(grad) is not int or grad < 0:
        raise ValueError("a tensor's place in autograd is not valid")
    if grad >= _CROSSING and (crossing := reader.codec.crossing) is not None:
        tensor = crossing.arrive(tensor, grad - _CROSSING)
    elif grad >= _GRAPH:
        anchor = torch.empty(0, requires_grad=True)
        tensor = SentWithoutItsGraph.apply(anchor, [tensor], reader.origin)  # type: ignore[no-untyped-call]
    if cls is Parameter and grad < _GRAPH:
        tensor = Parameter(tensor, requires_grad=False)
    elif cls is not None:
        if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise ValueError("a wrapper subclass came as plain elements")
        tensor = tensor.as_subclass(cls)
    if grad == _LEAF:
        tensor.requires_grad = True
    if attributes != {}:
        build_state(reader, tensor, plan_of(type(tensor)), attributes, depth)
    reader.made.append(tensor)
    return tensor
