"""The errors that aiotensor raises. Each says whose fault it was."""


class AiotensorError(Exception):
    """Base class of aiotensor's own errors."""

    __module__ = "aiotensor"


class DeviceError(AiotensorError):
    """The device faulted. A CUDA fault is sticky: only a new process can use the device again."""

    __module__ = "aiotensor"


class RemoteError(AiotensorError):
    """A handler raised an exception whose type the caller may not build."""

    __module__ = "aiotensor"

    def __init__(self, message: str, type_name: str = "") -> None:
        super().__init__(message)
        self.type_name = type_name


class PeerLost(AiotensorError, ConnectionError):
    """The other process is gone or can't be reached.

    `maybe_ran` is false only when the call surely never started, so that a retry is safe.
    """

    __module__ = "aiotensor"

    def __init__(self, message: str, maybe_ran: bool = True) -> None:
        super().__init__(message)
        self.maybe_ran = maybe_ran


class DeadlineExceeded(AiotensorError, TimeoutError):
    """A call's time ran out."""

    __module__ = "aiotensor"


class AuthError(AiotensorError):
    """One end could not prove itself to the other, or asked for what it may not have."""

    __module__ = "aiotensor"


class CodecError(AiotensorError):
    """A value can't be encoded, or a message can't be decoded."""

    __module__ = "aiotensor"


class Overloaded(AiotensorError):
    """A limit was reached and the work was not started. Retry later."""

    __module__ = "aiotensor"
