"""A script's functions between trusted peers, which may or may not run the same script."""

import sys
import types

import pytest

import aiotensor as at
from aiotensor._codec import Codec

SCRIPT = """
calls, scale = 0, {scale}
def count():
    global calls
    calls += 1
    return calls
def scaled(x):
    return x * scale, __name__
def with_a_class():
    class Local:
        size = 300
    return scale
both = lambda: (count(), scale)
"""


@pytest.fixture
def carry(monkeypatch):
    def carry(name, receivers_script):
        """The sender's global `name` as it arrives, and the receiver's script."""
        sender, receiver = types.ModuleType("__main__"), types.ModuleType("__main__")
        exec(SCRIPT.format(scale=2), vars(sender))
        exec(receivers_script, vars(receiver))
        codec = Codec(trusted=True)
        monkeypatch.setitem(sys.modules, "__main__", sender)
        body, parts = codec.encode(getattr(sender, name))
        monkeypatch.setitem(sys.modules, "__main__", receiver)
        return codec.decode(body, parts), receiver

    return carry


def test_a_function_that_the_receiver_has_too_is_its_own(carry):
    both, receiver = carry("both", SCRIPT.format(scale=3))
    assert (both(), receiver.calls) == ((1, 2), 1)


@pytest.mark.parametrize("lines", [1, 300])
def test_a_function_is_the_same_on_another_line(carry, lines):
    function, receiver = carry("with_a_class", "\n" * lines + SCRIPT.format(scale=3))
    assert function is receiver.with_a_class


@pytest.mark.parametrize("script", ["", "scale = 3\ndef scaled(x): return 0"])
def test_any_other_brings_its_globals_and_may_not_assign_to_them(carry, script):
    assert carry("scaled", script)[0](5) == (10, "__main__")
    with pytest.raises(at.CodecError, match="count assigns to the global 'calls'"):
        carry("count", script)
