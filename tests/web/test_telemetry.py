"""Tests of logs, metrics and traces."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cli_runner import build_barrier_command
from watchbill import Engine
from watchbill.telemetry.logs import JsonLinesFormatter

SECRET = "hush-hush"


@pytest.fixture
def otlp_bodies(monkeypatch):
    """The request bodies received by a local OTLP collector."""
    bodies = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield bodies
        server.shutdown()


def test_the_engine_log_is_json_with_ids_and_codes_and_no_task_text(cli_runner):
    graph = cli_runner.write_file(
        "graph.json", {"name": SECRET, "tasks": [{"title": SECRET, "run": "echo $KEY >&2; exit 1"}]}
    )
    run = cli_runner.run_json("run", graph, status=1, env={"KEY": SECRET})
    cli_runner.run_command("engine", "stop")
    text = cli_runner.home.log_path.read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    run_entries = [(line["message"], line.get("code")) for line in lines if line.get("run") == run["id"]]
    assert {("Turn failed", "EXIT_STATUS"), ("Run failed", None)} <= set(run_entries)
    assert SECRET in run["tickets"][0]["reason"]
    assert SECRET not in text


def test_exception_and_library_messages_are_omitted(caplog):
    caplog.handler.setFormatter(JsonLinesFormatter())
    try:
        raise ValueError(SECRET) from OSError(28, "No space left on device")
    except ValueError as error:
        logging.getLogger("watchbill").exception("It failed: %s", error)
    logging.getLogger("library").error(SECRET)
    engine_entry, library_entry = map(json.loads, caplog.text.splitlines())
    assert [entry["type"] for entry in engine_entry["errors"]] == [
        "ValueError",
        "OSError(No space left on device)",
    ]
    assert (__file__ in library_entry["source"], SECRET in caplog.text) == (True, False)


async def test_metrics_count_turns_and_waiting_items(engine, http):
    await engine.run([{"id": "a", "run": "true"}, {"id": "b", "run": "true", "approval": True}])
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
        if sample.value
    }
    assert values.keys() >= {("watchbill_commits_total",), ("watchbill_turn_seconds_total",)}
    assert values.items() >= {
        (("watchbill_runs", "blocked"), 1),
        (("watchbill_tickets", "needs_human"), 1),
        (("watchbill_inbox_items",), 1),
        (("watchbill_turns_total", "run", "completed"), 1),
    }


async def test_a_run_is_one_trace_of_tickets_and_turns_across_two_engines(cli_runner, otlp_bodies):
    async with Engine() as engine:
        run_id = await engine.submit([{"title": SECRET, "run": f"{build_barrier_command()}; echo {SECRET}"}])
    async with Engine() as engine:
        cli_runner.write_file("go", "")
        await engine.wait(run_id)
    spans = {
        span.name: span
        for body in otlp_bodies
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }
    run_span, ticket_span, turn_span = spans["run"], spans["ticket"], spans["turn"]
    assert (turn_span.parent_span_id, ticket_span.parent_span_id) == (ticket_span.span_id, run_span.span_id)
    assert run_span.trace_id == ticket_span.trace_id == turn_span.trace_id
    assert SECRET.encode() not in b"".join(otlp_bodies)


async def test_all_spans_of_a_trace_share_one_sampling_decision(cli_runner, otlp_bodies, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0")
    async with Engine() as engine:
        await engine.run([{"id": "a", "run": "true"}])
    assert otlp_bodies == []
