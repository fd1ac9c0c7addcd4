"""A tensor's memory as bytes, whatever its dtype."""

import ctypes
import sys

import torch

ADDRESS_SPACE = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1)).cast("B")
"""Address n is item n - 1."""

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By item size. A copy as integers keeps every bit, and exists for every dtype."""


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A contiguous host tensor's memory. The caller keeps the tensor alive.

    `Tensor.numpy` is slower, lacks some dtypes, and would leave the user's storage unresizable.
    """
    start = tensor.data_ptr() - 1
    return ADDRESS_SPACE[start : start + tensor.nbytes]
