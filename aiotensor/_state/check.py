"""A start-up check that this torch's modes can be seen, put aside and put back."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

from aiotensor._state.modes import read_modes, read_values, switch_modes, unsupported_torch
from aiotensor._state.state import neutral

_CONTEXTS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "the default device": lambda: torch.device("meta"),
    "saved_tensors_hooks": lambda: saved_tensors_hooks(torch.clone, torch.clone),
    "disable_saved_tensors_hooks": lambda: disable_saved_tensors_hooks("checking"),
}


@functools.cache
def check_torch() -> None:
    """Raise `AiotensorError` rather than let tasks share state on a torch that has changed."""
    with neutral():
        for name, context in _CONTEXTS.items():
            try:
                sound = _swaps(context)
            except Exception as error:
                raise unsupported_torch(f"{name}: {error!r}") from error
            if not sound:
                raise unsupported_torch(f"{name} can't be swapped out and back in")


def _swaps(context: Callable[[], AbstractContextManager[Any]]) -> bool:
    outside = read_modes()
    with context():
        inside = read_modes()
        noticed = inside != outside and inside.holds()
        switch_modes(inside, outside)
        left = read_values() == outside.values
        switch_modes(outside, inside)
        returned = read_values() == inside.values
    return noticed and left and returned and outside.holds()
