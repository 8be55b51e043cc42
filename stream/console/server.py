"""Runs the console."""

import gc
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import ASGIApp

from stream.console.access import Access
from stream.console.analyses import Analyses, AnalystProcess
from stream.console.app import make_app
from stream.console.mirror import Mirror
from stream.console.pages import Pages
from stream.console.templating import compile_templates
from stream.kafka.connect import check_consumer_properties
from stream.kafka.settings import Settings
from stream.listening import http_server, listen, url_of

log = logging.getLogger(__name__)

WORKER_URL = "http://127.0.0.1:8080"
_STOP_SECONDS = 2


def run_console(
    settings: Settings,
    host: str = "127.0.0.1",
    port: int = 8090,
    *,
    key: str | None = None,
    read_only: bool = False,
    worker_url: str = WORKER_URL,
) -> None:
    """Serves until SIGTERM or SIGINT, on the main thread. It starts without Kafka too, so that its pages can say so."""
    access = Access(host, key, read_only=read_only)
    check_consumer_properties(settings)
    with listen(host, port, lacks="MVT_CONSOLE_KEY or --key-file" if key is None else None) as listener:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(0))
        with running(settings, access, worker_url) as app:
            gc.freeze()  # a full collection over numba's objects would hold up a page
            log.info("the console is at %s", url_of(host, listener))
            http_server(app, _STOP_SECONDS).run([listener])


@contextmanager
def running(settings: Settings, access: Access, worker_url: str = WORKER_URL) -> Iterator[ASGIApp]:
    """The app, with the threads and the process that keep its pages current."""
    stop, analyst = threading.Event(), AnalystProcess(settings)
    mirror = Mirror(settings, stop)
    analyses = Analyses(lambda: mirror.state.snapshots, analyst.analyse)
    jobs = mirror.follow_snapshots, mirror.follow_commands, lambda: analyses.run(stop)
    threads = [threading.Thread(target=job, name="mvt-console", daemon=True) for job in jobs]
    try:
        for thread in threads:
            thread.start()
        compile_templates()
        yield make_app(Pages(mirror, analyses, access, worker_url))
    finally:
        stop.set()
        analyst.close()
        for thread in threads:
            thread.join(_STOP_SECONDS)
