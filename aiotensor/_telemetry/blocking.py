"""Noticing the calls that make a thread wait for a device, without changing what they do.

torch's sync debug mode tells of the waits inside its CUDA operations. Explicit waits and
"non-blocking" copies, which it misses, are wrapped.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import MethodDescriptorType, MethodType
from typing import Any, Literal, TypeAlias

import torch

from aiotensor import _device
from aiotensor._device.simulated import SimulatedDevices

Cause: TypeAlias = Literal["operation", "synchronize", "wait", "pageable"]
Notice: TypeAlias = Callable[[Cause], None]

_C: Any = torch._C
_SYNC = "called a synchronizing CUDA operation"
_PROTOTYPE = "Synchronization debug mode is a prototype"
_STAGED_BYTES = 1 << 20
"""The driver takes a smaller pageable copy into its own buffer, and returns."""


@contextmanager
def watching(notice: Notice) -> Iterator[None]:
    """Call `notice` on any thread that waits, from inside the call that does."""
    with ExitStack() as stack:
        for owner, name, cause in _explicit_waits():
            if hasattr(owner, name):
                stack.enter_context(_wrapped(owner, name, functools.partial(_wait, notice, cause)))
        for name in ("to", "cuda", "copy_"):
            stack.enter_context(
                _wrapped(torch.Tensor, name, functools.partial(_copy, notice, name))
            )
        if _device.backend.type == "cuda":
            stack.enter_context(_sync_debug_mode(notice))
        yield


def _explicit_waits() -> Iterator[tuple[Any, str, Cause]]:
    yield SimulatedDevices, "synchronize", "operation"  # Every simulated wait ends there.
    yield _C, "_cuda_synchronize", "synchronize"
    yield _C, "_accelerator_synchronizeDevice", "synchronize"
    yield torch.cuda.Stream, "synchronize", "synchronize"
    yield torch.cuda.Event, "synchronize", "synchronize"
    yield _C.Future, "wait", "wait"
    yield getattr(torch.distributed, "Work", None), "wait", "wait"
    if (cupy := sys.modules.get("cupy")) is not None:
        for owner in (cupy.cuda.Event, cupy.cuda.Stream, cupy.cuda.ExternalStream):
            yield owner, "synchronize", "synchronize"


def _wait(notice: Notice, cause: Cause, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A future that is done, as in its own callback, holds nobody up.
    if not (args and isinstance(args[0], _C.Future) and args[0].done()):
        notice(cause)
    return original(*args, **kwargs)


def _copy(notice: Notice, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    source, backend = args[1] if name == "copy_" and len(args) > 1 else args[0], _device.backend
    if (
        type(source) in (torch.Tensor, torch.nn.Parameter)
        and type(result) in (backend.tensor_type, torch.nn.Parameter)
        and source.is_cpu
        and source.layout is torch.strided
        and backend.device_of(result) is not None
        and source.numel() * source.element_size() > _STAGED_BYTES
        and not backend.is_pinned(source)
    ):
        notice("pageable")
    return result


class StandIn:
    """Equal to its original, since subclasses and the compiler keep tables of torch's methods."""

    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._around = original, around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The compiler's table, made once, takes whatever is an instance of this class."""
        return MethodDescriptorType if type(self._original) is MethodDescriptorType else StandIn

    def __eq__(self, other: object) -> bool:
        return bool(self._original == getattr(other, "_original", other))

    def __hash__(self) -> int:
        return hash(self._original)


@contextmanager
def _wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, StandIn(getattr(owner, name), around))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


class _SyncWarnings:
    """A warning filter's pattern. Python matches it on the thread that warns, inside the call."""

    pattern = f"{_SYNC}|{_PROTOTYPE}"

    def __init__(self, notice: Notice, hide: bool) -> None:
        self._notice, self._hide = notice, hide

    def match(self, text: str) -> bool:
        if text.startswith(_SYNC):
            self._notice("operation")
        return self._hide and text.startswith((_SYNC, _PROTOTYPE))


@contextmanager
def _sync_debug_mode(notice: Notice) -> Iterator[None]:
    """The public setter would start CUDA. A mode that the user has set is left as it is."""
    ours = not _C._cuda_get_sync_debug_mode()
    entry = ("ignore", _SyncWarnings(notice, hide=ours), UserWarning, None, 0)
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
