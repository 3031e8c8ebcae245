"""Captures everything that the guard sends out: logs, the store, OpenTelemetry and Redis."""

import logging
import sqlite3
from contextlib import closing, contextmanager
from unittest import mock

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from deadlockguard._history import telemetry, writer
from deadlockguard.redis import configure
from tests.support import spawn, until


class Outputs(logging.Handler):
    def __init__(self, store, server):
        super().__init__()
        self.store, self.server = store, server
        self.logged, self.commands, self.measured = [], [], []
        self.reader = None
        self.span = TracerProvider(shutdown_on_exit=False).get_tracer("test").start_span("test")

    def emit(self, record):
        incident = getattr(record, "incident", None)
        self.logged += [self.format(record), repr(incident and incident.to_dict())]

    def look_at_live_work(self):
        """Return once a heartbeat and the metrics have been read while the work is blocked."""
        before = self._sent("beat")
        until(lambda: self._sent("beat") >= before + 2)
        self._measure()

    def by_destination(self, incidents):
        """Return the text of each output, once these incidents have reached all of them."""
        ids = [incident.id for incident in incidents]
        until(lambda: all(id in self._texts()[to] for id in ids for to in ("log", "redis")))
        assert writer.current().flush(30)
        self._measure()
        with closing(sqlite3.connect(self.store)) as db:
            texts = self._texts() | {"store": "\n".join(db.iterdump())}
        assert all(id in texts["store"] for id in ids)
        return texts

    def _texts(self):
        events = [dict(event.attributes) for event in self.span.events]
        return {
            "log": "\n".join(self.logged),
            "redis": "\n".join(self.commands),
            "spans": repr(events),
            "metrics": "\n".join(self.measured),
        }

    def _measure(self):
        if data := self.reader.get_metrics_data():
            self.measured.append(data.to_json())

    def _sent(self, operation):
        return sum(f" deadlockguard {operation} " in command for command in self.commands)

    def _monitor(self, monitor):
        for event in monitor.listen():
            if event["command"] == "ECHO end":
                return
            self.commands.append(event["command"])


@contextmanager
def metrics_reader():
    """Give the guard's instruments a provider of their own, since the global one is final."""
    reader, instruments = InMemoryMetricReader(), runtime.part(telemetry.Metrics)
    provider = MeterProvider([reader], shutdown_on_exit=False)
    with (
        mock.patch.object(metrics, "get_meter", provider.get_meter),
        mock.patch.dict(vars(instruments), vars(telemetry.Metrics())),
        mock.patch.object(runtime.durations, "listener"),
    ):
        instruments.connect()
        yield reader


@contextmanager
def captured(store, server):
    outputs, logger = Outputs(store, server), logging.getLogger("deadlockguard")
    level = logger.level
    logger.addHandler(outputs)
    logger.setLevel(logging.DEBUG)
    with (
        metrics_reader() as outputs.reader,
        server.client.monitor() as monitor,
    ):
        monitoring = spawn(outputs._monitor, monitor)
        dg.store_incidents(store)
        configure(server.url)
        try:
            yield outputs
        finally:
            configure(None)
            logger.removeHandler(outputs)
            logger.setLevel(level)
            server.client.echo("end")
            monitoring.result(20)
