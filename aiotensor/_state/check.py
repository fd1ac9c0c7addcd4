"""The start-up check that this torch's modes can be seen, put aside and put back."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from aiotensor._internals import fingerprint, startup_check
from aiotensor._internals.modes import Values, moves, read_values
from aiotensor._state.modes import refresh_views
from aiotensor._state.snapshot import default_modes

_CONTEXTS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu"),
    "torch.device": partial(torch.device, "meta"),
    "saved_tensors_hooks": partial(saved_tensors_hooks, torch.clone, torch.clone),
}


def check_torch() -> None:
    """Raise `AiotensorError`, rather than let tasks share state on a torch that has changed."""
    with startup_check("torch's modes"), default_modes():
        default = read_values()
        for name, context in _CONTEXTS.items():
            with context():
                inside = read_values()
                if inside == default:
                    raise RuntimeError(f"{name} can't be seen")
                with _visiting(inside, default):
                    pass
        changes = [partial(_visiting, default, each) for each in default.variations()]
        fingerprint.calibrate(changes)
    refresh_views()


@contextmanager
def _visiting(here: Values, there: Values) -> Iterator[None]:
    _go(here, there)
    yield
    _go(there, here)


def _go(old: Values, new: Values) -> None:
    for move in moves(old, new):
        move()
    for name, wanted, found in zip(Values._fields, new, read_values(), strict=True):
        if wanted != found:
            raise RuntimeError(f"setting {name} to {wanted} gave {found}")
