"""Tensors on simulated devices: host memory whose every use is told to the simulation."""

from typing import TYPE_CHECKING, Any

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from aiotensor._device.simulated_ledger import Block

if TYPE_CHECKING:
    from aiotensor._device.simulated import SimulatedDevices

_aten = torch.ops.aten
_NO_ACCESS = {_aten.empty_like, _aten.new_empty, _aten.new_empty_strided, _aten._unsafe_view}
_READ_ON_HOST = {
    _aten._local_scalar_dense,
    _aten.item,
    _aten.is_nonzero,
    _aten.equal,
    _aten.nonzero,
}


def home(tensor: torch.Tensor) -> "tuple[SimulatedDevices, Block] | None":
    """The simulation and block that hold a tensor's memory."""
    return getattr(tensor.untyped_storage(), "simulated", None)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor on the same memory, whose use nobody sees."""
    with no_dispatch():
        return torch.Tensor._make_subclass(torch.Tensor, tensor)


class SimulatedTensor(torch.Tensor):
    """Kernels compute at once, and are checked as if they ran later on the current stream."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def around(tensor: torch.Tensor) -> torch.Tensor:
        """A simulated tensor on memory that has a `home`."""
        return torch.Tensor._make_subclass(SimulatedTensor, tensor)

    @property
    def _home(self) -> "tuple[SimulatedDevices, Block]":
        found = home(self)
        assert found is not None
        return found

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        sim, block = self._home
        return sim.device(block.device)

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return False

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        source = self if dtype is None else super().to(dtype)
        sim, block = self._home
        index = block.device if device is None else sim.index(device)
        if index == block.device:
            return source
        target = torch.empty_like(plain(source)) if index is None else sim.empty_like(source, index)
        if index is None and non_blocking:
            sim.pin(target)
        return target.copy_(source, non_blocking=non_blocking)

    def cpu(self, memory_format: Any = None) -> torch.Tensor:
        return self.to("cpu")

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"can't convert a {self.device} tensor to NumPy: use .cpu() first")
        return self.cpu().numpy(force=True)

    def record_stream(self, stream: Any) -> None:
        self._home[0].record_stream(self, stream.key)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{plain(self)!r} on {self.device}"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        sim, block = operands[0]._home
        if func is _aten.copy_.default:
            sim.copy(args[0], args[1], len(args) > 2 and args[2])
            return args[0]
        devices = {operand.device for operand in operands}
        if len(devices) > 1:
            raise RuntimeError(f"expected one device, but found {sorted(map(str, devices))}")
        with no_dispatch():
            result = func(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        written = [output for output in outputs if home(output) is None]
        for output in written:
            sim.allocated(output, block.device)
        viewing = outputs and not written and not func._schema.is_mutable
        if not (
            viewing or func.overloadpacket in _NO_ACCESS or torch.Tag.inplace_view in func.tags
        ):
            for position, parameter in enumerate(func._schema.arguments):
                if parameter.alias_info is not None and parameter.alias_info.is_write:
                    given = args[position] if position < len(args) else kwargs.get(parameter.name)
                    written += (leaf for leaf in tree_leaves(given) if isinstance(leaf, cls))
            sim.launch(block.device, operands, written, func.overloadpacket in _READ_ON_HOST)
        return tree_map_only(lambda leaf: type(leaf) is torch.Tensor, cls.around, result)
