"""torch's process-wide settings that change results, which a pool's worker takes from its parent.

A worker must compute what its parent would. torch has no call that lists these settings, and the
attributes of `torch.backends` overlap, so that copying them one by one sets some wrongly. The
getters and setters behind them, in `torch._C`, are copied here in a fixed order.

The parent must notice a change before its next call, and asking for every setting takes 5 µs. Most
are fields of one C++ object, `at::Context`, so `SettingsWatch` compares that object's bytes,
without interpreting them, and asks only for the rest.
"""

import copy
import ctypes
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from operator import call
from pathlib import Path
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

_COMPILER_CONFIGS = (
    *("torch._dynamo.config", "torch._inductor.config"),
    *("torch._functorch.config", "torch.compiler.config"),
)
_GLOBAL_HOOKS = {
    "torch.nn.modules.module": "register_module_",
    "torch.optim.optimizer": "register_optimizer_",
}
"""Where hooks on all modules or optimizers are, and how the functions that add them are named."""
_CONTEXT_TAIL = 64
"""Bytes to take in after the flag that locates `at::Context`. Four small settings follow it."""

_Setting = tuple[str, Callable[[], Any], Callable[..., Any]]
"""A name, a getter and a setter. A value that is a tuple is the setter's arguments."""

_C: Any = torch._C
_backends: Any = torch.backends


def _in_context() -> Iterator[_Setting]:
    """The settings that are fields of `at::Context`."""
    yield "deterministic", _deterministic, _set_deterministic
    for flag in _FLAGS:
        if getter := getattr(_C, f"_get_{flag}", None):  # Some are newer than torch 2.9.
            yield flag, getter, getattr(_C, f"_set_{flag}")
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        getter = getattr(_backends.cuda, f"{kernel}_sdp_enabled")
        yield f"{kernel} attention", getter, getattr(_backends.cuda, f"enable_{kernel}_sdp")


def _elsewhere() -> Iterator[_Setting]:
    yield "default dtype", torch.get_default_dtype, torch.set_default_dtype
    yield "flush denormal", lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal
    operations = [(b, op) for b in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
    for where in [("generic", "all"), *operations]:
        getter = partial(_C._get_fp32_precision_getter, *where)
        yield f"{where} precision", getter, partial(_C._set_fp32_precision_setter, *where)
    yield "fast path", _backends.mha.get_fastpath_enabled, _backends.mha.set_fastpath_enabled
    einsum = _backends.opt_einsum
    for name in ("enabled", "strategy"):
        getter = partial(vars(einsum.m).__getitem__, name)  # The attribute itself takes over 1 µs.
        yield f"einsum {name}", getter, partial(setattr, einsum, name)
    for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion"):
        getter, setter = (getattr(torch.__future__, f"{verb}_{name}") for verb in ("get", "set"))
        yield name, getter, setter


@cache
def _settings() -> list[_Setting]:
    """In the order in which to set them."""
    return [*_in_context(), *_elsewhere()]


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
    """Set those that differ: some setters import much, or warn. The others stay as they are."""
    overlapping = {k: v for k, v in read_settings().items() if "precision" in k or "tf32" in k}
    values = overlapping | values
    for name, getter, setter in _settings():
        if name not in values:
            continue
        value = values[name]
        with suppress(RuntimeError):
            if getter() == value:
                continue
        setter(*value) if type(value) is tuple else setter(value)


@cache
def _context() -> memoryview | None:
    """The bytes of `at::Context`, up to a flag near its end that only controls a warning."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        find = library["_ZN2at13globalContextEv"]
    except (OSError, AttributeError):
        return None
    find.restype = ctypes.c_void_p
    start, shown = find(), _C._debug_only_are_vmap_fallback_warnings_enabled()
    for size in range(_CONTEXT_TAIL, 4096, _CONTEXT_TAIL):  # It has about 1,200 bytes.
        before = ctypes.string_at(start, size)
        _C._debug_only_display_vmap_fallback_warnings(not shown)
        after = ctypes.string_at(start, size)
        _C._debug_only_display_vmap_fallback_warnings(shown)
        if before != after:
            return memoryview((ctypes.c_ubyte * (size + _CONTEXT_TAIL)).from_address(start))
    return None


class SettingsWatch:
    """Tells whether any setting may have changed since this was made."""

    def __init__(self) -> None:
        self._context: Any = _context()
        self._bytes = bytearray(self._context or b"")
        # The precision of "all" shows in that of each operation that it applies to.
        self._getters = [getter for name, getter, _ in _elsewhere() if "'all'" not in name]
        if self._context is None:
            self._context, self._getters = memoryview(b""), [read_settings]
        self._values = list(map(call, self._getters))

    def changed(self) -> bool:
        return self._bytes != self._context or self._values != list(map(call, self._getters))


def read_compiler_configs() -> dict[str, dict[str, Any]]:
    """The options of torch.compile that are not at their defaults, if they are plain values."""
    configs = {}
    for name in sys.modules.keys() & _COMPILER_CONFIGS:
        options = sys.modules[name]._get_dict(skip_default=True).items()
        if plain := {key: value for key, value in options if _is_plain(value)}:
            configs[name] = plain
    return configs


def other_state(in_script: set[str], in_init: set[str]) -> dict[str, list[Any]]:
    """By name, a function and its arguments that repeat torch's global hooks and checks.

    Takes the names that the script and `init` use. Hooks that `init` adds too would run twice.
    """
    calls: dict[str, list[Any]] = {}
    for module, registrar in _GLOBAL_HOOKS.items():
        if not any(name.startswith(registrar) for name in in_init):
            for name, hooks in vars(sys.modules[module]).items():
                if name.startswith("_global_") and (hooks or hooks is False):
                    calls[f"{module}.{name}"] = [_set_global, module, name, copy.copy(hooks)]
    if "add_safe_globals" in in_script:  # Otherwise they are those that libraries add at import.
        safe = torch.serialization.get_safe_globals()
        calls["add_safe_globals"] = [torch.serialization.add_safe_globals, safe]
    checks = (
        torch.distributions.Distribution._validate_args,
        torch.sparse.check_sparse_tensor_invariants.is_enabled(),
        (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
    )
    printing = dict(vars(torch._tensor_str.PRINT_OPTS))
    return calls | {"choice of torch's checks": [_set_checks, *checks, printing]}


def _set_global(module: str, name: str, hooks: Any) -> None:
    if isinstance(hooks, dict):
        getattr(sys.modules[module], name).update(hooks)
    else:
        setattr(sys.modules[module], name, hooks)


def _set_checks(arguments: bool, sparse: bool, anomaly: Any, printing: dict[str, Any]) -> None:
    torch.distributions.Distribution.set_default_validate_args(arguments)
    if sparse:
        torch.sparse.check_sparse_tensor_invariants.enable()
    torch.set_anomaly_enabled(*anomaly)
    vars(torch._tensor_str.PRINT_OPTS).update(printing)


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, tuple, set):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return value is None or type(value) in (bool, int, float, str)


def write_compiler_configs(configs: dict[str, dict[str, Any]]) -> None:
    for name, options in configs.items():
        importlib.import_module(name).load_config(options)


with startup_check("torch's backend settings"):
    # Only that each getter and setter is there: a getter may ask CUDA about its devices.
    if not any(name == "cudnn_benchmark" for name, _, _ in _settings()):
        raise AttributeError("torch._C has no _get_cudnn_benchmark")
    other_state(set(), set())
    _C._debug_only_display_vmap_fallback_warnings(
        _C._debug_only_are_vmap_fallback_warnings_enabled()
    )
