"""Capturing a CUDA graph through the driver, and seeing the operations that go into it.

`torch.cuda.CUDAGraph` puts the default random generator in capture mode, for all threads: while it
captures, `torch.randn` fails on any other, and after a failed capture it fails for good. So the
driver captures here, and torch is only told to allocate from a private pool meanwhile, as its
compiler does. A random operation then can't be captured, which suits a graph that must equal an
eager run.

As in `gpu_calls`, the check at start-up only sees that the CUDA calls exist.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from aiotensor._internals import startup_check
from aiotensor._internals.gpu_calls import cuda_call, driver
from aiotensor._internals.modes import hide_from_compiler

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED: no other thread's call is refused for its sake.

with startup_check("torch's private memory pools and dispatch modes"):
    from torch.utils._python_dispatch import TorchDispatchMode

    begin_pool: Callable[[int, Any], None] = cuda_call("_cuda_beginAllocateCurrentStreamToPool")
    """The current stream allocates from this pool until `end_pool`. Each needs a `release_pool`."""
    end_pool: Callable[[int, Any], None] = cuda_call("_cuda_endAllocateToPool")
    release_pool: Callable[[int, Any], None] = cuda_call("_cuda_releasePool")

    TO_COPY = torch.ops.aten._to_copy
    """The operator behind `to` and `cpu`."""
    _push, _pop = torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack


class Executable:
    """An instantiated graph. CUDA frees it once its last launch has ended."""

    def __init__(self, handle: ctypes.c_void_p) -> None:
        self._handle, self._launch = handle, driver().cuGraphLaunch
        weakref.finalize(self, driver().cuGraphExecDestroy, handle).atexit = False

    def launch(self, stream: int) -> None:
        _check(self._launch(self._handle, ctypes.c_void_p(stream)))


def capture(stream: int, fn: Callable[[], object]) -> Executable:
    """The work that `fn` enqueues on the stream with this handle, whose device is current."""
    cuda = ctypes.CDLL("libcuda.so.1")  # These calls may block, so not `driver()`.
    on, graph, handle = ctypes.c_void_p(stream), ctypes.c_void_p(), ctypes.c_void_p()
    _check(cuda.cuStreamBeginCapture_v2(on, _RELAXED))
    try:
        try:
            fn()
        finally:
            status = cuda.cuStreamEndCapture(on, ctypes.byref(graph))
        _check(status)
        _check(cuda.cuGraphInstantiateWithFlags(ctypes.byref(handle), graph, ctypes.c_uint64(0)))
    finally:
        if graph:
            cuda.cuGraphDestroy(graph)
    return Executable(handle)


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()}")


Observer = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Is given each operator with its arguments, and runs it."""


class _Observing(TorchDispatchMode):
    supports_higher_order_operators = True
    observer: Observer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler. `hide_from_compiler` does as well.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", None) is not torch.ops.aten.to:
            return self.observer(func, args, kwargs or {})
        with observing(self.observer):  # Inference mode leaves `to` whole.
            return func.decompose(*args, **kwargs or {})


hide_from_compiler(_Observing.__torch_dispatch__)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Pass this thread's operations through `observer`. Compiled code stays compiled.

    Entering the mode with `with` would also set flags that all threads share.
    """
    mode = _Observing()  # type: ignore[no-untyped-call]
    mode.observer = observer
    _push(mode)
    try:
        yield
    finally:
        _pop(None)
