"""Each kind of value, each kind of view, and the keeping of one view of each value."""

import dataclasses
import zlib
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch

from aiotensor import _device

KiB, MiB = 1 << 10, 1 << 20
STEP = 64
"""Every size is a multiple of this, so that any kind's shape and dtype fit it."""

_NOISE = np.frombuffer(np.random.default_rng(0).bytes(MiB + 1), np.uint8)


@dataclasses.dataclass
class Box:
    """It is allowed, so it travels field by field."""

    item: object


class Opaque:
    """It is not, so it travels in a pickle."""

    def __init__(self, item):
        self.item = item


def _cupy(raw):
    import cupy

    return cupy.from_dlpack(raw).view(np.int32).reshape(4, -1).copy()


# Each is made from a flat tensor of bytes.
TENSORS = {
    "float32": lambda raw: raw.view(torch.float32),
    "bfloat16, transposed": lambda raw: raw.view(torch.bfloat16).view(4, -1).T,
    "int64, stepped": lambda raw: raw.repeat(2).view(torch.int64)[::2],
    "complex64, in a dataclass": lambda raw: Box(raw.view(torch.complex64)),
    "float16, channels last": lambda raw: (
        raw.view(torch.half).view(1, -1, 2, 4).permute(0, 3, 1, 2)
    ),
    "in a pickle": lambda raw: Opaque(raw.view(torch.int16)),
    "many in a dict": lambda raw: {f"t{n}": part for n, part in enumerate(raw.chunk(8))},
}
HOST = TENSORS | {
    "bool": lambda raw: raw > 127,
    "parameter": lambda raw: torch.nn.Parameter(raw.view(torch.float32)),
    "array": lambda raw: raw.numpy().view(np.float64),
    "array, column-major": lambda raw: raw.numpy().view(np.int32).reshape(4, -1).T,
    "array, structured": lambda raw: raw.numpy().view([("id", "i4"), ("xy", "u2", (2,))]),
    "array, in a dataclass": lambda raw: Box(raw.numpy()),
    "array, in a pickle": lambda raw: Opaque(raw.numpy().view(np.uint16)),
    "arrays in a tuple": lambda raw: tuple(np.split(raw.numpy(), 4)),
    "bytes": lambda raw: raw.numpy().tobytes(),
    "bytearray, in a list": lambda raw: [bytearray(raw.numpy())],
}
CUDA = TENSORS | {"cupy": _cupy, "cupy, in a pickle": lambda raw: Opaque(_cupy(raw))}
KINDS = {"host": HOST, "simulated": TENSORS, "cuda": CUDA}


def leaves(value):
    if isinstance(value, Box | Opaque):
        return [value.item]
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_cupy(x):
    return type(x).__module__.startswith("cupy")


def _integers(x):
    """The same memory, in a dtype that every library has."""
    if isinstance(x, bytes | bytearray):
        return np.frombuffer(x, np.uint8)
    if isinstance(x, torch.Tensor):
        by_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        return x.detach().view(by_size[x.element_size()])
    return x.view(f"i{x.itemsize}")


def _in_memory_order(x):
    array = np.asarray(_integers(x))
    flat = array.ravel("K")
    assert np.shares_memory(flat, array)
    return flat.view(np.uint8)


def _writable(x):
    return np.require(_integers(x), requirements="W")  # All but `bytes` are already.


def _tensor(x):
    if isinstance(x, torch.Tensor):
        return _integers(x)
    return torch.from_dlpack(x) if _is_cupy(x) else torch.from_numpy(_writable(x))


def _image(x):
    from PIL import Image

    flat = _in_memory_order(x)
    return Image.frombuffer("L", (len(flat), 1), flat, "raw", "L", 0, 1)


def _as_cupy(x):
    import cupy

    return cupy.from_dlpack(_integers(x))


ANYWHERE = {
    "itself": lambda x: x,
    "slice": lambda x: _integers(x)[..., 1:],
    "tensor": _tensor,
}
VIEWS = {
    "host": ANYWHERE
    | {
        "asarray": lambda x: np.asarray(_integers(x)).T,
        "frombuffer": lambda x: np.frombuffer(_in_memory_order(x), np.uint8),
        "ndarray": lambda x: np.ndarray(STEP // 8, np.uint8, _in_memory_order(x).data),
        "memoryview": lambda x: memoryview(_in_memory_order(x))[1:],
        "storage": lambda x: _tensor(x).untyped_storage(),
        "DLPack": lambda x: np.from_dlpack(_tensor(x)),
    }
    | ({"PIL": _image} if find_spec("PIL") else {}),
    "simulated": ANYWHERE,
    "cuda": ANYWHERE | {"DLPack": lambda x: torch.from_dlpack(_integers(x)), "cupy": _as_cupy},
}


def checksum(view):
    """Of the elements, in row-major order."""
    if isinstance(view, torch.UntypedStorage):
        view = torch.empty(0, dtype=torch.uint8).set_(view)
    if isinstance(view, torch.Tensor):
        view = _integers(view).cpu().numpy()
    elif _is_cupy(view):
        view = view.get()
    if isinstance(view, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(view).view(np.uint8))
    return zlib.crc32(view if isinstance(view, bytes | bytearray | memoryview) else view.tobytes())


def _name(x):
    """A parameter's row of a batch is a plain tensor."""
    return "Tensor" if isinstance(x, torch.nn.Parameter) else type(x).__name__


def describe(value):
    """All that must arrive, but for which device of a type holds it."""
    return _name(value), [
        (
            _name(x),
            str(getattr(x, "dtype", "")),
            tuple(getattr(x, "shape", ())),
            getattr(x, "is_cpu", None),
            checksum(x),
        )
        for x in leaves(value)
    ]


def noise(place, size, seed):
    """A flat tensor of bytes. Those of two seeds differ nearly everywhere."""
    raw = torch.from_numpy(np.resize(_NOISE[: size + 1], size) + np.uint8(seed % 256))
    raw[:8] = torch.tensor(list(seed.to_bytes(8, "little")))
    if place == "host":
        return raw
    return raw.cuda() if place == "cuda" else _device.backend.tensor(raw)


class Case(NamedTuple):
    place: str
    kind: str
    size: int
    seed: int
    view: str | None
    """None for a value that is only traffic, and is not kept."""

    def make(self):
        return KINDS[self.place][self.kind](noise(self.place, self.size, self.seed))


class Keeper:
    """Keeps one view of each value's last leaf, and nothing else of the value."""

    def __init__(self):
        self._kept = []

    def keep(self, case, value, expected):
        assert describe(value) == expected, f"{case} arrived wrong"
        leaf = leaves(value)[-1]
        if isinstance(leaf, torch.Tensor):
            assert leaf.untyped_storage().nbytes() <= 32 * leaf.nbytes, f"{case} keeps too much"
        view = VIEWS[case.place][case.view](leaf)
        self._kept.append((case, view, checksum(view)))

    def finish(self):
        """How many views were kept, and the cases of those that have changed."""
        kept, self._kept = self._kept, []
        return len(kept), [repr(case) for case, view, first in kept if checksum(view) != first]
