"""`at.register`, in one process and in a script with a pool and a server."""

import subprocess
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from aiotensor import CodecError
from aiotensor._codec import Codec
from aiotensor._codec.adapted import register
from aiotensor._codec.adapters.table import REGISTERED
from aiotensor._codec.core import PACKERS

from .support import carry, land

either = pytest.mark.parametrize("trusted", [False, True])


def forget(cls):
    del REGISTERED[cls], PACKERS[cls]


@pytest.fixture(autouse=True)
def _registrations_end_with_the_test():
    before = set(REGISTERED)
    yield
    for cls in REGISTERED.keys() - before:
        forget(cls)


class Guarded:
    def __init__(self, item):
        self.item, self.lock = item, threading.Lock()


@dataclass(frozen=True)
class Celsius:
    degrees: float


class Failure(Exception):
    def __init__(self, code):
        super().__init__(code)
        self.lock = threading.Lock()


@either
def test_it_needs_no_allowing_and_keeps_sharing_inside_a_pickle_or_not(trusted):
    with pytest.raises(CodecError, match=r"at\.register"):
        carry(Guarded(1), trusted=trusted)
    register(Guarded, lambda guarded: guarded.item, Guarded)
    tensor = torch.ones(50_000)
    value = Guarded(Guarded(tensor))
    for extra in [None] + [len] * trusted:
        first, second, alone, _ = carry([value, value, tensor, extra], trusted=trusted)
        assert first is second and first.item.item is alone and not first.lock.locked()


@either
def test_it_comes_before_every_other_way(trusted):
    register(Celsius, lambda c: str(c.degrees), lambda text: Celsius(round(float(text))))
    rows = [Celsius(n + 0.25) for n in range(9)]
    expected = [Celsius(n) for n in range(9)]
    assert carry([rows, {rows[1]: 1}], trusted=trusted) == [expected, {Celsius(1): 1}]
    register(Failure, lambda error: error.args[0], Failure)
    codec = Codec(trusted=trusted)
    body, parts = codec.encode_raised(Failure(7))
    error = codec.decode_error(body, land(parts))
    assert type(error) is Failure and error.args == (7,) and not error.lock.locked()


def test_a_subclass_does_not_arrive_as_its_base():
    class Kelvin(Celsius):
        pass

    register(Celsius, lambda c: c.degrees, Celsius)
    assert carry(Kelvin(1), allow=[Kelvin]) == Kelvin(1)


@pytest.mark.parametrize("count", [1, 9])
def test_one_end_alone_is_told_so(count):
    rows = [Celsius(n) for n in range(count)]
    plain, _ = Codec().encode(rows)
    register(Celsius, lambda c: c.degrees, Celsius)
    registered, _ = Codec().encode(rows)
    with pytest.raises(CodecError, match=r"at\.register.*both ends"):
        Codec([Celsius]).decode(plain, [])  # It would get past the checks in `from_data`.
    forget(Celsius)
    for codec in Codec(), Codec([Celsius]), Codec(trusted=True):
        with pytest.raises(CodecError, match=r"Celsius at value\[0\]: only the sender has"):
            codec.decode(registered, [])


@either
def test_a_mistake_in_either_function_is_named(trusted):
    for to_data, from_data, why in [
        (lambda c: c.kelvin, Celsius, "its to_data raised AttributeError"),
        (repr, float, "its from_data raised ValueError"),
        (repr, lambda text: None, "its from_data returned an object of type NoneType"),
        (lambda c: c, Celsius, "nested deeper"),
    ]:
        register(Celsius, to_data, from_data)
        with pytest.raises(CodecError, match=why):
            carry(Celsius(1), trusted=trusted)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="takes a class"):
        register(Celsius(1), repr, Celsius)
    with pytest.raises(TypeError, match="from_data must be a function"):
        register(Celsius, repr, None)
    for cls in int, dict, OrderedDict, torch.Tensor:
        with pytest.raises(ValueError, match="has its own form"):
            register(cls, repr, cls)


def test_a_script_sends_its_values_through_a_pool_and_a_server():
    pytest.importorskip("PIL")
    script = Path(__file__).with_name("script.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
