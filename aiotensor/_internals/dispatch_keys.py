"""Whether a tensor is only the host memory that it points to, in one question.

The public way takes five, and `is_neg` among them drops the GIL. A thread that launches kernels
would take it, so that the loop waited for that thread once for each tensor that it sends.
"""

import torch

from aiotensor._internals import startup_check


def _ordinary_keys() -> frozenset[int]:
    keys = set()
    for inference in False, True:
        with torch.inference_mode(inference):
            keys.add(keys_of(torch.empty(1, device="cpu")).raw_repr())
    return frozenset(keys)


def _check() -> None:
    numbers = torch.zeros(1, dtype=torch.complex64, device="cpu")
    others = numbers.conj(), numbers.conj().imag, torch.empty(1, device="meta")
    if any(keys_of(other).raw_repr() in ORDINARY for other in others):
        raise ValueError("a tensor that is more than its memory has an ordinary one's keys")


with startup_check("reading a tensor's dispatch keys"):
    keys_of = torch._C._dispatch_keys
    ORDINARY = _ordinary_keys()
    """The `raw_repr` of a strided host tensor's keys, if it is not nested, quantized, conjugated
    or negated, and nothing intercepts its operations."""
    _check()
