"""Any object, between trusted peers: one pickle of the whole value, with its tensors kept out.

One pickle keeps all sharing and cycles. Tensors, arrays and handles are nodes beside it (its
leaves), so they are not copied into it and arrive as they do without pickle. An untrusted
receiver refuses the node before reading any of the pickle.
"""

import functools
import io
import pickle
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
import torch

from aiotensor._codec.adapted import reduce_adapted
from aiotensor._codec.adapters.table import is_value
from aiotensor._codec.arrays import is_cupy_array, is_plain_dtype, reduce_array
from aiotensor._codec.classes import build_class, find_class, is_importable
from aiotensor._codec.core import (
    HANDLES,
    OR_TRUST,
    Reader,
    Writer,
    builds,
    describe_type,
    machine_fault,
    name_of,
    packs,
)
from aiotensor._codec.errors import reduce_error
from aiotensor._codec.layouts import check_whole
from aiotensor._codec.objects import reduce_container
from aiotensor._codec.own_code import to_any_peer
from aiotensor._codec.plans import BASES, plan_of, set_state
from aiotensor._codec.tensors import is_torchs_own, is_wrapper, pack_tensor
from aiotensor._codec.wire import CLASS, PICKLE, PREAMBLE, Node, Refusal, TooLarge, printable
from aiotensor._errors import CodecError
from aiotensor._internals.serialization import is_pending


def _leaf(index: int) -> Any:
    """Stands in a pickle for a node beside it. The unpickler replaces this function."""
    raise CodecError("this pickle can be read only together with its message")


_NUMPYS_OWN = {np.ndarray, *np.sctypeDict.values()}
_EXTENDED = tuple(base for base, (contents, _) in BASES.items() if contents is not type(None))


def _is_packed(tensor: torch.Tensor) -> bool:
    """Whether only torch's own pickling can take a tensor apart."""
    return type(tensor) is torch.Tensor and tensor.dtype in (torch.quint4x2, torch.quint2x4)


class _File(io.BytesIO):
    """Ends a pickle when it passes the limit."""

    def __init__(self, writer: Writer) -> None:
        self._spend = writer.spend

    def write(self, data: Any) -> int:
        self._spend(memoryview(data).nbytes)
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, writer: Writer, depth: int) -> None:
        super().__init__(file, protocol=5)
        self.writer = writer
        self.depth = depth
        self.leaves: list[Node] = []
        self.latest: object = None

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        cls = type(value)
        writer = self.writer
        if (reduced := reduce_adapted(value)) is not NotImplemented:
            return reduced
        if issubclass(cls, torch.Tensor):
            check_whole(value)
            if is_torchs_own(value) or is_pending(value):
                return self._beside(pack_tensor(writer, value, self.depth))
            plan = plan_of(cls)
            if not (plan.has_reduce or is_wrapper(value) or _is_packed(value)):
                node = pack_tensor(writer, value, self.depth, with_state=False)
                return *self._beside(node), plan.getstate(value), None, None, set_state
            if value.requires_grad and writer.codec.crossing is not None:
                why = "it pickles itself, which would cut its graph; send a plain tensor"
                raise Refusal(f"{describe_type(cls)} that requires a gradient", why)
        elif (
            cls in HANDLES
            or is_cupy_array(value)
            or (cls in _NUMPYS_OWN and is_plain_dtype(value.dtype))
        ):
            return self._beside(writer.pack(value, self.depth))
        if reducer := writer.codec.reducer:
            reduced = reducer(value, super().reducer_override(value))
        elif isinstance(value, type) and value.__module__ in ("__main__", "__mp_main__"):
            return self._beside(writer.pack(value, 0))
        else:
            reduced = to_any_peer(value, super().reducer_override(value))
        if reduced is NotImplemented:
            if issubclass(cls, _EXTENDED):
                return reduce_container(value)
            if issubclass(cls, BaseException):
                return reduce_error(value)
            if issubclass(cls, np.ndarray):
                return self._reduce_array(value)
        return reduced

    def _beside(self, node: Node) -> tuple[Any, ...]:
        self.leaves.append(node)
        return _leaf, (len(self.leaves) - 1,)

    def _reduce_array(self, array: Any) -> Any:
        reduced = reduce_array(array)
        # Its own `__reduce__` expands a broadcast before any of it is written.
        if reduced is NotImplemented and array.nbytes > self.writer.codec.max_bytes:
            raise TooLarge(array.nbytes)
        return reduced


def pack_pickled(writer: Writer, value: Any, depth: int) -> Node:
    writer.ran_code = True
    file = _File(writer)
    pickler = _Pickler(file, writer, depth)
    try:
        pickler.dump(value)
    except Exception as error:
        if isinstance(error, TooLarge | CodecError) or machine_fault(error, "pickle"):
            raise
        refusal = error
        if not isinstance(refusal, Refusal):
            why = f"it can't be pickled ({error}); send what describes it, or see at.register"
            refusal = Refusal(describe_type(type(pickler.latest)), why)
        refusal.steps += _steps_to(pickler.latest, value)
        raise refusal from refusal.__cause__ if refusal is error else error
    return [pickler.leaves, writer.blob(file.getvalue()), PICKLE]


def _steps_to(target: object, root: object) -> list[str]:
    """The way from `target` out to `root`, through containers and attributes."""
    pending: deque[tuple[Any, Any]] = deque([(root, None)])
    seen = set()
    while pending:
        value, way = pending.popleft()
        if value is target:
            steps = []
            while way is not None:
                form, key, way = way
                steps.append(form.format(key))
            return steps
        if id(value) in seen or isinstance(value, type | type(io)):
            continue
        seen.add(id(value))
        items: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, dict):
            items = value.items()
        elif isinstance(value, list | tuple):
            items = enumerate(value)
        pending += [(item, ("[{!r:.60}]", key, way)) for key, item in items]
        attributes = vars(value) if type(value).__dictoffset__ else {}
        pending += [(item, (".{}", key, way)) for key, item in attributes.items()]
    return [" (inside)"]


class _Unpickler(pickle.Unpickler):
    leaves: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _leaf.__name__):
            return self.leaves.__getitem__
        return super().find_class("__main__" if module == "__mp_main__" else module, name)


@builds(PICKLE)
def _build(reader: Reader, node: Node, depth: int) -> Any:
    if not reader.codec.trusted:
        raise Refusal(
            "a pickled object",
            "the receiver does not trust the sender; set trusted=True on both ends or on neither",
        )
    leaves, source = node
    unpickler = _Unpickler(io.BytesIO(reader.take(source)))
    unpickler.leaves = [reader.build(leaf, depth + 1) for leaf in leaves]
    try:
        return unpickler.load()
    except Exception as error:
        raise Refusal("a pickled object", printable(f"loading it raised {error!r:.500}")) from error


_load_preamble = functools.lru_cache(maxsize=1)(pickle.loads)  # Each message repeats it.


@builds(PREAMBLE)
def _build_after_preamble(reader: Reader, node: Node, depth: int) -> Any:
    if not reader.codec.trusted:
        raise Refusal("a pickled preamble", "the receiver does not trust the sender")
    preamble, value = node
    _load_preamble(preamble)
    return reader.build(value, depth + 1)


@packs(type, subclasses=True)
def _pack_class(writer: Writer, cls: type, depth: int) -> Node:
    if not (writer.codec.trusted or is_value(cls)):
        why = f"it is not data; send its name, at.register the class that holds it, {OR_TRUST}"
        raise Refusal(f"the class {name_of(cls)}", why)
    return writer.shared(cls, _define, depth)


def _define(writer: Writer, cls: type, depth: int) -> Node:
    definition = None
    if is_importable(cls) or not writer.codec.trusted:
        pass
    elif writer.codec.reducer:
        definition = pack_pickled(writer, cls, writer.codec.max_depth)
    else:
        # The receiver may well have the class, and then needs no definition.
        with suppress(Exception):
            definition = writer.blob(cloudpickle.dumps(cls))
    return [name_of(cls), definition, CLASS]


@builds(CLASS)
def _build_class(reader: Reader, node: Node, depth: int) -> Any:
    name, definition = node
    cls = None
    if type(definition) is list:
        cls = _build(reader, definition[:-1], reader.codec.max_depth)
    elif reader.codec.trusted and definition is not None:
        # The receiver's own copy of a script's class comes first, so that `isinstance` holds.
        # Classes made by a function can share a name, so there the definition decides.
        cls = None if "<locals>" in name else find_class(reader, name)
        cls = cls or pickle.loads(reader.take(definition))
    reader.made.append(cls or build_class(reader, name))
    return reader.made[-1]
