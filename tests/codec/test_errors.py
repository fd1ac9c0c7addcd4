import asyncio
import threading
import traceback

import pytest
import torch

from aiotensor import CodecError, DeadlineExceeded, PeerLost, RemoteError
from aiotensor._codec import MAX_BODY, Codec

from .support import carry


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


def test_a_peers_text_cannot_drive_a_terminal():
    assert "\x1b" not in shown(relay(Rejected(1, reason="\x1b[2J")))


def test_an_exception_may_be_a_value():
    _, error = carry([1, KeyError("k")])
    assert type(error) is KeyError and error.args == ("k",)


@pytest.mark.parametrize("body", [b"", b"\x01", b"\x91\x14"])
def test_a_damaged_error_is_returned_as_one(body):
    assert type(Codec().decode_error(body)) is CodecError
