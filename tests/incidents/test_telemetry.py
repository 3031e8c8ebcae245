import asyncio
from contextlib import suppress

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import deadlockguard as dg
from tests.incidents.samples import finish, start


@pytest.fixture
def spans(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED")
    return InMemorySpanExporter()


@pytest.fixture
def tracer(spans):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    return provider.get_tracer("test")


def events(spans):
    found = [(span.name, event) for span in spans.get_finished_spans() for event in span.events]
    return [(name, event) for name, event in found if event.name != "exception"]


@pytest.mark.parametrize("fallback", [None, dg.SKIP])
def test_a_timeout_is_an_event_on_the_span_around_the_call(tracer, spans, never, fallback):
    research = dg.agent_endpoint(name="research", timeout=0.02, fallback=fallback)(
        lambda: never.wait()
    )
    with dg.run() as run, tracer.start_as_current_span("run"):
        for _ in range(5):
            with tracer.start_as_current_span("node"), suppress(dg.StallError):
                research()
    assert [(name, event.attributes["deadlockguard.id"]) for name, event in events(spans)] == [
        ("node", incident.id) for incident in run.incidents
    ]
    assert len(run.incidents) == 5


def test_a_deadlock_is_an_event_on_the_span_that_closed_it(tracer, spans):
    db = dg.Lock("db")

    @dg.agent_endpoint(name="analyst", fallback=dg.SKIP)
    async def analyst():
        async with db:
            with tracer.start_as_current_span("query"):
                async with db:
                    pass

    with dg.run() as run, tracer.start_as_current_span("run"):
        asyncio.run(analyst())
    ((name, event),), (incident,) = events(spans), run.incidents
    assert (name, event.name) == ("query", "deadlockguard.incident")
    assert (
        dict(event.attributes).items()
        >= {
            "deadlockguard.kind": "deadlock",
            "deadlockguard.chain": ("analyst", "db", "analyst"),
            "deadlockguard.victim": "analyst",
            "deadlockguard.fix": incident.fix,
        }.items()
    )


def test_a_broken_span_does_not_stop_recovery(tracer, monkeypatch, never):
    research = dg.agent_endpoint(timeout=0.02, fallback=lambda: "notes")(lambda: never.wait())
    with tracer.start_as_current_span("node") as span:
        monkeypatch.setattr(span, "add_event", lambda *_: 1 / 0)
        assert research() == "notes"


def test_incidents_are_counted_once_a_provider_is_set_and_nothing_is_imported_before(monkeypatch):
    monkeypatch.delenv("OTEL_SDK_DISABLED")
    code = """
        import contextlib, sys, threading
        import deadlockguard as dg
        from deadlockguard._core import delivery

        def hang(**policy):
            with contextlib.suppress(dg.StallError):
                dg.agent_endpoint(timeout=0.02, **policy)(lambda: threading.Event().wait())()

        delivery.PATIENCE = 30
        hang()
        assert "opentelemetry" not in sys.modules
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export

        hang()
        reader = export.InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        hang(), hang(), hang(fallback=dg.SKIP)
        (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        for point in metric.data.data_points:
            print(metric.name, *point.attributes.values(), point.value)
    """
    assert finish(start(code))[0].splitlines() == [
        "deadlockguard.incidents timeout raised 2",
        "deadlockguard.incidents timeout skipped 1",
    ]
