"""What a careful user of a byte transport writes: pickle 5, with tensor memory out of band."""

import io
import pickle
import warnings
from typing import Any

import torch

# These peers get their tensors without the copy that would make them writable.
warnings.filterwarnings("ignore", "The given buffer is not writable")


def _tensor(memory: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.frombuffer(memory, dtype=dtype)
    return tensor if len(shape) == 1 else tensor.view(shape)


def _reduce(tensor: torch.Tensor) -> Any:
    plain = tensor.contiguous()
    array = (plain.view(torch.int16) if plain.dtype is torch.bfloat16 else plain).numpy()
    return _tensor, (pickle.PickleBuffer(array), tensor.dtype, tuple(tensor.shape))


class _Pickler(pickle.Pickler):
    dispatch_table = {torch.Tensor: _reduce}  # noqa: RUF012


def dumps(value: Any, buffers: list[Any] | None = None) -> bytes:
    """Tensor memory is appended to `buffers` if that is given, and copied in otherwise."""
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=None if buffers is None else buffers.append).dump(value)
    return file.getvalue()
