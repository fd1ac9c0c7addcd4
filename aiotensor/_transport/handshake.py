"""The handshake, by which each end proves that it knows the secret without sending it.

Anyone can connect. The invariant: no frame is read before both proofs are checked, and until then
every record has a fixed size, so a stranger decides no allocation.

Each side is a generator with no I/O, which `sockets.shake_hands` drives. It yields bytes to send,
or a count of bytes that it wants sent into it, and returns the peer's heartbeat timeout.

    client                          server
    hello            ->
                     <-             hello, with a verdict
    proof            ->
                     <-             verdict, proof

A hello is `MAGIC`, `VERSION` and `_TERMS`; the verdict in the client's is ignored. After any
verdict but `WELCOME` the server sends no more, and both ends raise.

The client proves itself first: a stranger who dials gets nothing to guess the secret from.
"""

import hmac
import secrets
import struct
from collections.abc import Callable, Generator
from enum import IntEnum
from typing import TypeAlias

from aiotensor._errors import AuthError, Overloaded

MAGIC = b"AIOT"
VERSION = 2
"""Of the protocol. Ends that differ refuse each other."""
_VERSION = struct.Struct("<H")
_TERMS = struct.Struct("<Bd32s")
"""The rest of a hello: verdict, heartbeat timeout, and a nonce, which prevents replays."""
_PROOF_SIZE = 32
"""An HMAC-SHA256."""

Steps: TypeAlias = Generator[bytes | int, bytes, float]


class Verdict(IntEnum):
    """The server's answer: a welcome, or why not."""

    WELCOME = 0
    STRANGER = 1
    """The client's hello was malformed, or of another protocol or version."""
    OTHER_USER = 2
    WRONG_SECRET = 3
    FULL = 4
    """Judged after the client's proof, so only one who knows the secret learns of it."""
    NEEDS_TLS = 5


_REFUSALS: dict[int, str] = {
    Verdict.OTHER_USER: "a Unix socket serves only the user who runs the server",
    Verdict.WRONG_SECRET: "the secrets differ: give both ends the same secret= or AIOTENSOR_SECRET",
    Verdict.NEEDS_TLS: "the server speaks TLS: pass an ssl.SSLContext as ssl=",
}


def _check(verdict: int) -> None:
    if verdict == Verdict.FULL:
        raise Overloaded("the server has reached its Limits.max_connections")
    if verdict != Verdict.WELCOME:
        raise AuthError(_REFUSALS.get(verdict, "the server did not understand the handshake"))


def _hello(verdict: Verdict, heartbeat_timeout: float) -> bytes:
    terms = _TERMS.pack(verdict, heartbeat_timeout, secrets.token_bytes(32))
    return MAGIC + _VERSION.pack(VERSION) + terms


def _read_hello() -> Generator[int, bytes, tuple[bytes, int, float]]:
    """The peer's whole hello, its verdict and its heartbeat timeout.

    The magic and the version come first in every version, and are judged before the rest.
    """
    magic = yield len(MAGIC)
    if magic != MAGIC:
        raise AuthError(f"the other end is not aiotensor: it began with {magic!r}")
    version = yield _VERSION.size
    if (theirs := _VERSION.unpack(version)[0]) != VERSION:
        raise AuthError(
            f"the other end speaks protocol version {theirs} and this one {VERSION}: "
            "install the same aiotensor release on both"
        )
    terms = yield _TERMS.size
    verdict, timeout, _ = _TERMS.unpack(terms)
    if not timeout > 0:  # Also refuses NaN.
        raise AuthError(f"the other end asked for a heartbeat timeout of {timeout}")
    return magic + version + terms, verdict, timeout


def _proof(secret: bytes, role: bytes, hellos: bytes) -> bytes:
    """`hellos` ties it to both nonces; `role` keeps a proof from being echoed back."""
    return hmac.digest(secret, role + hellos, "sha256")


def as_client(secret: bytes, heartbeat_timeout: float) -> Steps:
    ours = _hello(Verdict.WELCOME, heartbeat_timeout)
    yield ours
    theirs, verdict, timeout = yield from _read_hello()
    _check(verdict)
    yield _proof(secret, b"client", ours + theirs)
    _check((yield 1)[0])
    if not hmac.compare_digest((yield _PROOF_SIZE), _proof(secret, b"server", ours + theirs)):
        raise AuthError("the server could not prove that it knows the secret")
    return timeout


def as_server(
    secret: bytes,
    heartbeat_timeout: float,
    verdict: Verdict = Verdict.WELCOME,
    is_full: Callable[[], bool] = lambda: False,
) -> Steps:
    """`verdict` is what the listener has already decided about this connection."""
    try:
        theirs, _, timeout = yield from _read_hello()
    except AuthError:
        yield _hello(Verdict.STRANGER, heartbeat_timeout)
        raise
    ours = _hello(verdict, heartbeat_timeout)
    yield ours
    _check(verdict)
    if not hmac.compare_digest((yield _PROOF_SIZE), _proof(secret, b"client", theirs + ours)):
        verdict = Verdict.WRONG_SECRET
    elif is_full():
        verdict = Verdict.FULL
    if verdict != Verdict.WELCOME:
        yield bytes([verdict])
        _check(verdict)
    yield bytes([Verdict.WELCOME]) + _proof(secret, b"server", theirs + ours)
    return timeout
