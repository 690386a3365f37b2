"""Spans reach a collector on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch

import pytest

from tensorgate.telemetry import tracing
from tests.grpc.support import connect, failure_of, infer
from tests.http.fixtures import ECHO, PREDICT, RAISES, ROWS
from tests.support import write_model

TRACE, PARENT = "12" * 16, "34" * 8


@pytest.fixture
def collector():
    otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in otlp.ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("workers", [1, 2])
def test_spans_continue_the_caller_s_trace(serve, repository, collector, workers):
    url, spans = collector
    write_model(repository, "echo", ECHO)
    write_model(repository, "raises", RAISES)
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "no_proxy": "127.0.0.1"}
    server = serve(repository, f"--workers={workers}", env=env)
    server.http.post(PREDICT, json=ROWS, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    server.http.post(PREDICT, json=ROWS, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    server.predict("raises", instances=["a"])
    server.http.post("/v2/models/invented/infer", headers={"traceparent": "nonsense"})
    server.stop()  # It sends what it has on the way out.

    stages = ["decode", "queue", "model", "encode"]
    by_name = {span.name: span for span in spans}
    assert sorted(x.name for x in spans) == sorted(
        [*stages, "predict echo", "predict raises", "infer"]
    )
    root = by_name["predict echo"]
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE, PARENT)
    moments = [root.start_time_unix_nano]
    for stage in map(by_name.get, stages):
        assert stage.parent_span_id == root.span_id
        moments += stage.start_time_unix_nano, stage.end_time_unix_nano
    moments.append(root.end_time_unix_nano)
    assert moments == sorted(moments)
    status = by_name["predict raises"].status
    assert status.code == status.STATUS_CODE_ERROR


def test_a_grpc_call_has_rpc_attributes(serve, collector):
    url, spans = collector
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "no_proxy": "127.0.0.1"}
    server = serve("--demo", "--grpc-port=0", env=env)
    with connect(server.grpc_address) as channel:
        failure_of(infer, channel, [1], metadata=[("traceparent", f"00-{TRACE}-{PARENT}-01")])
    server.stop()
    (span,) = spans
    found = {x.key: x.value.string_value or x.value.int_value for x in span.attributes}
    assert (span.trace_id.hex(), found["rpc.method"]) == (TRACE, "ModelInfer")
    assert (found["rpc.grpc.status_code"], "http.route" in found) == (5, False)


def test_without_the_extra_only_asking_for_tracing_is_an_error(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    with patch.object(tracing, "find_spec", side_effect=ModuleNotFoundError):
        assert not tracing.is_wanted(None)
        with pytest.raises(ValueError, match=r"pip install '\.\[otel\]'"):
            tracing.is_wanted(True)


@pytest.mark.parametrize(
    ("variables", "service", "exports", "warning"),
    [
        ({}, "tensorgate", True, ""),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=mine"}, "mine", True, ""),
        ({"OTEL_SERVICE_NAME": "mine", "OTEL_TRACES_EXPORTER": "none"}, "mine", False, ""),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "tensorgate", False, "'zipkin' is not supported"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "tensorgate", True, "not 'grpc'"),
    ],
)
def test_the_standard_variables(monkeypatch, caplog, variables, service, exports, warning):
    pytest.importorskip("opentelemetry.exporter.otlp.proto.http")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with patch("opentelemetry.sdk.trace.export.BatchSpanProcessor") as processor:
        tracer = tracing.Tracer()
    assert tracer._tracer.resource.attributes["service.name"] == service
    assert processor.called == exports
    assert warning in caplog.text if warning else not caplog.text
