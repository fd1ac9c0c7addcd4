import asyncio
import itertools
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch

from aiotensor import CodecError, DeadlineExceeded, PeerLost, RemoteError
from aiotensor._codec import MAX_BODY, Codec, format_error

from .support import carry, land


class Rejected(ValueError):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def relay(error, **options):
    try:
        raise error
    except BaseException as caught:
        body = Codec(**options).encode_error(caught)
    assert len(body) <= MAX_BODY
    return Codec(**options).decode_error(memoryview(body))


def shown(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "error",
    [
        ValueError("bad", 2),
        KeyError(("a", 1)),
        FileNotFoundError(2, "No such file", "x.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        ModuleNotFoundError("no x", name="x"),
        RuntimeError("\ud800"),
        torch.OutOfMemoryError("full"),
        torch.linalg.LinAlgError("singular"),
        DeadlineExceeded("late"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_built_in_and_torch_exceptions_keep_their_type(error):
    arrived = relay(error)
    assert (type(arrived), arrived.args, str(arrived)) == (type(error), error.args, str(error))
    for name in ("errno", "filename", "name"):
        assert getattr(arrived, name, None) == getattr(error, name, None)
    assert "in relay" in shown(arrived)


@pytest.mark.parametrize("options", [{"allow": [Rejected]}, {"trusted": True}])
def test_an_allowed_exception_is_rebuilt_without_its_constructor(options):
    error = Rejected(7, reason="no")
    error.lock = threading.Lock()
    error.add_note("a note")
    arrived = relay(error, **options)
    assert (type(arrived), str(arrived), arrived.code) == (Rejected, "7: no", 7)
    assert arrived.__notes__ == ["a note"] and not hasattr(arrived, "lock")


def test_a_trusted_peer_sends_the_definition_of_a_local_exception():
    class Local(Exception):
        pass

    assert type(relay(Local("x"), trusted=True)) is Local


def test_any_other_exception_is_a_remote_error():
    arrived = relay(relay(Rejected(7, reason="no")))
    assert type(arrived) is RemoteError and arrived.type_name == f"{__name__}.Rejected"
    assert "7: no" in str(arrived) and "in relay" in shown(arrived)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(
    "cls",
    [SystemExit, KeyboardInterrupt, asyncio.CancelledError, StopIteration, StopAsyncIteration],
)
def test_control_flow_does_not_cross(cls, trusted):
    arrived = relay(cls(), trusted=trusted)
    assert type(arrived) is RemoteError and cls.__name__ in arrived.type_name
    assert "allow=" not in shown(arrived)


def test_a_handlers_lost_peer_does_not_make_a_retry_look_safe():
    assert relay(PeerLost("gone", maybe_ran=False)).maybe_ran


@pytest.mark.parametrize("argument", [threading.Lock(), torch.ones(10**5), Rejected(1, reason="")])
def test_arguments_that_cannot_travel_leave_the_message(argument):
    arrived = relay(ValueError(argument))
    assert type(arrived) is ValueError and str(argument) in str(arrived)


def test_hostile_exceptions_are_still_reported():
    class Mute(Exception):
        def __str__(self):
            raise self

    assert "Mute" in str(relay(Mute()))
    loop = ValueError("loop")
    loop.a = loop.b = loop.c = loop
    assert str(relay(loop)) == "loop"
    assert "bytes left out" in str(relay(ValueError("é" * 10**6)))


def test_a_group_keeps_its_members():
    arrived = relay(ExceptionGroup("both", [KeyError(1), Rejected(1, reason="")]))
    assert [type(member) for member in arrived.exceptions] == [KeyError, RemoteError]
    inner = ExceptionGroup("inner", [ValueError("x" * 2000)] * 10)
    assert relay(ExceptionGroup("many", [inner] * 100)).message == "many"


EVIL = "\x1b[2J\x9b\r\u202e"


class Shows(Exception):
    def __str__(self):
        return "it is " + self.args[0]["text"]


def with_note(error, note):
    error.add_note(note)
    return error


def with_cause(error, cause):
    error.__cause__ = cause
    return error


HOSTILE = [
    Rejected(1, reason=EVIL),
    ValueError(EVIL),
    ValueError(EVIL * 20_000),
    ValueError(Path(EVIL)),
    ValueError(ValueError(EVIL)),
    OSError(2, EVIL, EVIL),
    ImportError(EVIL, name=EVIL),
    SyntaxError(EVIL, (EVIL, 1, 1, EVIL)),
    UnicodeDecodeError(EVIL, b"a", 0, 1, EVIL),
    RemoteError(EVIL, EVIL),
    Shows({"text": EVIL}),
    with_note(KeyError(), EVIL),
    with_cause(KeyError(), ValueError(EVIL)),
    ExceptionGroup(EVIL, [ExceptionGroup("inner", [with_note(ValueError(EVIL), EVIL)])]),
    type(EVIL, (Exception,), {})(),
]


@pytest.mark.parametrize("error", HOSTILE, ids=range(len(HOSTILE)))
def test_a_peers_text_cannot_drive_a_terminal(error):
    codec = Codec([Shows])
    body, parts = codec.encode_raised(error)
    whole = codec.decode_error(body, land(parts))
    for arrived in (whole, carry(error, codec, codec), relay(error, allow=[Shows])):
        text = shown(arrived) + str(arrived) + repr(arrived) + format_error(error)
        assert set(text).isdisjoint("\x1b\x9b\r\u202e")
        assert type(arrived) is (
            type(error)
            if type(error).__module__ == "builtins" or type(error) is Shows
            else RemoteError
        )


def test_escaping_leaves_the_program_its_arguments():
    arrived = relay(ValueError(EVIL))
    assert arrived.args == (EVIL,) and "\x1b" not in str(relay(arrived, trusted=True))
    assert str(relay(ValueError("a\n\tb\xa0"))) == "a\n\tb\xa0"
    assert str(relay(ValueError(EVIL), trusted=True)) == EVIL


def test_what_is_left_out_is_named():
    error = ValueError("bad")
    error.lock, error.other, error.code = threading.Lock(), Rejected(1, reason=""), 7
    error.path = Shows
    arrived = relay(error)
    assert arrived.code == 7 and "could not travel: lock, path" in shown(arrived)


@pytest.mark.parametrize("trusted", [False, True])
def test_a_large_exception_loses_only_what_cannot_travel(trusted):
    error = Rejected(7, reason="x" * 10**5)
    error.lock, error.rows = threading.Lock(), torch.ones(10**5)
    codec = Codec([Rejected], trusted)
    body, parts = codec.encode_raised(error)
    arrived = codec.decode_error(body, land(parts))
    assert arrived.args == error.args and torch.equal(arrived.rows, error.rows)
    assert shown(arrived).count("could not travel: lock\n") == 1


def test_an_untrusted_caller_reads_a_trusted_servers_exception():
    error = ValueError("bad")
    error.function = len
    body, parts = Codec(trusted=True).encode_raised(error)
    arrived = Codec().decode_error(body, land(parts))
    assert arrived.args == ("bad",) and "could not travel: function" in shown(arrived)


def test_only_a_trusted_peer_can_hand_over_an_exit():
    assert carry(SystemExit(2), trusted=True).code == 2
    assert type(carry(SystemExit(2))) is RemoteError


def test_an_exception_may_be_a_value():
    _, error = carry([1, KeyError("k")])
    assert type(error) is KeyError and error.args == ("k",)


@pytest.mark.parametrize("body", [b"", b"\x01", b"\x91\x14", b"\xc1\x91\x14"])
def test_a_damaged_error_is_returned_as_one(body):
    assert type(Codec().decode_error(body)) is CodecError


def test_a_remembered_traceback_is_the_one_that_python_prints(monkeypatch):
    def fail(error, far):
        if far:
            fail(error, far - 1)
        raise error

    def elsewhere(error, far):
        exec(compile("raise error", f"file{far}.py", "exec"), {"error": error})

    def noted():
        (error := KeyError("a")).add_note("one\ntwo")
        return error

    def chained():
        (error := KeyError("a")).__context__ = OSError()
        return error

    makers = noted, chained, lambda: ValueError("b"), lambda: SyntaxError("c", ("f", 1, 2, "x y"))
    for limit in None, 1, 0:
        monkeypatch.setattr(sys, "tracebacklimit", limit, raising=False)
        for make, raises, far in itertools.product(makers, (fail, elsewhere), (0, 1, 5)):
            with pytest.raises((KeyError, ValueError, SyntaxError)) as caught:
                raises(make(), far)
            arrived = Codec().decode_error(Codec().encode_error(caught.value))
            printed = "".join(traceback.format_exception(caught.value))
            assert str(arrived.__cause__).strip() == printed.strip()
