"""OpenTelemetry's instruments. Importing this makes them, on the global meter provider.

OpenTelemetry wants each instrument made once, which an import ensures. Until the program sets a
provider they are the API's proxies, which record nothing.
"""

from functools import partial

from opentelemetry import metrics

from aiotensor._telemetry.labels import BATCH_SIZES, BOUNDS
from aiotensor._telemetry.metrics import METRICS, stats

_meter = metrics.get_meter("aiotensor")

client_duration, server_duration = (
    _meter.create_histogram(
        f"rpc.{side}.call.duration",
        "s",
        f"How long calls and streams last, as their {side} sees them",
        explicit_bucket_boundaries_advisory=BOUNDS,
    )
    for side in ("client", "server")
)
batch_size = _meter.create_histogram(
    "aiotensor.batch.size",
    "{call}",
    "Items in a batch",
    explicit_bucket_boundaries_advisory=BATCH_SIZES,
)


def _observe(name: str, options: metrics.CallbackOptions) -> list[metrics.Observation]:
    return [metrics.Observation(stats()[name])]


for _name, (_kind, _unit, _meaning) in METRICS.items():
    _settings = f"aiotensor.{_name}", [partial(_observe, _name)], _unit, _meaning
    if _kind == "total":
        _meter.create_observable_counter(*_settings)
    else:
        _meter.create_observable_gauge(*_settings)
