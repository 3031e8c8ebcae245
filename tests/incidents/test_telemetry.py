import pytest
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from deadlockguard.incidents import telemetry
from tests.incidents.samples import NOON, deadlock, finish, stall, start


@pytest.fixture
def spans(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED")
    return InMemorySpanExporter()


@pytest.fixture
def tracer(spans):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    return provider.get_tracer("test")


def test_an_incident_is_an_event_on_the_current_span(tracer, spans):
    with tracer.start_as_current_span("run"), tracer.start_as_current_span("node"):
        telemetry.record(incident := deadlock())
    node, run = spans.get_finished_spans()
    (event,) = node.events
    assert not run.events
    assert (event.name, event.timestamp) == ("deadlockguard.incident", NOON * 1e9)
    assert dict(event.attributes) == {
        "deadlockguard.id": incident.id,
        "deadlockguard.kind": "deadlock",
        "deadlockguard.action": "fallback",
        "deadlockguard.chain": ("analyst", "db", "executor", "api", "analyst"),
        "deadlockguard.victim": "executor",
        "deadlockguard.fix": incident.fix,
        "deadlockguard.time_to_detect": 0.5,
        "deadlockguard.time_to_recover": 1.0,
    }


def test_a_broken_span_raises_nothing_and_the_incident_is_still_counted(tracer, monkeypatch):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter", provider.get_meter)
    monkeypatch.setattr(telemetry, "_counter", telemetry._counter.__wrapped__)
    with tracer.start_as_current_span("node") as span:
        monkeypatch.setattr(span, "add_event", lambda *_: 1 / 0)
        telemetry.record(stall())
    assert '"value": 1' in reader.get_metrics_data().to_json()


def test_the_counter_follows_a_provider_that_is_set_after_the_first_incident(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED")
    code = """
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export
        from deadlockguard.incidents.telemetry import record
        from tests.incidents.samples import deadlock, stall

        record(stall())
        reader = export.InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        for incident in deadlock(), deadlock(), stall():
            record(incident)
        (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        for point in metric.data.data_points:
            print(metric.name, *point.attributes.values(), point.value)
    """
    assert finish(start(code))[0].splitlines() == [
        "deadlockguard.incidents deadlock fallback 2",
        "deadlockguard.incidents stall reported 1",
    ]


def test_opentelemetry_is_never_imported():
    code = """
        import sys
        from deadlockguard.incidents.telemetry import record
        from tests.incidents.samples import stall

        record(stall())
        print("opentelemetry" in sys.modules)
    """
    assert finish(start(code)) == ("False\n", "")
