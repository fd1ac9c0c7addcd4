"""Spans and durations for calls and batches, through OpenTelemetry's API.

A call begins in one callback and ends in another, so its span can't be a `with` block. A `Record`
holds it instead, and whoever settles the call ends that, once. Names and attributes follow
OpenTelemetry's stable conventions for RPC (semantic conventions 1.45).
"""

import asyncio
import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from opentelemetry import context, propagate, trace
from opentelemetry.metrics import Histogram
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode

from aiotensor._errors import AuthError
from aiotensor._telemetry import meters
from aiotensor._telemetry.labels import OTHER, label, recognize, status_of

Carrier = dict[str, str]
"""The trace context and baggage, as they travel with a request."""

_NAME_LENGTH = 100
"""A caller chooses the name that it asks for, so a span takes no more than this. A round number."""
_SYSTEM = "aiotensor"

_relaying = contextvars.ContextVar("relaying", default=False)
"""The running handler passes a request on, so the name in its call is a stranger's choice."""


class Record:
    """One call, from one end's side."""

    __slots__ = ("_began", "_durations", "_own", "_span", "name")

    def __init__(self, name: str, own: bool, span: Span, durations: Histogram) -> None:
        self.name = name
        self._own = own
        """The program chose the name. If it is mistyped, the server says so."""
        self._span = span
        self._durations = durations
        self._began = perf_counter()

    def sent_to(self, address: str, port: int) -> None:
        """Only on the span: each worker of a pool has an address that is never used again."""
        self._span.set_attribute("server.address", address)
        if port:
            self._span.set_attribute("server.port", port)

    def end(self, error: BaseException | None = None) -> None:
        elapsed, span = perf_counter() - self._began, self._span
        if error is None:
            recognize(self.name)
        title, attributes = _naming(self.name, self._own and not isinstance(error, AuthError))
        attributes |= _record_status(span, error)
        span.update_name(title)
        span.set_attributes(attributes)
        if attributes["rpc.method"] != self.name:
            span.set_attribute("rpc.method_original", self.name[:_NAME_LENGTH])
        span.end()
        self._durations.record(elapsed, attributes, trace.set_span_in_context(span))


def _naming(name: str, own: bool) -> tuple[str, dict[str, str]]:
    """A span's name, and the attributes that say what was called."""
    method = name if own else label(name)
    attributes = {"rpc.system.name": _SYSTEM, "rpc.method": method}
    return _SYSTEM if method == OTHER else method, attributes


def _record_status(span: Span, error: BaseException | None) -> dict[str, str]:
    """Put an error on `span`, and give the attributes for it. A cancellation is no error."""
    attributes = {"rpc.status_code": status_of(error)}
    if error is None or isinstance(error, asyncio.CancelledError):
        return attributes
    span.set_status(StatusCode.ERROR, type(error).__qualname__)
    if span.is_recording():
        try:
            span.record_exception(error)
        except Exception:  # Its `__str__` is broken, and the call must still settle.
            span.add_event("exception", {"exception.type": type(error).__qualname__})
    return {**attributes, "error.type": type(error).__qualname__}


class Recorder:
    """With no tracer provider, its spans record nothing and stand for their parents."""

    def __init__(self) -> None:
        self._tracer = trace.get_tracer("aiotensor")

    def _start(self, name: str, own: bool, kind: SpanKind, parent: context.Context | None) -> Span:
        title, attributes = _naming(name, own)
        span = self._tracer.start_span(title, parent, kind, attributes)
        if span.get_span_context().is_valid:
            return span
        return trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context())

    def calling(self, name: str) -> tuple[Record, Carrier]:
        """Begin a call under the current span. The carrier goes with the request."""
        own = not _relaying.get()
        span, carrier = self._start(name, own, SpanKind.CLIENT, None), Carrier()
        propagate.inject(carrier, trace.set_span_in_context(span))
        return Record(name, own, span, meters.client_duration), carrier

    def serving(
        self, name: str, carrier: Carrier | None, variables: contextvars.Context, found: bool
    ) -> Record:
        """Begin serving a request. Its span and the caller's baggage are current in `variables`.

        `found` means that its handler is here: it is neither refused nor passed on.
        """
        if found:
            recognize(name)
        variables.run(_relaying.set, not found)
        # From an empty context: the span that was current at `serve` is no request's parent.
        parent = propagate.extract(carrier or {}, context.Context())
        span = self._start(name, False, SpanKind.SERVER, parent)
        variables.run(context.attach, trace.set_span_in_context(span, parent))
        return Record(name, False, span, meters.server_duration)

    def current(self) -> SpanContext | None:
        """The current span, for a later one to link to."""
        found = trace.get_current_span().get_span_context()
        return found if found.is_valid else None

    @contextmanager
    def batch(self, name: str, callers: list[SpanContext | None]) -> Iterator[None]:
        """A batch belongs to no one caller's trace: it starts its own, with a link to each."""
        function = {"code.function.name": name}
        meters.batch_size.record(len(callers), function)
        span = self._tracer.start_span(
            f"batch {name}",
            attributes={**function, "aiotensor.batch.size": len(callers)},
            links=[Link(caller) for caller in callers if caller is not None],
        )
        with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
            try:
                yield
            except BaseException as error:
                span.set_attributes(_record_status(span, error))
                raise
