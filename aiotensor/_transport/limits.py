"""Every limit that a user can set.

A peer decides how much it sends and how long it takes. Each field here bounds one thing that a peer
could otherwise make grow for ever. The defaults are choices, meant to be far above honest use.
Those for bytes are shares of the memory that the machine has, or the container if that has less.
"""

from dataclasses import dataclass, field, fields

from aiotensor._internals.container import container_memory

GiB = 1 << 30


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Bounds on what a peer can make this process hold or wait for. Times are in seconds."""

    max_message_bytes: int = 16 * GiB
    """One message with its tensors, sent or received. Past it: `CodecError`."""

    max_depth: int = 128
    """Nesting of one value. Past it: `CodecError`."""

    max_calls: int = 250_000
    """Calls in flight on one connection. Past it: `Overloaded`."""

    max_streams: int = 250_000
    """Open streams on one connection. Past it: `Overloaded`."""

    max_objects: int = 250_000
    """Remote objects of one connection, and handles sent to it. Past it: `Overloaded`."""

    max_queued_bytes: int = field(default_factory=lambda: min(32 * GiB, container_memory() // 2))
    """Bytes waiting to be sent, or half received, on one connection. Past it: `Overloaded`."""

    max_buffered_bytes: int = field(default_factory=lambda: container_memory() // 8)
    """A whole server's arguments of unfinished calls, and unsent replies. Near it, callers wait."""

    max_spilled_bytes: int = 32 * GiB
    """A whole server's replies that wait on disk for slow readers, or 0 to use no disk."""

    max_connections: int = 4096
    """Connections to one server. Past it: `Overloaded`."""

    handshake_timeout: float = 10.0
    """How long a server lets a new connection take to prove itself."""

    heartbeat_timeout: float = 20.0
    """How long a peer's whole process may be silent before it counts as lost."""

    close_timeout: float = 10.0
    """How long a graceful close may take."""

    stuck_timeout: float = 300.0
    """How long a call may run on after its caller has gone, before its process counts as stuck."""

    start_timeout: float = 1800.0
    """How long a pool's worker may take to start, its `init` and `on_start` included."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name == "max_spilled_bytes" and value == 0:
                continue
            if not isinstance(value, int | float) or not value > 0:
                raise ValueError(f"Limits.{each.name} must be a positive number, not {value!r}")
