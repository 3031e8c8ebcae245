import asyncio
import threading
from contextlib import suppress

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from deadlockguard._history import telemetry
from tests.incidents.outputs import metrics_reader
from tests.incidents.samples import finish, start
from tests.support import Unwakeable, spawn, until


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
        from deadlockguard._core import reporting

        def hang(**policy):
            with contextlib.suppress(dg.StallError):
                dg.agent_endpoint(name="job", timeout=0.02, **policy)(threading.Event().wait)()

        reporting.PATIENCE = 30
        hang()
        assert "opentelemetry" not in sys.modules
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export

        hang()
        reader = export.InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        hang(), hang(), hang(fallback=dg.SKIP)
        found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        (metric,) = [each for each in found if each.name.endswith("incidents")]
        for point in metric.data.data_points:
            print(metric.name, *point.attributes.values(), point.value)
    """
    assert finish(start(code))[0].splitlines() == [
        "deadlockguard.incidents timeout raised job 2",
        "deadlockguard.incidents timeout skipped job 1",
    ]


@pytest.fixture
def series(spans):
    """Returns a metric's points, by the values of their attributes."""
    with metrics_reader() as reader:

        def read(name):
            [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
            [metric] = [each for each in scope.metrics if each.name == f"deadlockguard.{name}"]
            return {tuple(point.attributes.values()): point for point in metric.data.data_points}

        yield read


def test_work_in_flight_and_its_durations_are_measured(series, clock):
    entered, go = threading.Barrier(3, timeout=20), threading.Event()
    work = dg.agent_endpoint(name="work")(lambda: (entered.wait(), go.wait(20)))
    running = [spawn(work), spawn(work)]
    entered.wait()
    assert series("activities")["function", "work"].value == 2
    clock.advance(3)
    go.set()
    for each in running:
        each.result(20)
    assert series("activities")["function", "work"].value == 0
    point = series("duration")["function", "work"]
    assert (point.count, point.sum) == (2, pytest.approx(6))


def test_stuck_threads_and_incidents_are_measured(series, clock):
    entered, stuck = threading.Event(), Unwakeable()
    guard = dg.agent_endpoint(name="work", timeout=60, fallback=dg.SKIP)
    call = spawn(guard(lambda: entered.set() or stuck.wait()))
    assert entered.wait(20)
    clock.advance(61)
    call.result(20)
    try:
        until(lambda: series("stuck_threads")[()].value >= 1)
        assert series("incidents")["timeout", "skipped", "work"].value == 1
    finally:
        stuck.set()


def test_names_that_never_recur_make_a_bounded_number_of_series(series):
    for number in range(telemetry.MAX_NAMES + 50):
        dg.agent_endpoint(name=f"job {number}")(lambda: None)()
    points = series("duration")
    assert len(points) == telemetry.MAX_NAMES + 1
    assert points["function", telemetry.OTHER].count == 50


def test_no_telemetry_runs_on_the_watchdog_or_under_the_mutex(series, tracer, monkeypatch, never):
    calls = {}

    def spy(name):
        return lambda *_: calls.setdefault(name, []).append(runtime.must_not_wait()) or 1 / 0

    instruments = runtime.part(telemetry.Metrics)
    monkeypatch.setattr(instruments._incidents, "add", spy("count"))
    monkeypatch.setattr(instruments._durations, "record", spy("duration"))
    with tracer.start_as_current_span("node") as span:
        monkeypatch.setattr(span, "add_event", spy("event"))
        assert dg.agent_endpoint(lambda: "fine")() == "fine"
        dg.agent_endpoint(timeout=0.02, fallback=dg.SKIP)(lambda: never.wait())()
    until(lambda: len(calls) == 3)
    assert calls == {"duration": [False], "event": [False], "count": [False]}
