"""Copying an item at its call, and finding its `Form`.

This runs on the loop for every call, so an item like an earlier one costs one test, one copy and
one look-up. A small host tensor is copied as `bytes`: that keeps the GIL, which a thread that
launches kernels would otherwise take, and a batch of them is then packed in one call.
"""

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from aiotensor._batching.collate import (
    MOST_FORMS,
    Column,
    Entry,
    Form,
    Layout,
    flatten,
    is_plain,
    name_of,
    paths_of,
    round_up,
)
from aiotensor._batching.spare import SpareMemory
from aiotensor._codec import EncodedItem
from aiotensor._futures.snapshots import copy_array
from aiotensor._internals.address_space import ADDRESSED_BYTES, bytes_of
from aiotensor._internals.extents import address_of, require_elements
from aiotensor._internals.tensor_guards import guard_like
from aiotensor._internals.tensor_keys import KEYS, ORDINARY, impl_of
from aiotensor._state import default_modes

_SMALL = 32 << 10
"""Bytes. glibc hands a batch of larger blocks back, and faulting them in costs more than a copy."""
_MOST_EXPECTED = 4
"""Kinds of item, or modes, that may alternate at full speed. Few, as they are tried in turn."""


class _Expected(NamedTuple):
    """How to know items like an earlier one, which held nothing but ordinary host tensors."""

    kind: type
    keys: list[Any] | None
    leaves: int
    are_alike: Callable[..., bool]
    layout: Layout


class Collator:
    """Copies the items of one queue, and knows which can share a batch."""

    def __init__(self, pad: Any, pins: bool) -> None:
        self._pad, self.spare = pad, SpareMemory(pins)
        self._forms: dict[Hashable, Form] = {}
        self._layouts: dict[Hashable, Layout] = {}
        self._expected: list[_Expected] = []
        """The latest first."""

    def capture(self, item: Any, private: bool) -> tuple[Form, list[Entry]]:
        """An item's form, and its tensors as they are now. Nobody else holds a `private` item."""
        kind, known = type(item), None
        for its_kind, keys, count, are_alike, layout in self._expected:
            if kind is not its_kind:
                continue
            if keys is None:
                leaves = (item,) if kind is Tensor else item
            else:
                leaves = (*item.values(),) if [*item] == keys else ()
            if len(leaves) == count and are_alike(*leaves):
                entries: list[Entry] = []
                key: tuple[Any, ...] = (layout,)
                for leaf in leaves:
                    start, nbytes = address_of(leaf) - 1, leaf.nbytes
                    if start < 0:
                        require_elements(leaf)
                    key += (nbytes,)
                    entries.append(
                        ADDRESSED_BYTES[start : start + nbytes] if nbytes < _SMALL else leaf
                    )
                if (form := self._forms.get(key)) is not None:
                    if not (form.small or private):
                        entries = [
                            e if isinstance(e, bytes) else self.spare.copy(e) for e in entries
                        ]
                    return form, entries
                known = layout
                break
        signature, elements = (
            (item.signature, item.elements) if kind is EncodedItem else _read(item)
        )
        if (form := self._forms.get(signature)) is not None:
            return form, elements
        if kind is EncodedItem:
            item, private = item.build(), True
        with default_modes():
            form, tensors = self._find_form(item)
            entries = [self._copy(tensor, private) for tensor in tensors]
        if signature is not None and form.small:
            self._remember(signature, form)
        elif all(map(is_plain, tensors)):
            self._expect_more_like(item, form, tensors, form.layout is known)
        return form, entries

    def _find_form(self, item: Any) -> tuple[Form, list[Tensor]]:
        if isinstance(item, Tensor):
            structure, tensors = None, [item]
        else:
            structure = flatten(item, leaves := list[Any]())
            tensors = _one_sentence(item, [*map(_as_tensor, leaves, paths_of(structure))])
        key: Hashable = ..., structure, *map(_traits, tensors)
        if (form := self._forms.get(key)) is None:
            self._remember(key, form := self._form(structure, tensors))
        return form, tensors

    def _expect_more_like(self, item: Any, form: Form, tensors: list[Tensor], known: bool) -> None:
        """In the caller's modes. `tensors` are those of `item`, as `_find_form` gave them.

        Of a `known` item, only the lengths are new.
        """
        (keys, leaves), layout, free = _opened(item), form.layout, []
        if len(leaves) != len(tensors):
            return
        for leaf, tensor, column in zip(leaves, tensors, layout.columns, strict=True):
            if type(leaf) is not Tensor or not (_is_its_bytes(leaf) and leaf.numel()):
                return
            if leaf is not tensor and (leaf.nbytes >= _SMALL or leaf.nbytes != tensor.nbytes):
                return
            free.append(leaf.dim() - tensor.dim() if column.filler else None)
        self._remember((layout, *[each.nbytes for each in leaves]), form)
        if not known:
            latest = _Expected(type(item), keys, len(leaves), guard_like(leaves, free), layout)
            self._expected = [latest, *self._expected][:_MOST_EXPECTED]

    def _remember(self, key: Hashable, form: Form) -> None:
        if len(self._forms) >= MOST_FORMS:
            self._forms.clear()
        self._forms[key] = form

    def _form(self, structure: Hashable, tensors: list[Tensor]) -> Form:
        paths = [*paths_of(structure)]
        pads = [self._pad_at(path) for path in paths]
        if not paths or (isinstance(self._pad, Mapping) and all(pad is None for pad in pads)):
            found = ", ".join(map(name_of, paths[:8])) or "no tensor"
            raise ValueError(f"pad={self._pad!r} applies to nothing in an item with {found}")
        columns = tuple(map(_column, tensors, map(_filler, tensors, pads, paths)))
        if len(self._layouts) >= MOST_FORMS:
            self._layouts.clear()
        layout = self._layouts.setdefault((structure, columns), Layout(structure, columns))
        lengths = [len(t) if c.filler else 0 for t, c in zip(tensors, columns, strict=True)]
        return Form(
            layout,
            tuple(lengths),
            round_up(max(lengths)) if layout.padded else 0,
            all(map(_fits_bytes, tensors)),
        )

    def _pad_at(self, path: tuple[Any, ...]) -> Any:
        pad = self._pad
        for key in path:
            if isinstance(pad, Mapping):
                pad = pad.get(key)
        return None if isinstance(pad, Mapping) else pad

    def _copy(self, tensor: Tensor, private: bool) -> Entry:
        require_elements(tensor)
        plain = is_plain(tensor)
        if plain and tensor.nbytes < _SMALL:
            if not _is_its_bytes(tensor):
                tensor = tensor.new_empty(tensor.shape).copy_(tensor)
            return bytes_of(tensor).tobytes()
        if private:
            return tensor
        copied: Tensor = self.spare.like(tensor).copy_(tensor) if plain else copy_array(tensor)
        return copied


_traits = attrgetter("__class__", "device", "layout", "requires_grad", "dtype", "shape")


def _is_its_bytes(tensor: Tensor) -> bool:
    """Whether its memory is its elements in order: not conjugated, negated, or left unallocated."""
    return KEYS[impl_of(tensor) >> 3] in ORDINARY and tensor.is_contiguous()


def _fits_bytes(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.nbytes < _SMALL


def _opened(item: Any) -> tuple[list[Any] | None, Sequence[Any]]:
    """An item's keys, if it has any, and what it holds at the first level."""
    if isinstance(item, Mapping):
        return [*item], [*item.values()]
    return None, item if isinstance(item, tuple) else (item,)


def _read(item: Any) -> tuple[Hashable, list[Any]]:
    """As for an `EncodedItem`, if it holds only small arrays and lists of integers. Or else None.

    That is what tokenizers give.
    """
    (keys, leaves), elements = _opened(item), []
    signature: list[Any] = [type(item), *(keys or ())]
    for leaf in leaves:
        if type(leaf) is numpy.ndarray and leaf.nbytes < _SMALL:
            signature += leaf.dtype.str, leaf.shape
            elements.append(leaf.tobytes())
        elif type(leaf) is list and leaf and type(leaf[0]) is int:
            signature += list, len(leaf)
            try:
                elements.append(array("q", leaf).tobytes())
            except (TypeError, OverflowError):
                return None, []
        else:
            return None, []
    return tuple(signature), elements


def _one_sentence(item: Any, tensors: list[Tensor]) -> list[Tensor]:
    """Asked for tensors, a tokenizer of `transformers` gives a batch even for one sentence."""
    if not hasattr(item, "n_sequences") or not tensors or tensors[0].dim() < 2:
        return tensors
    if len(tensors[0]) != 1:
        raise ValueError(f"an item is one sentence, but this {type(item).__name__} has several")
    return [each[0] for each in tensors]


def _as_tensor(leaf: Any, path: tuple[Any, ...]) -> Tensor:
    """Tokenizers give arrays and lists of numbers too."""
    if isinstance(leaf, Tensor):
        return leaf
    try:
        return torch.tensor(leaf.copy() if isinstance(leaf, numpy.ndarray) else leaf)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(
            f"{name_of(path)} is a {type(leaf).__name__} that makes no tensor, so it can't be "
            f"padded ({error}): leave it out, or use collate="
        ) from None


def _filler(tensor: Tensor, pad: Any, path: tuple[Any, ...]) -> bytes | None:
    if pad is None or not tensor.dim():
        return None
    problem = f"{name_of(path)} is {tensor.dtype}, which can't hold pad={pad!r}"
    try:
        element = torch.full((1,), pad, dtype=tensor.dtype)
    except (RuntimeError, OverflowError) as error:
        raise ValueError(f"{problem} ({error})") from None
    if not (element.is_floating_point() or element.is_complex() or element.item() == pad):
        raise ValueError(problem)
    return bytes(bytes_of(element))


def _column(tensor: Tensor, filler: bytes | None) -> Column:
    shape = tuple(tensor.shape)[bool(filler) :]
    traits = tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad
    return Column(type(tensor), *traits, shape, filler)
