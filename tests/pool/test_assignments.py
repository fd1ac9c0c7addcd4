"""Code that marks its assignments must otherwise be the code that it was."""

import argparse
import dis
import inspect
import tarfile

import pytest

from aiotensor._codec.namespace import codes_in
from aiotensor._internals import bytecode
from aiotensor._internals.bytecode import was_assigned, watched

SOURCE = """
def run(n):
    global total, last
    total = 0
    for i in range(n):
        try:
            if i % 3 == 0:
                continue
{filler}
            total += 6 // (i - 4)
        except ZeroDivisionError as error:
            total += error.__traceback__.tb_lineno
        finally:
            Box.value = total
        yield total
    if n > 100:
        last = n
"""


@pytest.mark.parametrize("length", [0, 20, 300])
def test_loops_handlers_and_line_numbers_survive(length):
    filler = "            total += 1\n" * length
    code = compile(SOURCE.format(filler=filler), "script", "exec")
    plain, marked = ({"Box": type("Box", (), {})} for _ in range(2))
    exec(code, plain)
    exec(watched(code, {"value"}), marked)
    assert list(marked["run"](9)) == list(plain["run"](9))
    assert was_assigned(marked, "total") and was_assigned(marked["Box"], "value")
    assert not was_assigned(marked, "last") and not was_assigned(plain["Box"], "value")


def outline(code):
    """Each instruction's name and position, and those of its jump's target and its handler."""
    steps = list(dis.get_instructions(code))
    leads_to, kept = {}, []
    for step in reversed(steps):
        # What was inserted has the position of the store that follows it.
        marking = kept and kept[-1].opname == "STORE_ATTR" and kept[-1].positions == step.positions
        if step.opname != "EXTENDED_ARG" and not marking:
            kept.append(step)
        leads_to[step.offset] = len(kept)
    handlers = {
        offset: (leads_to[entry.target], entry.depth, entry.lasti)
        for entry in dis.Bytecode(code).exception_entries
        for offset in range(entry.start, entry.end)
    }
    return [
        (
            s.opname,
            s.positions,
            handlers.get(s.offset),
            s.opcode in dis.hasjrel and leads_to[s.argval],
        )
        for s in kept
    ]


@pytest.mark.parametrize("module", [argparse, tarfile], ids=lambda module: module.__name__)
def test_real_code_keeps_its_jumps_handlers_and_positions(module):
    code = compile(inspect.getsource(module), "module", "exec")
    marked = watched(code, {name for each in codes_in(code) for name in each.co_names})
    pairs = zip(codes_in(code), codes_in(marked), strict=True)
    changed = [(before, after) for before, after in pairs if before.co_code != after.co_code]
    assert len(changed) > 3
    for before, after in changed:
        assert outline(after) == outline(before), before.co_name


@pytest.mark.parametrize(
    ("name", "wrong"), [("_IMPORT_STRIDE", 0), ("_GLOBAL_STORES", set())], ids=["import", "store"]
)
def test_the_startup_check_notices_another_format(monkeypatch, name, wrong):
    monkeypatch.setattr(bytecode, name, wrong)
    with pytest.raises(ValueError, match=r"inserted code|left the marks"):
        bytecode._check()
