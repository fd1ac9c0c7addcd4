"""What the ends of all connections add to `stats()`."""

from aiotensor import _transport
from aiotensor._rpc.callee import Callee
from aiotensor._rpc.caller import Caller
from aiotensor._telemetry import lag, metrics
from aiotensor._telemetry.metrics import stats

__all__ = ["stats"]


def _figures() -> dict[str, int]:
    """Nothing is spent on these between readings but one counter."""
    callees, callers = Callee.alive.members(), Caller.alive.members()
    return {
        "calls_in_flight": sum(len(caller.pending) for caller in callers),
        "calls_running": sum(len(callee.running) for callee in callees),
        "calls_served": Callee.served_by_closed + sum(callee.served for callee in callees),
        "clients": len(callees),
        "remote_objects": sum(len(callee.objects) for callee in callees),
        "streams": sum(len(callee.feeds) for callee in callees),
    }


metrics.sources += (_figures, _transport.stats)
lag.loop_sources.append(lambda: [end.loop for end in Callee.alive.members()])
lag.loop_sources.append(lambda: [end.loop for end in Caller.alive.members()])
