"""Whether OpenTelemetry is in use. Until the program has imported it, aiotensor doesn't.

A hot path first tests `API in modules`, which is all that a program without it pays. That
is why this is three modules: `meters` is imported once the program has imported the metrics API,
and `spans` once it has set a provider.
"""

import sys
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from aiotensor._telemetry.spans import Recorder

API: Final = "opentelemetry"
modules: Final = sys.modules
_TRACES, _METRICS, _METERS = f"{API}.trace", f"{API}.metrics", f"{API}.metrics._internal"

_recorder: "Recorder | None" = None


def recorder() -> "Recorder | None":
    """What records calls, once the program has set a tracer provider or a meter provider."""
    global _recorder
    # Many libraries import the API and set nothing. Its public way to ask reads the environment,
    # at a microsecond a time, so look at the variables behind that. One that has been renamed
    # counts as set: recording with no provider is slower, but loses nothing.
    if _recorder is None and (
        (_TRACES in modules and getattr(modules[_TRACES], "_TRACER_PROVIDER", True))
        or (_METRICS in modules and getattr(modules.get(_METERS), "_METER_PROVIDER", True))
    ):
        from aiotensor._telemetry import spans

        _recorder = spans.Recorder()
    return _recorder


def publish_metrics() -> None:
    """Offer `stats` to the meter provider, even one that is set later, with no call being made."""
    if _METRICS in modules:
        import aiotensor._telemetry.meters  # noqa: F401
