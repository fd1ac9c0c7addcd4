"""Whether a tensor is only the host memory that it points to, from one word of its `TensorImpl`.

That word is its dispatch keys. The public way takes five questions, and `is_neg` among them drops
the GIL. A thread that launches kernels would take it, so that the loop waited for that thread once
for each tensor that it sends. torch's private `_dispatch_keys` makes an object for each answer.

Where the word lies is found at start-up, by comparing with `_dispatch_keys` for unlike tensors.
"""

from operator import attrgetter

import torch

from aiotensor._internals import startup_check
from aiotensor._internals.address_space import ADDRESS_SPACE

_SEARCHED = 256
"""Bytes. A choice: more than the 26 words that `TensorImpl.h` allows the class."""


def find_field(known: dict[int, int]) -> memoryview:
    """A view whose item `address >> 3` is one word of the C++ object at `address`.

    `known` has that word for some objects, by their addresses.
    """
    for offset in range(8, _SEARCHED, 8):
        rest = ADDRESS_SPACE[offset - 1 :]
        words = rest[: len(rest) & -8].cast("Q")
        if all(words[address >> 3] == word for address, word in known.items()):
            return words
    raise ValueError("it is not among the object's fields")


def _keys(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def _samples() -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Ordinary tensors, and others."""
    ordinary = []
    for inference in False, True:
        with torch.inference_mode(inference):
            ordinary.append(torch.empty(1, device="cpu"))
    numbers = torch.zeros(1, dtype=torch.complex64, device="cpu")
    return ordinary, [numbers.conj(), numbers.conj().imag, torch.empty(1, device="meta")]


def _find() -> tuple[memoryview, frozenset[int]]:
    ordinary, others = _samples()
    keys = frozenset(map(_keys, ordinary))
    if not keys.isdisjoint(map(_keys, others)):
        raise ValueError("a tensor that is more than its memory has an ordinary one's keys")
    return find_field({impl_of(each): _keys(each) for each in ordinary + others}), keys


with startup_check("reading a tensor's dispatch keys"):
    impl_of = attrgetter("_cdata")
    """The address of a tensor's `TensorImpl`."""
    KEYS, ORDINARY = _find()
    """`KEYS[impl_of(tensor) >> 3]` is in `ORDINARY` for a strided host tensor, if it is not nested,
    quantized, conjugated or negated, and nothing intercepts its operations."""
