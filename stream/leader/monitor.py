"""The learner's metrics and health checks. Counts are as last committed, so a restart never takes them back."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias, get_args
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from stream import metrics
from stream.errors import InputError
from stream.events.wire import Reason
from stream.experiment.arm import Arm
from stream.records.counts import Counts

if TYPE_CHECKING:
    from stream.leader.term import Term

log = logging.getLogger(__name__)

Sample: TypeAlias = tuple[metrics.Metric, tuple[str, ...], float]

_AGES = (metrics.WATERMARK_DELAY, metrics.PUBLISHED_AGE)  # kept as times, so that they grow while the loop is stuck


class Monitor(Collector):
    def __init__(self) -> None:
        self.ready = False
        self.faults = 0
        self._samples: list[Sample] | None = None
        self._highest: dict[str, int] = {}

    def show(self, term: "Term | None") -> None:
        self._samples = None if term is None else [*self._of_stream(term), *_of_experiments(term)]

    def collect(self) -> Iterable[Metric]:
        samples = self._samples
        own: list[Sample] = [(metrics.LEADER, (), samples is not None), (metrics.FAULTS, (), self.faults)]
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for metric, labels, value in [*own, *(samples or ())]:
            kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
            family = families.setdefault(metric.name, kind(metric.name, metric.help, labels=metric.labels))
            family.add_metric(labels, time.time() - value / 1000 if metric in _AGES else value)
        return families.values()

    def serve(self, host: str, ports: Sequence[int]) -> None:
        """Listens on the first of these ports that is free."""
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        exposition = make_wsgi_app(registry)

        def app(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
            if environ["PATH_INFO"] == "/metrics":
                return exposition(environ, start)  # type: ignore[no-any-return]
            status = {"/healthz": "200 OK", "/readyz": "200 OK" if self.ready else "503 Starting"}
            start(line := status.get(environ["PATH_INFO"], "404 Not Found"), [("Content-Type", "text/plain")])
            return [line.encode()]

        for port in ports:
            try:
                server = make_server(host, port, app, ThreadingWSGIServer, _Quiet)
                break
            except OSError as error:
                if port == ports[-1]:
                    raise InputError(f"--metrics-port: cannot listen on {host}:{port}: {error.strerror}") from None
        threading.Thread(target=server.serve_forever, name="mvt-metrics", daemon=True).start()
        log.info("metrics are at http://%s:%d/metrics", host, server.server_port)

    def _of_stream(self, term: "Term") -> Iterator[Sample]:
        engine, progress = term.engine, term.inputs.progress
        counts = engine.stream_counts(Counts())
        for fate, count in (
            ("matched", counts.matched),
            ("unmatched", counts.unmatched),
            ("late", counts.late_conversions),
        ):
            # An earlier copy of an impression can unmatch a conversion, and Prometheus takes any dip for a reset.
            self._highest[fate] = max(count, self._highest.get(fate, 0))
            yield metrics.CONVERSIONS, (fate,), self._highest[fate]
        for reason in get_args(Reason):
            yield metrics.DEAD_LETTERS, (reason,), engine.state.rejected.get(reason, 0)
        for kind, (name, topic) in zip(("impressions", "conversions"), progress.state.topics.items(), strict=True):
            yield metrics.LAG, (kind,), progress.lag(name)
            yield metrics.GAPS, (kind,), topic.gaps
            yield metrics.RECORDS_LOST, (kind,), topic.records_lost
        yield metrics.GAPS, ("journal",), term.head.journal_gaps
        yield metrics.GAPS, ("flood",), engine.join.state.floods
        yield metrics.WAITING, (), counts.waiting
        yield metrics.FOREIGN, (), counts.foreign
        yield metrics.LEARNER_CONNECTED, (), term.prober.trouble is None
        yield metrics.TRIM_FAILURES, (), term.prober.cluster.trim_failures
        yield metrics.COMMIT_SECONDS, (), term.commit_seconds
        if engine.join.state.watermark_ms:
            yield metrics.WATERMARK_DELAY, (), engine.join.state.watermark_ms


def _of_experiments(term: "Term") -> Iterator[Sample]:
    for name, study in term.engine.studies.items():
        counts, definition = term.engine.counts(name), study.definition
        outcomes = {"converted": counts.converted, "unconverted": counts.unconverted, "unknown": counts.unknown}
        fates = {"opened": counts.open + sum(outcomes.values()), "duplicate": counts.duplicate, "late": counts.late}
        yield from ((metrics.IMPRESSIONS, (name, fate), count) for fate, count in fates.items())
        yield from ((metrics.OUTCOMES, (name, outcome), count) for outcome, count in outcomes.items())
        for arm in Arm:
            for outcome, count in zip(("unconverted", "converted"), study.by_arm[arm].tolist(), strict=True):
                yield metrics.ARM_OUTCOMES, (name, arm.name.lower(), outcome), count
        holdout = definition.experiment.holdout
        yield metrics.HOLDOUT_SHARE, (name,), holdout.share if holdout and not definition.shipped else 0
        yield metrics.OPEN, (name,), counts.open
        yield metrics.CAPPED, (name,), counts.capped
        yield metrics.WITHOUT_CONTEXT, (name,), counts.without_context
        if name in term.published_ms:
            yield metrics.PUBLISHED_AGE, (name,), term.published_ms[name]


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass
