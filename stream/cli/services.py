"""What `learn` and `ingest` share: they run until they are stopped, and serve metrics meanwhile."""

import signal
import threading
from collections.abc import Sequence
from typing import Annotated

import typer

METRICS_PORT = 9108

MetricsHost = Annotated[str, typer.Option(envvar="MVT_METRICS_HOST", help="Where metrics are served.")]
MetricsPort = Annotated[
    int | None,
    typer.Option(
        envvar="MVT_METRICS_PORT", help=f"Default: the first free port from {METRICS_PORT}.", min=0, max=65535
    ),
]


def metrics_ports(given: int | None) -> Sequence[int]:
    return range(METRICS_PORT, METRICS_PORT + 20) if given is None else [given]


def stop_on_signal() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From a thread: the handler may interrupt this one while it holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
