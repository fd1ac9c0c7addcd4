"""What a program may do to a tensor of ones just after it has lent it."""

import numpy as np
import torch

SIZE = 9 << 20
"""Elements. malloc always maps this much on its own, so reading it once freed is a segfault."""


def torchs(size):
    return torch.ones(size), None


def inferred(size):
    with torch.inference_mode():
        return torch.ones(size), None


def over_numpy(size):
    array = np.ones(size, np.float32)
    return torch.from_numpy(array), array


def under_numpy(size):
    tensor = torch.ones(size)
    return tensor, tensor.numpy()


def half_of_a_buffer(size):
    return torch.ones(2, size).unbind()


def write_one(tensor, _):
    with torch.inference_mode():
        tensor[-2] = 5


def write_the_other(_, other):
    other[-2] = 5


def new_data(tensor, _):
    tensor.data = tensor.data.half()


CASES = {
    # How the tensor is made, what is then done, and whether that may be refused.
    "nothing": (torchs, lambda x, _: x.sum(), False),
    "read through numpy": (torchs, lambda x, _: x.numpy().sum(), False),
    "half": (torchs, new_data, False),
    "write": (torchs, write_one, True),
    "write through data": (torchs, lambda x, _: x.data.add_(1), True),
    "set_": (torchs, lambda x, _: x.set_(torch.zeros(1)), True),
    "resize_": (torchs, lambda x, _: x.resize_(2 * len(x)).zero_(), True),
    "free the storage": (torchs, lambda x, _: x.untyped_storage().resize_(0), True),
    "shrink the storage": (torchs, lambda x, _: x.untyped_storage().resize_(64), True),
    "share_memory_": (torchs, lambda x, _: x.share_memory_(), True),
    "write an inference tensor": (inferred, write_one, False),
    "write the array beneath": (over_numpy, write_the_other, False),
    "write an array on top": (under_numpy, write_the_other, False),
    "write the other half": (half_of_a_buffer, write_the_other, False),
}
