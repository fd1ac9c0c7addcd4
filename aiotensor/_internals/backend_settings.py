"""torch's process-wide settings that change results, which a pool's worker takes from its parent.

A worker must compute what its parent would. torch has no call that lists these settings, and the
attributes of `torch.backends` overlap, so that copying them one by one sets some wrongly. The
getters and setters behind them, in `torch._C`, are copied here in a fixed order.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from aiotensor._internals import startup_check

_FLAGS = (
    # The three older ways to choose float32's precision overlap, and so go from broad to narrow.
    "float32_matmul_precision",
    "cublas_allow_tf32",
    "cudnn_allow_tf32",
    "onednn_allow_tf32",
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
    "cpu_allow_fp16_reduced_precision_reduction",
    "math_sdp_allow_fp16_bf16_reduction",
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "cudnn_depthwise_kernel",
    "mkldnn_enabled",
    "mkldnn_deterministic",
    "miopen_immediate",
    "nnpack_enabled",
    "deterministic_fill_uninitialized_memory",
    "sdp_priority_order",
    "blas_preferred_backend",
    "linalg_preferred_backend",
    "rocm_fa_preferred_backend",
    "qengine",
)
"""Each has a `_get_` and a `_set_` in `torch._C`, behind its attribute of `torch.backends`."""


def _settings() -> Iterator[tuple[str, Callable[[], Any], Callable[..., Any]]]:
    """Each name, getter and setter, in the order in which to set them. A tuple is arguments."""
    private: Any = torch._C
    backends: Any = torch.backends
    yield "default dtype", torch.get_default_dtype, torch.set_default_dtype
    yield "deterministic", _deterministic, _set_deterministic
    yield "flush denormal", lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal
    for flag in _FLAGS:
        if getter := getattr(private, f"_get_{flag}", None):  # Some are newer than torch 2.9.
            yield flag, getter, getattr(private, f"_set_{flag}")
    operations = [(b, op) for b in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
    for where in [("generic", "all"), *operations]:
        getter = partial(private._get_fp32_precision_getter, *where)
        yield f"{where} precision", getter, partial(private._set_fp32_precision_setter, *where)
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        getter = getattr(backends.cuda, f"{kernel}_sdp_enabled")
        yield f"{kernel} attention", getter, getattr(backends.cuda, f"enable_{kernel}_sdp")
    yield "fast path", backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled
    for name in ("enabled", "strategy"):
        einsum = backends.opt_einsum
        yield f"einsum {name}", partial(getattr, einsum, name), partial(setattr, einsum, name)
    for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion"):
        getter, setter = (getattr(torch.__future__, f"{verb}_{name}") for verb in ("get", "set"))
        yield name, getter, setter


def _deterministic() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _set_deterministic(mode: bool, warn_only: bool) -> None:
    torch.use_deterministic_algorithms(mode, warn_only=warn_only)


def read_settings() -> dict[str, Any]:
    values = {}
    for name, getter, _ in _settings():
        # The older getters of precision raise once the newer setters have been used.
        with suppress(RuntimeError):
            values[name] = getter()
    return values


def write_settings(values: dict[str, Any]) -> None:
    """Set those that differ: some setters import much, or warn."""
    for name, getter, setter in _settings():
        if name not in values:
            continue
        value = values[name]
        with suppress(RuntimeError):
            if getter() == value:
                continue
        setter(*value) if type(value) is tuple else setter(value)


with startup_check("torch's backend settings"):
    # Only that each getter and setter is there: a getter may ask CUDA about its devices.
    if not any(name == "cudnn_benchmark" for name, _, _ in list(_settings())):
        raise AttributeError("torch._C has no _get_cudnn_benchmark")
