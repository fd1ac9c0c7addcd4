"""Which other arguments let calls share a batch.

A batch runs with one caller's other arguments, so equal keys must mean that no function could tell
the arguments apart. That is stricter than `==`. In doubt keys differ, which only costs batching.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy
import torch

from aiotensor._futures.snapshots import AT_A_CALL, digest

_DEPTH = 32
"""What lies deeper than this in an argument is like only itself."""

_BY_VALUE = frozenset({type(None), bool, int, str, bytes})


class _Itself:
    """Equal only for one object, which it keeps so that no other takes its `id`."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self.value is other.value


def argument_key(value: object) -> Hashable:
    """Equal for arguments that may stand for each other. `1`, `1.0` and `True` may not.

    It is a snapshot, so what a caller or the function later does to `value` changes no group.
    """
    return _key(value, {}, 0)


def _key(value: Any, seen: dict[int, tuple[int, object]], depth: int) -> Hashable:
    kind: Any = type(value)
    if kind in _BY_VALUE:
        return kind, value
    if isinstance(value, float | complex | numpy.inexact):
        return kind, repr(value)  # NaN is like NaN, and -0.0 is unlike 0.0.
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return _Itself(value), digest(value, AT_A_CALL)
    if depth > _DEPTH:
        return _Itself(value)
    if id(value) in seen:  # Met before, or a cycle: its number stands for it.
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if kind in (list, dict, set, frozenset) or isinstance(value, tuple):
        parts = value.items() if kind is dict else value
        return kind, *[_key(each, seen, depth + 1) for each in parts]
    try:
        hash(value)
    except TypeError:
        pass
    else:
        return kind, value
    try:
        # Keyed by all that a copy would be made from, as comparing with `==` would be quadratic.
        recipe = [list(x) if isinstance(x, Iterator) else x for x in value.__reduce_ex__(4)[1:]]
    except Exception:
        return _Itself(value)
    return kind, _key(recipe, seen, depth + 1)
