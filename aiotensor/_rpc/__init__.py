"""Calls between processes: services, servers, peers, streams and remote objects."""

from aiotensor._rpc.blocking import BlockingPeer, BlockingStream, connect_sync
from aiotensor._rpc.caller import Caller
from aiotensor._rpc.calls import rpc_call
from aiotensor._rpc.metrics import stats
from aiotensor._rpc.objects import RemoteObject, remote
from aiotensor._rpc.opening import Opening
from aiotensor._rpc.peer import Peer, connect
from aiotensor._rpc.scope import current_request
from aiotensor._rpc.server import Server, serve
from aiotensor._rpc.service import Service
from aiotensor._rpc.streams import RemoteStream, rpc_stream
from aiotensor._rpc.target import Options, Target, ranks_from

__all__ = [
    "BlockingPeer",
    "BlockingStream",
    "Caller",
    "Opening",
    "Options",
    "Peer",
    "RemoteObject",
    "RemoteStream",
    "Server",
    "Service",
    "Target",
    "connect",
    "connect_sync",
    "current_request",
    "ranks_from",
    "remote",
    "rpc_call",
    "rpc_stream",
    "serve",
    "stats",
]
