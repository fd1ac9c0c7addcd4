"""torch's per-thread modes as values: read them, see whether they hold, go from one to another.

Every private call that task-local state makes into torch is in this file.
"""

import functools
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from operator import is_
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.utils._device
import torch.utils._python_dispatch

from aiotensor._errors import AiotensorError

Move: TypeAlias = Callable[[], object]


def unsupported_torch(reason: object) -> AiotensorError:
    return AiotensorError(
        f"torch {torch.__version__} has changed the internals that task-local state relies on "
        f"({reason}). Install torch 2.9 to 2.14, or a newer aiotensor."
    )


_torch: Any = torch
try:
    _C = _torch._C
    # Remembers grad mode, every autocast setting and a few process-wide flags; one call compares.
    _SettingsGuard = _C._dynamo.guards.GlobalStateGuard
    # Takes effect when built; its exit, or its destruction, restores what it found.
    _InferenceGuard = _C._InferenceMode
    _AUTOCAST_DEVICES = tuple(_C._autocast_supported_devices())
    _deepen, _undeepen = _C.autocast_increment_nesting, _C.autocast_decrement_nesting
    _inference = _C.is_inference_mode_enabled
    _forward_grad, _set_forward_grad = _C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled
    _threaded, _set_threaded = _C._is_multithreading_enabled, _C._set_multithreading_enabled
    _set_grad = _C._set_grad_enabled
    _function_count, _function_at = _C._len_torch_function_stack, _C._get_function_stack_at
    _push_function, _pop_function = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
    _dispatch_count, _dispatch_at = _C._len_torch_dispatch_stack, _C._get_dispatch_stack_at
    _push_dispatch, _pop_dispatch = _C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack
    _top_hooks = _C._autograd._top_saved_tensors_default_hooks
    _push_hooks = _C._autograd._push_saved_tensors_default_hooks
    _pop_hooks = _C._autograd._pop_saved_tensors_default_hooks
    _hook_ban = _C._autograd._saved_tensors_hooks_get_disabled_error_message
    _ban_hooks = _C._autograd._saved_tensors_hooks_disable
    _allow_hooks = _C._autograd._saved_tensors_hooks_enable
    _tell_compiler = _C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals
    _set_strategy = _C._dynamo.eval_frame.set_code_exec_strategy
    _SKIP = _C._dynamo.eval_frame._FrameAction.SKIP
    _SKIP_WITH_CALLEES = _C._dynamo.eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    _DeviceMode = _torch.utils._device.DeviceContext
    _default_device = _torch._GLOBAL_DEVICE_CONTEXT
except AttributeError as error:
    raise unsupported_torch(error) from error


class Values(NamedTuple):
    """The defaults are torch's."""

    dtypes: tuple[torch.dtype, ...]
    """Autocast's dtype for each device type, enabled or not."""
    autocast: tuple[bool, ...] = (False,) * len(_AUTOCAST_DEVICES)
    nesting: int = 0
    weight_cache: bool = True
    grad: bool = True
    inference: bool = False
    forward_grad: bool = True
    threaded: bool = True
    functions: tuple[Any, ...] = ()
    default_device: Any = None
    """The mode that `set_default_device` made. A `with torch.device` is in `functions` alone."""
    dispatchers: tuple[Any, ...] = ()
    hooks: tuple[tuple[Any, Any], ...] = ()
    hook_ban: str | None = None


class Modes:
    """One immutable set of modes.

    `holds()` is never true unless they are this thread's. It may be false although they are:
    for modes that were derived rather than read, or once a process-wide flag has changed.
    """

    def __init__(self, values: Values, holds: Callable[[], bool] = bool) -> None:
        self.values = values
        self.holds = holds
        self.in_autocast = values.nesting != 0 or True in values.autocast
        # Plain modes hold no object of the user's, so caches may keep them.
        self.plain = not (values.functions or values.dispatchers or values.hooks)

    @cached_property
    def key(self) -> Hashable:
        """Equal for modes that compute alike. Valid while these modes are alive."""
        values = self.values
        return values._replace(
            functions=tuple(
                m.device if type(m) is _DeviceMode else id(m) for m in values.functions
            ),
            default_device=None,
            dispatchers=_ids(values.dispatchers),
            hooks=tuple(map(_ids, values.hooks)),  # type: ignore[arg-type]
        )

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Modes) and self.key == other.key

    @cached_property
    def inherited(self) -> "Modes | None":
        """What a child starts from, if that differs.

        A child never leaves the autocast block that it inherits, so nothing would ever drop the
        weights that it cached.
        """
        if not self.in_autocast or (self.values.nesting == 1 and not self.values.weight_cache):
            return None
        return Modes(self.values._replace(nesting=1, weight_cache=False))

    @cached_property
    def neutral(self) -> "Modes | None":
        """torch's default modes, if these differ."""
        default = Values(self.values.dtypes)
        return None if default == self.values else Modes(default)

    def with_default_device_of(self, other: "Modes") -> "Modes":
        ours, theirs = self.values, other.values
        devices = _device_modes(theirs.functions)
        if devices == _device_modes(ours.functions):
            return self
        rest = tuple(mode for mode in ours.functions if not isinstance(mode, _DeviceMode))
        return Modes(ours._replace(functions=devices + rest, default_device=theirs.default_device))


_RECENT = 8
_recent: tuple[Modes, ...] = ()


def read_modes() -> Modes:
    """This thread's modes."""
    global _recent
    for modes in _recent:
        if modes.holds():
            return modes
    values = read_values()
    modes = Modes(values, _watch(values))
    if modes.plain:
        kept = [old for old in _recent if old.values != values][1 - _RECENT :]
        _recent = tuple(sorted([*kept, modes], key=lambda each: each.neutral is not None))
    return modes


def read_values() -> Values:
    _deepen()
    nesting = _undeepen()
    functions = tuple(map(_function_at, range(_function_count())))
    return Values(
        dtypes=tuple(map(torch.get_autocast_dtype, _AUTOCAST_DEVICES)),
        autocast=tuple(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)),
        nesting=nesting,
        weight_cache=torch.is_autocast_cache_enabled(),
        grad=torch.is_grad_enabled(),
        inference=_inference(),
        forward_grad=_forward_grad(),
        threaded=_threaded(),
        functions=functions,
        default_device=getattr(_default_device, "device_context", None) if functions else None,
        dispatchers=tuple(map(_dispatch_at, range(_dispatch_count()))),
        hooks=_read_hooks(),
        hook_ban=_hook_ban(),
    )


def _read_hooks() -> tuple[tuple[Any, Any], ...]:
    """Only the top of the stack can be seen, and under a ban nothing could be pushed back."""
    hooks: tuple[tuple[Any, Any], ...] = ()
    while (top := _top_hooks(True)) and _hook_ban() is None:
        hooks = (top, *hooks)
        _pop_hooks()
    for pack, unpack in hooks:
        _push_hooks(pack, unpack)
    return hooks


def _watch(values: Values) -> Callable[[], bool]:
    """A test that the thread is still in `values`, which it is in now. It runs at every step."""
    settings_hold = _SettingsGuard().check
    nesting, inference, ban = values.nesting, values.inference, values.hook_ban
    forward_grad, threaded = values.forward_grad, values.threaded
    functions, dispatchers, hooks = values.functions, values.dispatchers, values.hooks
    function_places, dispatch_places = range(len(functions)), range(len(dispatchers))

    def holds() -> bool:
        _deepen()
        return (  # type: ignore[no-any-return]
            _undeepen() == nesting
            and _inference() is inference
            and settings_hold()
            and _forward_grad() is forward_grad
            and _threaded() is threaded
            and (
                _function_count() == len(functions)
                and all(map(is_, functions, map(_function_at, function_places)))
                if functions
                else not _function_count()
            )
            and (
                _dispatch_count() == len(dispatchers)
                and all(map(is_, dispatchers, map(_dispatch_at, dispatch_places)))
                if dispatchers
                else not _dispatch_count()
            )
            and (_read_hooks() == hooks if hooks else not _top_hooks(True))
            and _hook_ban() == ban
        )

    return holds


def switch_modes(source: Modes, target: Modes) -> None:
    """Take this thread, which is in `source`, to `target`."""
    if source is not target:
        plan = _cached_moves if source.plain and target.plain else _moves
        for move in plan(source, target):
            move()


def round_trip(outer: Modes, inner: Modes) -> tuple[list[Move], list[Move]]:
    """The moves from `outer` to `inner`, and back. For one thread, strictly in turn."""
    if outer.values.inference == inner.values.inference:
        return _moves(outer, inner), _moves(inner, outer)
    inference, guards = inner.values.inference, []
    between = Modes(_under_guard(outer.values, inference))
    # The guard's end restores the autograd flags itself.
    flags = {name: getattr(inner.values, name) for name in ("grad", "forward_grad", "threaded")}
    there = [lambda: guards.append(_InferenceGuard(inference)), *_moves(between, inner)]
    return there, [*_moves(inner, Modes(between.values._replace(**flags))), guards.clear]


def _moves(source: Modes, target: Modes) -> list[Move]:
    old, new = source.values, target.values
    moves: list[Move] = []
    if old.inference != new.inference:
        moves.append(partial(_set_inference, new.inference))
        old = _under_guard(old, new.inference)
    if old.grad != new.grad:
        moves.append(partial(_set_grad, new.grad))
    if old.forward_grad != new.forward_grad:
        moves.append(partial(_set_forward_grad, new.forward_grad))
    if old.threaded != new.threaded:
        moves.append(partial(_set_threaded, new.threaded))

    if source.in_autocast:  # The weight cache knows neither tasks nor dtypes.
        moves.append(torch.clear_autocast_cache)
    for before, after, setter in (
        (old.autocast, new.autocast, _C.set_autocast_enabled),
        (old.dtypes, new.dtypes, _C.set_autocast_dtype),
    ):
        if before != after:
            changes = zip(_AUTOCAST_DEVICES, before, after, strict=True)
            moves += [partial(setter, device, now) for device, was, now in changes if was != now]
    if old.weight_cache != new.weight_cache:
        moves.append(partial(torch.set_autocast_cache_enabled, new.weight_cache))
    moves += [_deepen] * (new.nesting - old.nesting) + [_undeepen] * (old.nesting - new.nesting)

    if _ids(old.functions) != _ids(new.functions):
        moves += [_pop_function] * len(old.functions)
        moves += [partial(_push_function, mode) for mode in new.functions]
        devices = _device_modes(new.functions)
        if devices != _device_modes(old.functions):
            device = devices[-1].device if devices else None
            moves.append(partial(setattr, torch.utils._device, "CURRENT_DEVICE", device))
    if old.default_device is not new.default_device:
        moves.append(partial(setattr, _default_device, "device_context", new.default_device))
    if _ids(old.dispatchers) != _ids(new.dispatchers):
        moves += [partial(_pop_dispatch, None)] * len(old.dispatchers)
        moves += [partial(_push_dispatch, mode) for mode in new.dispatchers]
        moves += _dispatch_flag_moves(new.dispatchers)
    if old.hooks != new.hooks or old.hook_ban != new.hook_ban:
        moves += [_allow_hooks] * (old.hook_ban is not None) + [_pop_hooks] * len(old.hooks)
        moves += [partial(_push_hooks, *pair) for pair in new.hooks]
        if new.hook_ban is not None:
            moves.append(partial(_ban_hooks, new.hook_ban, False))
    return moves


_cached_moves = functools.lru_cache(maxsize=128)(_moves)


def _dispatch_flag_moves(dispatchers: tuple[Any, ...]) -> list[Move]:
    """What entering these modes would have told the compiler."""
    intrusive = any(not mode.ignore_compile_internals() for mode in dispatchers)
    flags = {
        "_is_in_torch_dispatch_mode": bool(dispatchers),
        "_is_in_non_infra_torch_dispatch_mode": any(not m.is_infra_mode() for m in dispatchers),
        "_is_in_any_mode_without_ignore_compile_internals": intrusive,
    }
    module = vars(torch.utils._python_dispatch)
    return [partial(module.update, flags), partial(_tell_compiler, intrusive)]


def _under_guard(values: Values, inference: bool) -> Values:
    on = not inference
    return values._replace(inference=inference, grad=on, forward_grad=on, threaded=on)


def _set_inference(enabled: bool) -> None:
    """There is no setter, only guards that restore what they found: two, exited out of order."""
    wanted, keeper = _InferenceGuard(enabled), _InferenceGuard(enabled)
    wanted.__exit__(None, None, None)
    keeper.__exit__(None, None, None)


def _ids(objects: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(map(id, objects))


def _device_modes(functions: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(mode for mode in functions if isinstance(mode, _DeviceMode))


def hide_from_compiler(function: Callable[..., object]) -> None:
    """Keep torch.compile off `function` and its callees, should it run inside compiled code."""
    _set_strategy(function.__code__, _SKIP_WITH_CALLEES)
