"""Whether OpenTelemetry is in use. Until the program has imported it, aiotensor doesn't.

A hot path first tests `API in modules`, which is all that a program without it pays.
"""

import sys
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from aiotensor._observe.spans import Recorder

API: Final = "opentelemetry"
modules: Final = sys.modules

_recorder: "Recorder | None" = None


def recorder() -> "Recorder | None":
    """What records calls, once the program has set a tracer provider or a meter provider."""
    global _recorder
    # Many libraries import the API and set nothing. Its public way to ask reads the environment,
    # at a microsecond a time, so look at the variables behind that.
    if _recorder is None and (
        getattr(modules.get("opentelemetry.trace"), "_TRACER_PROVIDER", None)
        or getattr(modules.get("opentelemetry.metrics._internal"), "_METER_PROVIDER", None)
    ):
        from aiotensor._observe import spans

        _recorder = spans.Recorder()
    return _recorder


def publish_figures() -> None:
    """Offer `stats` to the meter provider, even one that is set later, with no call being made."""
    if "opentelemetry.metrics" in modules:
        import aiotensor._observe.meters  # noqa: F401
