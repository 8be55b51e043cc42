"""`mvt-stream learn`."""

from stream.cli.options import with_kafka
from stream.cli.services import MetricsHost, MetricsPort, metrics_ports, stop_on_signal
from stream.kafka.settings import Settings


@with_kafka
def learn(settings: Settings, metrics_host: MetricsHost = "127.0.0.1", metrics_port: MetricsPort = None) -> None:
    """Run the learner for all of its group's experiments. A second one stands by."""
    stop = stop_on_signal()

    from stream.exposition import serve
    from stream.leader.monitor import Monitor
    from stream.leader.service import run_learner

    monitor = Monitor()
    serve(monitor, monitor.not_ready, metrics_host, metrics_ports(metrics_port))
    run_learner(settings, monitor, stop)
