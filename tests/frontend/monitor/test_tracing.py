"""Spans, as a collector on loopback receives them."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from tests.frontend.monitor.helpers import PROMPT, body
from tokenloom import StartupError

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def spans_of(export):
    return [
        span for resource in export.resource_spans for scope in resource.scope_spans for span in scope.spans
    ]


@contextlib.contextmanager
def grpc_collector(spans):
    class Collector(services.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(spans_of(request))
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0).wait()


@contextlib.contextmanager
def http_collector(spans):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            spans.extend(spans_of(messages.ExportTraceServiceRequest.FromString(data)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        server.shutdown()


def attributes(span):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}


def test_spans_continue_the_callers_trace_and_are_sent_by_the_exit(serving):
    spans = []
    with (
        grpc_collector(spans) as endpoint,
        serving("--enable-trace", "--otlp-traces-endpoint", endpoint) as (_, http),
    ):

        def post(rid, parent=None, **fields):
            headers = {"traceparent": parent, "tracestate": "shop=1"} if parent else {}
            return http.post("/generate", json=body(rid=rid, **fields), headers=headers)

        timings = post("traced", f"00-{TRACE}-{CALLER}-01").json()["meta_info"]["timings"]
        post("alone")
        post("unsampled", f"00-{TRACE}-{CALLER}-00")
        assert post("garbled", "nonsense").status_code == 200
        assert post("failed", hook="hold").status_code == 400
        http.get("/health_generate")

    requests = {attributes(span)["gen_ai.response.id"]: span for span in spans if span.name == "request"}
    assert requests.keys() == {"traced", "alone", "garbled", "failed"}
    request = requests["traced"]
    assert (request.trace_id.hex(), request.parent_span_id.hex(), request.trace_state) == (
        TRACE,
        CALLER,
        "shop=1",
    )
    usage = [attributes(request)[f"gen_ai.usage.{kind}_tokens"] for kind in ("input", "output")]
    assert usage == [len(PROMPT), 8]
    stages = [span for span in spans if span.parent_span_id == request.span_id]
    assert [span.name for span in stages] == ["queue", "prefill", "decode"]
    lengths = [(span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 for span in stages]
    assert lengths == pytest.approx([timings[name] for name in ("queued", "prefill", "decode")], abs=1e-6)
    assert request.start_time_unix_nano <= stages[0].start_time_unix_nano
    assert stages[-1].end_time_unix_nano <= request.end_time_unix_nano
    assert requests["alone"].trace_id.hex() != TRACE and not requests["alone"].parent_span_id
    assert "hold" in requests["failed"].status.message and not request.status.code


def test_an_engine_sends_spans_over_http(make_engine):
    spans = []
    with http_collector(spans) as url, make_engine(enable_trace=True, otlp_traces_endpoint=url) as engine:
        engine.generate("Hi", n=2, max_new_tokens=3, ignore_eos=True)
    assert sorted(span.name for span in spans) == sorted(["request", *["queue", "prefill", "decode"] * 2])


def test_a_collector_that_never_answers_harms_nothing(serving):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"127.0.0.1:{silent.getsockname()[1]}"
        with serving("--enable-trace", "--otlp-traces-endpoint", endpoint) as (server, http):
            assert http.post("/generate", json=body()).status_code == 200
        assert server.process.returncode == 0


def test_an_endpoint_without_tracing_is_refused(make_engine):
    with pytest.raises(StartupError, match="needs --enable-trace"):
        make_engine(otlp_traces_endpoint="127.0.0.1:1")
