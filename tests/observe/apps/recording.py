"""The SDK with in-memory exporters, read as plain data."""

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


class Recorded:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()

    def spans(self):
        return [
            {
                "name": span.name,
                "kind": span.kind.name,
                "trace": hex(span.context.trace_id),
                "id": hex(span.context.span_id),
                "parent": span.parent and hex(span.parent.span_id),
                "status": span.status.status_code.name,
                "attributes": dict(span.attributes),
                "events": [dict(event.attributes) for event in span.events],
                "links": [hex(link.context.span_id) for link in span.links],
            }
            for span in self.exporter.get_finished_spans()
        ]

    def metrics(self):
        [resource] = self.reader.get_metrics_data().resource_metrics
        return {
            metric.name: [
                {"value": getattr(point, "value", None), "count": getattr(point, "count", None)}
                | dict(point.attributes or {})
                for point in metric.data.data_points
            ]
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }


def start():
    recorded, provider = Recorded(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(recorded.exporter))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([recorded.reader]))
    return recorded
