from typing import Annotated

import typer

from stream.cli.options import with_kafka
from stream.kafka.settings import Settings

METRICS_PORT = 9108


@with_kafka
def learn(
    settings: Settings,
    metrics_host: Annotated[
        str, typer.Option(envvar="MVT_METRICS_HOST", help="Where metrics are served.")
    ] = "127.0.0.1",
    metrics_port: Annotated[
        int | None,
        typer.Option(
            envvar="MVT_METRICS_PORT", help=f"Default: the first free port from {METRICS_PORT}.", min=0, max=65535
        ),
    ] = None,
) -> None:
    """Run the learner for all of its group's experiments. A second one stands by."""
    import signal
    import threading

    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From a thread: the handler may interrupt this one while it holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())

    from stream.leader.monitor import Monitor
    from stream.leader.service import run_learner

    monitor = Monitor()
    monitor.serve(metrics_host, range(METRICS_PORT, METRICS_PORT + 20) if metrics_port is None else [metrics_port])
    run_learner(settings, monitor, stop)
