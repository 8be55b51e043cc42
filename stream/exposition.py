"""Serves the metrics and health checks of a process that has no HTTP server of its own."""

import logging
import socket
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from stream import metrics
from stream.errors import InputError

log = logging.getLogger(__name__)

Sample: TypeAlias = tuple[metrics.Metric, tuple[str, ...], float]


def families(samples: Iterable[Sample]) -> Iterable[Metric]:
    found: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for metric, labels, value in samples:
        kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
        found.setdefault(metric.name, kind(metric.name, metric.help, labels=metric.labels)).add_metric(labels, value)
    return found.values()


def serve(collector: Collector, not_ready: Callable[[], str | None], host: str, ports: Sequence[int]) -> None:
    """Listens on the first of these ports that is free."""
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    exposition = make_wsgi_app(registry)

    def app(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            return exposition(environ, start)  # type: ignore[no-any-return]
        why = not_ready()
        status = {"/healthz": "200 OK", "/readyz": f"503 Not ready: {why}" if why else "200 OK"}
        start(line := status.get(environ["PATH_INFO"], "404 Not Found"), [("Content-Type", "text/plain")])
        return [line.encode()]

    for port in ports:
        try:
            server = make_server(host, port, app, _IPv6Server if ":" in host else ThreadingWSGIServer, _Quiet)
            break
        except OSError as error:
            if port == ports[-1]:
                raise InputError(f"--metrics-port: cannot listen on {host}:{port}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, name="mvt-metrics", daemon=True).start()
    log.info("metrics are at http://%s:%d/metrics", f"[{host}]" if ":" in host else host, server.server_port)


class _IPv6Server(ThreadingWSGIServer):
    address_family = socket.AF_INET6


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass
