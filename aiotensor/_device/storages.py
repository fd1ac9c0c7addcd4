"""Whether memory has users other than the tensors at hand."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

_C: Any = torch._C


def held_elsewhere(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether any tensor but these, which are distinct, is on their memory."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    at_hand = Counter(storage._cdata for storage in storages)
    # A storage's Python object is one more user.
    return any(_C._storage_Use_Count(handle) > count + 1 for handle, count in at_hand.items())
