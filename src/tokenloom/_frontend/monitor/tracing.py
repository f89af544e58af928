"""OpenTelemetry spans. They are made when a request ends, from its timings, so a token costs nothing."""

import os
import threading
import time

from tokenloom._frontend.monitor.record import ReplyRecord, RequestRecord
from tokenloom._protocol.errors import StartupError

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise StartupError("--enable-trace needs OpenTelemetry: pip install 'tokenloom[otel]'.") from None

_FLUSH_SECONDS = 3


class Tracer:
    def __init__(self, endpoint: str | None, model_name: str) -> None:
        self._model_name = model_name
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "tokenloom"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("tokenloom")
        self._propagator = TraceContextTextMapPropagator()

    def export(self, record: RequestRecord) -> None:
        offset = time.time_ns() - time.monotonic_ns()

        def unix_ns(moment: float) -> int:
            return round(moment * 1e9) + offset

        caller = self._propagator.extract(record.trace_headers, Context())
        finishes = [reply.finish for reply in record.replies if reply.finish]
        attributes: dict[str, str | int | list[str]] = {
            "gen_ai.request.model": self._model_name,
            "gen_ai.response.id": record.rid,
            "gen_ai.response.finish_reasons": [finish.type for finish in finishes],
            "gen_ai.usage.input_tokens": len(record.plan.submit.prompt),
            "gen_ai.usage.cache_read.input_tokens": record.replies[0].cached_tokens,
            "gen_ai.usage.output_tokens": sum(len(reply.tokens) for reply in record.replies),
        }
        request = self._tracer.start_span(
            "request", caller, trace.SpanKind.SERVER, attributes, start_time=unix_ns(record.arrived_at)
        )
        parent = trace.set_span_in_context(request, caller)
        for index, reply in enumerate(record.replies):
            for name, start, end in _stages(record.submitted_at, reply):
                span = self._tracer.start_span(
                    name, parent, attributes={"tokenloom.sample_index": index}, start_time=unix_ns(start)
                )
                span.end(unix_ns(min(end, reply.ended_at)))
        if failure := next((finish for finish in finishes if finish.status is not None), None):
            request.set_status(trace.StatusCode.ERROR, failure.message)
        request.end(unix_ns(max(reply.ended_at for reply in record.replies)))

    def close(self) -> None:
        """A collector that is down must not hold up the exit."""
        flush = threading.Thread(target=self._provider.shutdown, name="span-flush", daemon=True)
        try:
            flush.start()
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            self._provider.shutdown()
        else:
            flush.join(_FLUSH_SECONDS)


def _stages(submitted_at: float, reply: ReplyRecord) -> list[tuple[str, float, float]]:
    if reply.timings is None:  # only the worker knows when the queue ended
        return [] if reply.first_token_at is None else [("decode", reply.first_token_at, reply.ended_at)]
    stages = []
    start = submitted_at
    for name in ("queued", "prefill", "decode"):
        seconds: float = getattr(reply.timings, name)
        if seconds or name == "queued":
            stages.append(("queue" if name == "queued" else name, start, start + seconds))
        start += seconds
    return stages


def _exporter(endpoint: str | None) -> SpanExporter:
    """HOST:PORT is OTLP over gRPC, as in SGLang, and a URL that ends in /v1/traces is OTLP over HTTP."""
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"
    )
    if protocol not in ("grpc", "http/protobuf"):
        raise StartupError(f"The OTLP protocol must be grpc or http/protobuf, not {protocol!r}.")
    has_scheme = endpoint is None or "://" in endpoint
    if protocol == "grpc" and not (endpoint or "").endswith("/v1/traces"):
        return over_grpc.OTLPSpanExporter(endpoint if has_scheme else f"http://{endpoint}")
    if endpoint is not None and not has_scheme:
        endpoint = f"http://{endpoint.removesuffix('/v1/traces')}/v1/traces"
    return over_http.OTLPSpanExporter(endpoint)
