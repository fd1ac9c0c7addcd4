"""The body format: one MessagePack tree in which each array ends with a tag that says what it is.

Scalars and maps with string keys stand for themselves. docs/values.md lists each tag's fields.
"""

import ctypes
import gc
from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import msgspec
import numpy as np
import torch

Node: TypeAlias = Any
Buffers: TypeAlias = Sequence[memoryview | torch.Tensor]

# The numbers are part of the wire protocol: add at the end.
(
    TENSOR,
    TUPLE,
    LIST,
    DICT,
    SET,
    FROZENSET,
    PLAIN,
    REF,
    CALL,
    SPILLED,
    BYTES,
    BYTEARRAY,
    BIG_INT,
    ROUGH_STR,
    DRESSED,
    LAYOUT,
    ARRAY,
    OBJECT,
    MEMBER,
    REGISTERED,
    ERROR,
    PICKLE,
    CLASS,
    WRAPPER,
    OBJECT_ARRAY,
    NUMPY_DTYPE,
    ROWS,
    KEPT,
    TABLE,
    SUMMARY,
    RAISED,
) = range(31)

INLINE_BUDGET = 48 << 10
"""The most bytes of tensors, arrays and long bytes objects that are copied into one body."""

MAX_BODY = 64 << 10
"""The longest body of a value. A longer tree travels as the last part."""


class Part:
    """A borrowed tensor that travels beside the body, as its elements in row-major order."""

    __slots__ = ("device", "nbytes", "tensor")

    def __init__(self, tensor: torch.Tensor, nbytes: int, device: int | None = None) -> None:
        self.tensor = tensor
        self.nbytes = nbytes
        self.device = device

    def __repr__(self) -> str:
        return f"Part(nbytes={self.nbytes}, device={self.device})"


def part_of(data: bytes | bytearray | memoryview) -> Part:
    """A part that borrows `data`, and keeps it from being resized meanwhile."""
    # torch warns about read-only memory, although nothing writes to a part.
    owner = np.frombuffer(data, np.uint8)
    alias: Any = (ctypes.c_char * len(data)).from_address(owner.ctypes.data)
    alias.owner = owner
    return Part(torch.frombuffer(alias, dtype=torch.uint8), len(data))


class Refusal(Exception):
    """Why one value can't be carried. Each container that it unwinds through adds its step."""

    def __init__(self, what: str, why: str) -> None:
        self.what = what
        self.why = why
        self.steps: list[str] = []

    def explain(self, origin: str = "") -> str:
        source = f" of {printable(origin)}" if origin else ""
        steps = self.steps[::-1]
        if len(steps) > 16:
            steps[8:-8] = ["..."]
        return f"{self.what} at value{''.join(steps)}{source}: {self.why}"


def printable(text: str) -> str:
    """A peer's text with everything escaped that a terminal would act on, but for line ends."""
    return "\n".join(
        line
        if line.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
        for line in text.split("\n")
    )


def _no_extensions(code: int, data: memoryview) -> NoReturn:
    raise ValueError(f"MessagePack extension {code} is not part of the format")


dump = msgspec.msgpack.Encoder().encode
skim = msgspec.msgpack.Decoder(msgspec.Raw).decode
"""Checks, allocating nothing, that every declared length is there. It must precede `parse`."""
parse = msgspec.msgpack.Decoder(ext_hook=_no_extensions).decode


def parse_long(body: bytes | memoryview) -> Node:
    """`skim` and `parse`. The collector would spend most of the time on a tree with no cycle."""
    skim(body)
    if not gc.isenabled():
        return parse(body)
    gc.disable()
    try:
        return parse(body)
    finally:
        gc.enable()
