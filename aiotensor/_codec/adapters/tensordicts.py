"""tensordict's containers, made again by their constructors, which check keys and shapes.

A `tensorclass` needs no adapter: its state is a `TensorDict`. The views of a consolidated one
would arrive apart from their storage, so its entries travel and it is consolidated again.
"""

import copyreg
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import torch

from aiotensor._codec.adapters.table import (
    FAMILIES,
    POINTER,
    Family,
    adapts,
    package_of,
    refuse,
    refuse_additions,
)
from aiotensor._codec.core import describe_type
from aiotensor._codec.wire import Refusal

td: Any = sys.modules["tensordict"]

_STACKS = td.LazyStackedTensorDict, td.NonTensorStack


def _as_pickled(collection: Any) -> Any:
    """A consolidated one, as from pickle: locked only if it was before it was consolidated."""
    reduce: Any = copyreg.dispatch_table[td.TensorDict]
    make, arguments = reduce(collection)
    return make(*arguments)


def _loose(collection: Any) -> tuple[Any, bool, bool]:
    """It or its unconsolidated twin; whether it is locked; and whether it is consolidated."""
    refuse_additions(collection, "stack_dim", "tensordicts", "hook_in", "hook_out")
    if not collection.is_consolidated():
        return collection, collection.is_locked, False
    twin = _as_pickled(collection)
    return twin.copy(), twin.is_locked, True


def _finish(collection: Any, locked: bool, consolidated: bool) -> Any:
    if locked:
        collection.lock_()
    return _as_pickled(collection.consolidate(metadata=True)) if consolidated else collection


def _cost(entries: Any, *rest: Any) -> Iterator[int]:
    """Locking and consolidating reach an entry once for each way to it."""
    consolidated = rest[-1]
    pending = [entries.values() if isinstance(entries, dict) else entries]
    while pending:
        for entry in pending.pop():
            yield POINTER
            if isinstance(entry, torch.Tensor):
                yield entry.numel() * entry.itemsize if consolidated else 0
            elif isinstance(entry, _STACKS):
                pending.append(entry.tensordicts)
            elif td.is_tensorclass(entry) and not isinstance(entry, type):
                pending.append([entry.__getstate__()["tensordict"]])
            elif isinstance(entry, td.TensorDictBase):
                pending.append(entry.values())
            else:
                raise ValueError("a TensorDict has an entry that is no tensor or TensorDict")


def _entries(collection: Any) -> tuple[Any, ...]:
    loose, *flags = _loose(collection)
    return dict(loose.items()), loose.batch_size, list(loose.names), loose.device, *flags


def _device_here(entries: dict[str, Any], sent: torch.device | None) -> torch.device | None:
    """Its tensors have arrived on the receiver's device, which may not be the sender's."""
    if sent is None:
        return None
    held = (entry for entry in entries.values() if not td.utils.is_non_tensor(entry))
    devices = {entry.device for entry in held if isinstance(entry, torch.Tensor) or entry.keys()}
    if len(devices) > 1 or None in devices:
        raise ValueError("its entries are not on its device")
    return devices.pop() if devices else sent


@adapts(td.TensorDict, to_data=_entries, cost=_cost, covers=lambda cls: cls is td.TensorDict)
def _tensordict(
    cls: Any,
    entries: dict[str, Any],
    batch_size: torch.Size,
    names: list[str | None],
    device: torch.device | None,
    locked: bool,
    consolidated: bool,
) -> Any:
    if not {str}.issuperset(map(type, entries)) or not {str, type(None)}.issuperset(
        map(type, names)
    ):
        raise ValueError("a key or a name is no string")
    named = names if any(name is not None for name in names) else None
    # Nothing moves, and without `non_blocking` it would wait for the device all the same.
    made = cls(entries, batch_size, _device_here(entries, device), named, non_blocking=True)
    return _finish(made, locked, consolidated)


def _stacked(stack: Any) -> tuple[Any, ...]:
    loose, *flags = _loose(stack)
    dim = loose.stack_dim
    return list(loose.tensordicts), dim, loose.names[dim], loose.batch_size, *flags


@adapts(*_STACKS, to_data=_stacked, cost=_cost, covers=_STACKS.__contains__)
def _stack(
    cls: Any,
    members: list[Any],
    dim: int,
    name: str | None,
    batch_size: torch.Size,
    locked: bool,
    consolidated: bool,
) -> Any:
    empty = {} if members else {"batch_size": [*batch_size[:dim], *batch_size[dim + 1 :]]}
    return _finish(cls(*members, stack_dim=dim, stack_dim_name=name, **empty), locked, consolidated)


def _is_member(cls: Any) -> bool:
    return cls in (td.TensorDict, td.MemoryMappedTensor, *_STACKS) or (
        package_of(cls) == "tensordict" and td.is_tensorclass(cls)
    )


_FOR_A_FILE = "it stands for a file; send torch.Tensor.clone() of it"


def _unmapped(tensor: Any) -> tuple[Any, ...]:
    with suppress(RuntimeError):  # Raised if it maps memory that has no name.
        if tensor.filename:
            refuse(tensor, _FOR_A_FILE)
    return (tensor.as_subclass(torch.Tensor),)


def _never_untrusted(elements: torch.Tensor) -> NoReturn:
    """Its cost, which only an untrusted receiver asks for: each one keeps a descriptor open."""
    why = f"{_FOR_A_FILE}, or use trusted=True on both ends"
    raise Refusal(describe_type(td.MemoryMappedTensor), why)


# Only `multiprocessing` can pickle one with no file. One with a file is pickled as its path.
@adapts(td.MemoryMappedTensor, to_data=_unmapped, cost=_never_untrusted, over_pickle=True)
def _mapped(cls: Any, elements: torch.Tensor) -> Any:
    return cls.from_tensor(elements)


FAMILIES.append(Family(td.is_tensor_collection, _is_member))
