"""A container of many host tensors, such as a `state_dict`, written as one column for each trait.

A node for each tensor costs a dozen Python calls between the two ends, which is more than copying
16 KiB. The columns take the tensors that are nothing but their elements, and that have not been met
before. The container's other items are packed as usual after them, so a tied weight is a reference.

Asking each tensor for its traits is most of what is left. So for a container that comes again and
again, one guard compares them all with those that were found before.
"""

from collections.abc import Callable, Sequence
from itertools import chain, compress, count, repeat
from operator import countOf
from typing import Any

from torch import Tensor, frombuffer

from aiotensor._codec.bulk import BULK
from aiotensor._codec.core import Reader, TooDeep, Writer
from aiotensor._codec.layouts import DENSE, DENSE_NAMES, bare_addresses, host_tensor
from aiotensor._codec.wire import LIST, MOST_DIMENSIONS, TENSORS, TUPLE, Node, Part
from aiotensor._internals.address_space import ADDRESS_SPACE
from aiotensor._internals.extents import addresses_of
from aiotensor._internals.tensor_guards import guard_like

_LARGEST_INLINE = 4096
"""Bytes, unless all fit. A choice: the body's room goes to those that cost most as parts."""
_TRAITS = 6
"""About so many cells for each tensor."""

_SIGHTINGS = 8
"""In a row, before a guard is made. A choice: making one takes as long as two checks without it."""
_MOST_KINDS, _MOST_TENSORS = 16, 4096
"""A choice: what is remembered then takes some tens of MiB at worst."""


class _Traits:
    """The columns that don't change from one step's `state_dict` to the next one's."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.names = [DENSE_NAMES[each.dtype] for each in tensors]
        self.shapes = [each.shape for each in tensors]
        self.sizes = [each.nbytes for each in tensors]
        self.sightings = 1
        self.are_alike: Callable[..., bool] | None = None
        """Whether other tensors have these traits, and would pass `bare_addresses` as these did."""


_latest: dict[int, _Traits] = {}
"""By the number of tensors."""


def _learn(tensors: Sequence[Tensor]) -> _Traits:
    traits, before = _Traits(tensors), _latest.get(len(tensors))
    if before is not None and before.shapes == traits.shapes and before.names == traits.names:
        before.sightings += 1
        if before.sightings == _SIGHTINGS:
            before.are_alike = guard_like(tensors, [None] * len(tensors))
    elif len(tensors) <= _MOST_TENSORS:
        if len(_latest) >= _MOST_KINDS:
            _latest.clear()
        _latest[len(tensors)] = traits
    return traits


def pack_tensors(
    writer: Writer, value: Any, pack_others: Callable[[dict[Any, Any]], Node]
) -> Node | None:
    """The node of a list, a tuple or a dict with string keys, if it begins with such tensors.

    `pack_others` gets the remaining items, by key or index.
    """
    is_dict = type(value) is dict
    tensors = [*value.values()] if is_dict else value
    if countOf(map(type, tensors), Tensor) < BULK:
        return None
    traits, others = _latest.get(len(tensors)), {}
    if traits and traits.are_alike and traits.are_alike(*tensors) and not any(map(vars, tensors)):
        addresses = addresses_of(tensors, traits.sizes)
    else:
        addresses, traits = bare_addresses(tensors), None
    numbers = dict(zip(addresses, count(len(writer.numbered))))
    if len(numbers) < len(tensors) or 0 in numbers or not numbers.keys().isdisjoint(writer.at):
        chosen, met = [], {0}
        for label, item, address in zip(value if is_dict else count(), tensors, addresses):  # noqa: B905
            chosen.append(is_new := address not in met and address not in writer.at)
            met.add(address)
            if not is_new:
                others[label] = item
        tensors, addresses = [*compress(tensors, chosen)], [*compress(addresses, chosen)]
        if len(tensors) < BULK:
            return None
        numbers = dict(zip(addresses, count(len(writer.numbered))))
        traits = _Traits(tensors)
    traits = traits or _learn(tensors)
    writer.at |= numbers
    writer.numbered += tensors
    writer.cells += _TRAITS * len(tensors)
    first, data = len(writer.parts), _place(writer, tensors, addresses, traits.sizes)
    form = [*value] if is_dict else TUPLE if type(value) is tuple else LIST
    return [form, traits.names, traits.shapes, data, first, pack_others(others), TENSORS]


def _place(
    writer: Writer, tensors: Sequence[Tensor], addresses: list[int], sizes: list[int]
) -> list[Node]:
    """Each tensor's elements if they go into the body, and None if it has become the next part."""
    parts = map(Part, tensors, sizes, repeat(None), addresses)
    largest = writer.room if sum(sizes) <= writer.room else _LARGEST_INLINE
    data: list[Node] = [None] * len(sizes)
    if min(sizes) > largest:
        writer.parts += parts
        return data
    for at, part in enumerate(parts):
        if largest >= part.nbytes <= writer.room:
            writer.room -= part.nbytes
            data[at] = ADDRESS_SPACE[part.address - 1 : part.address - 1 + part.nbytes]
        else:
            writer.parts.append(part)
    return data


def build_tensors(
    reader: Reader, node: Node, depth: int, build_others: Callable[[dict[Any, Any]], Any]
) -> Any:
    form, names, shapes, data, first, others = node
    if depth < 0:
        raise TooDeep
    sizes = [*chain.from_iterable(shapes)]
    if {*map(type, shapes)} != {list} or max(map(len, shapes)) > MOST_DIMENSIONS:
        raise ValueError("a shape is missing, or has too many dimensions")
    if sizes and ({*map(type, sizes)} != {int} or min(sizes) < 1):
        raise ValueError("a shape has a size that is not positive")
    if type(data) is not list or type(others) is not dict:
        raise ValueError("the elements or other items of a container of tensors are missing")
    memories = reader.take_many(first, data.count(None))
    if len(memories) < len(data):
        parts = iter(memories)
        memories = [next(parts) if each is None else bytearray(memoryview(each)) for each in data]
    items: list[Any] = [
        # Most have one dimension, and this spares them a call.
        frombuffer(memory, dtype=known[0])
        if len(shape) == 1 and shape[0] * (known := DENSE[name])[1] == len(memory)
        else host_tensor(memory, name, shape)
        for memory, name, shape in zip(memories, names, shapes, strict=True)
    ]
    reader.made += items
    is_dict = form not in (LIST, TUPLE)
    if is_dict and (type(form) is not list or {*map(type, form)} != {str}):
        raise ValueError("a dict's keys are missing")
    if others:
        build_others(others)
        labels = form if is_dict else range(len(items) + len(others))
        tensors = items[::-1]
        items = [others.pop(label) if label in others else tensors.pop() for label in labels]
    if form == TUPLE:
        return tuple(items)
    reader.made.append(dict(zip(form, items, strict=True)) if is_dict else items)
    return reader.made[-1]
