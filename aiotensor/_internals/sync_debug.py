"""torch's sync debug mode, in which every CUDA operation that waits for the device warns.

It is the only way to hear of the waits inside torch's operations. The public setter,
`torch.cuda.set_sync_debug_mode`, would start CUDA, and the private one does not. The warnings are
caught by a filter whose "pattern" is an object of ours: unlike `warnings.showwarning`, that is
asked every time, whatever the program's other filters would do with the warning.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from aiotensor._internals import startup_check

_C: Any = torch._C

# How torch's two warnings begin: at each wait, and when the mode is set.
_SYNC = "called a synchronizing CUDA operation"
_PROTOTYPE = "Synchronization debug mode is a prototype"

with startup_check("torch's sync debug mode"):
    if torch.backends.cuda.is_built():
        _ = _C._cuda_get_sync_debug_mode, _C._cuda_set_sync_debug_mode


class _SyncWarnings:
    """A warning filter's pattern. Python matches it on the thread that warns, inside the call."""

    pattern = f"{_SYNC}|{_PROTOTYPE}"

    def __init__(self, on_wait: Callable[[], None], hide: bool) -> None:
        self._on_wait, self._hide = on_wait, hide

    def match(self, text: str) -> bool:
        if text.startswith(_SYNC):
            self._on_wait()
        return self._hide and text.startswith((_SYNC, _PROTOTYPE))


@contextmanager
def sync_debug_mode(on_wait: Callable[[], None]) -> Iterator[None]:
    """Call `on_wait` on any thread that waits. A mode that the user has set is left as it is."""
    ours = not _C._cuda_get_sync_debug_mode()
    entry = ("ignore", _SyncWarnings(on_wait, hide=ours), UserWarning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        if ours:
            _C._cuda_set_sync_debug_mode(1)
        yield
    finally:
        if ours:
            _C._cuda_set_sync_debug_mode(0)
        current: Any = warnings.filters
        for each in (filters, current):  # `catch_warnings` swaps the list for a copy.
            with suppress(ValueError):
                each.remove(entry)
