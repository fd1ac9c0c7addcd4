"""torch.distributed's collectives, each returning a future of its output.

The tensors are borrowed until the future is done, as in torch. A collective that has to wait for
its turn takes a copy of what it reads. Cancelling never withdraws a collective: it still
runs, and still writes its output. `async_op` is accepted and ignored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from aiotensor import _device
from aiotensor._futures.future import Future
from aiotensor._internals.c10d import source_rank
from aiotensor._state import default_modes
from aiotensor.dist._launch import issue
from aiotensor.dist._object_collectives import all_gather_object
from aiotensor.dist._ordering import device_for, find_group, queue_of, rank_in


def all_reduce(
    tensor: Tensor,
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = True,
) -> Future[Tensor]:
    """Reduce `tensor` over the ranks, in place."""
    call = partial(dist.all_reduce, op=op, async_op=True)
    return issue("all_reduce", call, (tensor,), tensor, group)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = True,
    group_src: int | None = None,
) -> Future[Tensor]:
    """Copy `src`'s tensor into everyone's."""
    call = partial(dist.broadcast, src=src, group_src=group_src, async_op=True)
    return issue("broadcast", call, (tensor,), tensor, group, root=(src, group_src))


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = True,
    group_dst: int | None = None,
) -> Future[Tensor]:
    """Reduce into `dst`'s tensor. The others may be left holding partial results."""
    call = partial(dist.reduce, dst=dst, op=op, group_dst=group_dst, async_op=True)
    return issue("reduce", call, (tensor,), tensor, group, root=(dst, group_dst))


def all_gather(
    tensor_list: list[Tensor],
    tensor: Tensor,
    group: ProcessGroup | None = None,
    async_op: bool = True,
) -> Future[list[Tensor]]:
    """Fill `tensor_list` with each rank's tensor."""
    call = partial(dist.all_gather, async_op=True)
    return issue("all_gather", call, (tensor_list, tensor), tensor_list, group)


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = True,
    group_dst: int | None = None,
) -> Future[list[Tensor] | None]:
    """Fill `dst`'s `gather_list` with each rank's tensor."""
    call = partial(dist.gather, dst=dst, group_dst=group_dst, async_op=True)
    return issue("gather", call, (tensor, gather_list), gather_list, group, root=(dst, group_dst))


def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = True,
    group_src: int | None = None,
) -> Future[Tensor]:
    """Fill each rank's tensor from its entry of `src`'s `scatter_list`."""
    call = partial(dist.scatter, src=src, group_src=group_src, async_op=True)
    return issue("scatter", call, (tensor, scatter_list), tensor, group, root=(src, group_src))


def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: Any = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = True,
) -> Future[Tensor]:
    """Reduce entry `i` of every `input_list` into rank `i`'s output."""
    call = partial(dist.reduce_scatter, op=op, async_op=True)
    return issue("reduce_scatter", call, (output, input_list), output, group)


def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: ProcessGroup | None = None,
    async_op: bool = True,
) -> Future[list[Tensor]]:
    """Send input `i` to rank `i`, and fill output `i` from it. Sizes may differ."""
    operands = output_tensor_list, input_tensor_list
    return issue("all_to_all", _all_to_all, operands, output_tensor_list, group)


def _all_to_all(outputs: list[Tensor], inputs: list[Tensor], group: Any) -> Any:
    member = find_group(group) is not None
    if not (member and inputs) or queue_of(group).backends.get(inputs[0].device.type) != "gloo":
        return dist.all_to_all(outputs, inputs, group, async_op=True)
    if not len(outputs) == len(inputs) == group.size():
        raise ValueError(f"all_to_all takes two lists of {group.size()} tensors, one for each rank")
    if len({tensor.dtype for tensor in (*outputs, *inputs)}) > 1:
        raise ValueError("all_to_all takes tensors of one dtype")
    return _FlatAllToAll(outputs, inputs, group)


class _FlatAllToAll:
    """Gloo's own exchange of lists is missing in torch 2.9, and later takes equal sizes only."""

    def __init__(self, outputs: list[Tensor], inputs: list[Tensor], group: Any) -> None:
        self._outputs = outputs
        self._sizes = [tensor.numel() for tensor in outputs]
        with default_modes():
            sent = torch.cat([tensor.detach().view(-1) for tensor in inputs])
            self._received = sent.new_empty(sum(self._sizes))
            sizes = [tensor.numel() for tensor in inputs]
            self._work: Any = dist.all_to_all_single(
                self._received, sent, self._sizes, sizes, group, async_op=True
            )
        self._unpacked = self._work.get_future().then(self._unpack)

    def get_future(self) -> Any:
        return self._unpacked

    def get_future_result(self) -> Any:
        return self._work.get_future_result()

    def _unpack(self, done: Any) -> list[Tensor]:
        done.value()
        with torch.inference_mode():
            for output, piece in zip(self._outputs, self._received.split(self._sizes), strict=True):
                output.view(-1).copy_(piece)
        return self._outputs


def barrier(
    group: ProcessGroup | None = None, async_op: bool = True, device_ids: list[int] | None = None
) -> Future[None]:
    """Done once every rank has called it."""
    found, backend = find_group(group), _device.backend
    backends = {} if found is None else queue_of(found).backends
    # As in torch, so that ranks may mix its barrier with this: a named device comes first.
    named = found is not None and (device_ids or found.bound_device_id is not None)
    on_device = backends.get(backend.type, "gloo") != "gloo" and backend.type != "cpu"
    if found is None or ("cpu" in backends and not (named and on_device)):
        return issue("barrier", partial(dist.barrier, async_op=True), (), None, group)
    if backend.type not in backends:  # A lazy backend's own barrier does nothing.
        return all_gather_object(None, group=group).then(lambda _: None)
    # What NCCL's barrier is made of, less the blocking of the host.
    with default_modes():
        token = backend.empty(4, device_ids[0] if device_ids else device_for(found))
        token = token.view(torch.float32).zero_()
    return issue("barrier", partial(dist.all_reduce, async_op=True), (token,), None, group)


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Future[None]:
    """Send `tensor` to one rank. Done when it may be overwritten."""
    call = partial(dist.isend, dst=dst, tag=tag, group_dst=group_dst)
    peer = _other(group, dst, group_dst)
    return issue("send", call, (tensor,), None, group, peer=peer, pairwise=True)


class Receipt(Future[Tensor]):
    """What `recv` gives."""

    _sender: Callable[[], int] | None = None

    @property
    def src(self) -> int:
        """The sender's global rank, once the future is done; -1 on a rank outside the group."""
        self.result()
        return -1 if self._sender is None else self._sender()


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Receipt:
    """Fill `tensor` from one rank or, on Gloo with no `src`, from any. The future's `src` tells."""
    receipt, peer = Receipt(), _other(group, src, group_src)

    def call(tensor: Tensor, group: Any) -> Any:
        work = dist.irecv(tensor, src, group, tag, group_src)
        if work is not None:
            # Only a receive from any rank needs its work kept.
            place: Callable[[], int] = partial(source_rank, work) if peer is None else lambda: peer
            receipt._sender = lambda: dist.get_global_rank(group, place())
        return work

    issue("recv", call, (tensor,), tensor, group, peer=peer, pairwise=True, future=receipt)
    return receipt


def _other(group: Any, rank: int | None, group_rank: int | None) -> int | None:
    """The group's name for the other end. Gloo would crash on this rank, or on one it lacks."""
    found = find_group(group)
    if found is None or (rank is None and group_rank is None):
        return None
    other = rank_in(found, rank, group_rank)
    if other == found.rank():
        raise ValueError("a rank can't send to itself, or receive from itself")
    return other
