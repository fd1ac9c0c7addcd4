"""Collectives of Python values, on any backend.

Values are captured at the call; cancelling never withdraws a collective.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from aiotensor._codec import Codec
from aiotensor._futures.future import Future
from aiotensor.dist._exchange import Exchange
from aiotensor.dist._queue import find_group, rank_in
from aiotensor.dist._steps import Steps
from aiotensor.dist._wires import Pattern

T = TypeVar("T")

_Plan: TypeAlias = tuple[Pattern, Pattern, Callable[[], Sequence[Any]], Callable[[list[Any]], Any]]
"""The two rounds' patterns, what this rank sends, and what it makes of the values it gets."""

_MAX_BYTES = 1 << 40
_PLAIN = Codec(max_bytes=_MAX_BYTES)


def broadcast_object(
    obj: T,
    src: int,
    *,
    group: ProcessGroup | None = None,
    allow: Iterable[type] = (),
    trusted: bool = False,
) -> Future[T]:
    """`src`'s value, on every rank. `src` gets its own object back; the others' is ignored."""

    def plan(group: Any) -> _Plan:
        root = rank_in(group, src)

        def call(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return dist.broadcast((inputs or outputs)[0], src, group, async_op=True)

        if root == group.rank():
            return (pattern := Pattern(call, (), 1, root)), pattern, lambda: [obj], lambda _: obj
        return (pattern := Pattern(call, (root,), 0, root)), pattern, list, _only

    return _start("broadcast_object", plan, group, allow, trusted)


def all_gather_object(
    obj: T,
    *,
    group: ProcessGroup | None = None,
    allow: Iterable[type] = (),
    trusted: bool = False,
) -> Future[list[T]]:
    """Every rank's value, in rank order, on every rank."""

    def plan(group: Any) -> _Plan:
        return (pattern := _to_all(group)), pattern, lambda: [obj], list

    return _start("all_gather_object", plan, group, allow, trusted)


def gather_object(
    obj: T,
    dst: int,
    *,
    group: ProcessGroup | None = None,
    allow: Iterable[type] = (),
    trusted: bool = False,
) -> Future[list[T] | None]:
    """Every rank's value, in rank order, on `dst`; None on the others."""

    def plan(group: Any) -> _Plan:
        def call(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return dist.gather(inputs[0], outputs or None, dst, group, async_op=True)

        sources = range(group.size() if rank_in(group, dst) == group.rank() else 0)
        # Every rank must see every frame, to learn the sizes and the failures.
        return _to_all(group), Pattern(call, sources), lambda: [obj], lambda got: got or None

    return _start("gather_object", plan, group, allow, trusted)


def scatter_object(
    objs: Sequence[T] | None,
    src: int,
    *,
    group: ProcessGroup | None = None,
    allow: Iterable[type] = (),
    trusted: bool = False,
) -> Future[T]:
    """On each rank, its entry of `src`'s `objs`. The others' `objs` is ignored."""

    def plan(group: Any) -> _Plan:
        root, size = rank_in(group, src), group.size()

        def call(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return dist.scatter(outputs[0], inputs or None, src, group, async_op=True)

        def values() -> Sequence[T]:
            if not isinstance(objs, Sequence) or len(objs) != size:
                raise ValueError(f"scatter_object takes a list of {size} values, one for each rank")
            return objs

        sends = root == group.rank()
        pattern = Pattern(call, (root,), size if sends else 0, root, shares=size)
        return pattern, pattern, values if sends else list, _only

    return _start("scatter_object", plan, group, allow, trusted)


def _only(values: list[T]) -> T:
    return values[0]


def _to_all(group: Any) -> Pattern:
    def call(inputs: list[Tensor], outputs: list[Tensor]) -> Any:
        return dist.all_gather(outputs, inputs[0], group, async_op=True)

    return Pattern(call, range(group.size()))


def _start(
    name: str, plan: Callable[[Any], _Plan], group: Any, allow: Iterable[type], trusted: bool
) -> Future[Any]:
    future: Future[Any] = Future()
    group = find_group(group)
    if group is None:
        warnings.warn(f"{name} was called on a rank that is not in the group", stacklevel=3)
        future._set_host_result(None)
        return future
    codec = Codec(allow, trusted, max_bytes=_MAX_BYTES) if allow or trusted else _PLAIN
    first, second, values, result = plan(group)
    Steps(Exchange(name, group, codec, future).run(first, second, values, result), future, name)
    return future
