"""Rewriting a function's bytecode so that it marks the globals and class attributes that it sets.

A pool's worker must not overwrite a variable that its own code has assigned. Comparing values
misses `LEVEL = 1` where it was 1 already, and Python has no hook for such a store. So the script's
code gets a few instructions before each store, which leave a mark, and otherwise does what it did.

Jumps, exception handlers and line numbers move with the instructions. Their formats, described in
CPython's `InternalDocs`, may change in any release, so a rewritten function is run at import.
"""

import dis
from collections.abc import Iterator
from itertools import accumulate
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from aiotensor._internals import startup_check

MARK = "__assigned_"
"""Starts the name of the global that says that another has been assigned."""

_GLOBAL_STORES = {dis.opmap["STORE_GLOBAL"], dis.opmap["DELETE_GLOBAL"]}
_assigned: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()


def was_assigned(owner: type | dict[str, Any], name: str) -> bool:
    """Whether code from `watched` has assigned to this name in a class or a namespace."""
    return name in _assigned.get(owner, ()) if isinstance(owner, type) else _mark(name) in owner


def _mark(name: str) -> str:
    return f"{MARK}{name}__"


def watched_setattr(obj: object, name: str, value: object, /) -> None:
    setattr(obj, name, value)
    stores.__contains__((obj, name))


class _Stores:
    """Is told of a store by `(obj, name) in stores`, whose bytecode, unlike a call's, is stable."""

    def __contains__(self, store: tuple[object, str]) -> bool:
        obj, name = store
        if isinstance(obj, type):
            _assigned.setdefault(obj, set()).add(name)
        return False


stores = _Stores()
"""Marked code imports this, since torch.compile takes no such object as a constant."""


def _encode(name: str, arg: int = 0, prefixes: int = 0) -> bytes:
    """One instruction, with at least `prefixes` of `EXTENDED_ARG`."""
    *high, low = arg.to_bytes(max(prefixes + 1, (arg.bit_length() + 7) // 8))
    return bytes([*(b for byte in high for b in (dis.EXTENDED_ARG, byte)), dis.opmap[name], low])


def _instructions(code: CodeType) -> Iterator[tuple[int, dis.Instruction, bytes]]:
    """Each instruction, with the offset of its first prefix and with the caches that follow it."""
    steps = list(dis.get_instructions(code))
    raw, start = code.co_code, 0
    for step, end in zip(steps, [*(step.offset for step in steps[1:]), len(raw)], strict=True):
        if step.opcode != dis.EXTENDED_ARG:
            yield start, step, raw[step.offset + 2 : end]
            start = end


def _as_compiled(source: str, opname: str) -> tuple[int, bytes]:
    """The argument and the caches that this Python gives the first such instruction."""
    steps = _instructions(compile(source, "", "exec"))
    return next((step.arg or 0, caches) for _, step, caches in steps if step.opname == opname)


def _tell_stores(constant: int, name: int) -> bytes:
    """Bytecode for `from <this module> import stores; (obj, attribute) in stores`.

    `constant` and `name` are where its constants and names start. `obj` is on top of the stack,
    and stays there.
    """
    steps = [
        *(("COPY", 1), ("LOAD_CONST", constant), ("BUILD_TUPLE", 2)),
        *(("LOAD_CONST", constant + 1), ("LOAD_CONST", constant + 2)),
        ("IMPORT_NAME", name * _IMPORT_STRIDE),
        *(("IMPORT_FROM", name + 1), ("SWAP", 2), ("POP_TOP", 0)),
    ]
    return b"".join(_encode(*step) for step in steps) + _CONTAINS + _encode("POP_TOP")


def watched(code: CodeType, attributes: set[str]) -> CodeType:
    """`code`, marking its stores to globals, and to these `attributes` of anything but `self`."""
    constants = [watched(c, attributes) if isinstance(c, CodeType) else c for c in code.co_consts]
    names = list(code.co_names)
    assigns = _GLOBAL_STORES.intersection(code.co_code[::2]) or attributes.intersection(names)
    steps = list(_instructions(code)) if assigns else []
    marks = [b""] * len(steps)
    for index, (_, step, _) in enumerate(steps):
        if step.opcode in _GLOBAL_STORES:
            if step.argval.startswith(MARK) or _mark(step.argval) in code.co_names:
                continue  # Another worker has watched it.
            marks[index] = _encode("LOAD_CONST", len(constants))
            marks[index] += _encode("STORE_GLOBAL", len(names))
            constants.append(True)
            names.append(_mark(step.argval))
        elif step.opname == "STORE_ATTR" and step.argval in attributes:
            loaded = steps[index - 1][1].argval  # From Python 3.13, one instruction may load two.
            if (loaded[-1] if type(loaded) is tuple and loaded else loaded) != "self":
                marks[index] = _tell_stores(len(constants), len(names))
                constants += [step.argval, 0, ("stores",)]
                names += [__name__, "stores"]
    if any(marks):
        code = _insert(code, steps, marks)
    return code.replace(co_consts=tuple(constants), co_names=tuple(names))


def _insert(
    code: CodeType, steps: list[tuple[int, dis.Instruction, bytes]], marks: list[bytes]
) -> CodeType:
    """`code`, with each of `marks` before the instruction of the same index."""
    # Every jump gets as many prefixes as the longest can need, so that no size depends on another.
    prefixes = (3 * len(code.co_code) + sum(map(len, marks))).bit_length() // 8
    pieces = [
        mark + _encode(step.opname, step.arg or 0, prefixes * (step.opcode in dis.hasjrel)) + caches
        for mark, (_, step, caches) in zip(marks, steps, strict=True)
    ]
    offsets = list(accumulate((len(piece) // 2 for piece in pieces), initial=0))
    moved = dict(zip([*(start for start, _, _ in steps), len(code.co_code)], offsets, strict=True))
    lines, line = bytearray(), code.co_firstlineno
    for index, (_, step, caches) in enumerate(steps):
        if step.opcode in dis.hasjrel:
            distance = abs(moved[step.argval] - offsets[index + 1])
            pieces[index] = _encode(step.opname, distance, prefixes) + caches
        first, last, left, right = step.positions or (None,) * 4
        for _ in range(len(pieces[index]) // 2):
            if first is None:
                lines.append(0xF8)  # One code unit, with no location.
                continue
            lines.append(0xF0)  # One code unit, in the long form.
            signed = (first - line) << 1 if first >= line else (line - first) << 1 | 1
            columns = (0 if column is None else column + 1 for column in (left, right))
            for number in (signed, (last or first) - first, *columns):
                lines += _varint(_digits(number))
            line = first
    handlers = bytearray()
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        start, at = moved[entry.start], len(handlers)
        size, target = moved[entry.end] - start, moved[entry.target]
        for number in (start, size, target, entry.depth << 1 | entry.lasti):
            handlers += _varint(_digits(number)[::-1])
        handlers[at] |= 0x80
    return code.replace(
        co_code=b"".join(pieces),
        co_linetable=bytes(lines),
        co_exceptiontable=bytes(handlers),
        co_stacksize=code.co_stacksize + 3,  # The pair, and the import's two operands.
    )


def _digits(number: int) -> list[int]:
    """In base 64, the lowest first."""
    return [number >> shift & 63 for shift in range(0, max(number.bit_length(), 1), 6)]


def _varint(digits: list[int]) -> bytes:
    return bytes([*(digit | 64 for digit in digits[:-1]), digits[-1]])


_SAMPLE = """
def run(Box):
    global total, never
    total = 0
    for n in range(3):
        try:
            total += 2 // n
        except ZeroDivisionError as error:
            Box.line = error.__traceback__.tb_lineno
    if not total:
        never = 1
    return total, Box.line
"""


def _check() -> None:
    """Run a rewritten function that has a loop, a handler and both kinds of store."""
    code = watched(compile(_SAMPLE, "<check>", "exec"), {"line"})
    # The interpreter trusts its operands, and a wrong one would crash it. `dis` raises.
    (body,) = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    imports = [s.argval for s in dis.get_instructions(body) if s.opname.startswith("IMPORT_")]
    if imports != [__name__, "stores"]:
        raise ValueError(f"the inserted code imports {imports}")
    names: dict[str, Any] = {}
    exec(code, names)
    box = type("Box", (), {})
    result = names["run"](box)
    marks = was_assigned(names, "total"), was_assigned(box, "line"), was_assigned(names, "never")
    if result != (3, 7) or marks != (True, True, False):
        raise ValueError(f"a rewritten function returned {result} and left the marks {marks}")


with startup_check("CPython's bytecode format"):
    _CONTAINS = _encode("CONTAINS_OP") + _as_compiled("a in b", "CONTAINS_OP")[1]
    # The argument for name 1. From Python 3.15 it is 4: the two low bits are for lazy imports.
    _IMPORT_STRIDE = _as_compiled("a; import b", "IMPORT_NAME")[0]
    _check()
