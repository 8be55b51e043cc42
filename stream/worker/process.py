"""Runs a worker, in one process or several."""

import functools
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from stream.client.connection import WAIT_SECONDS, Connection
from stream.decide.warm import warm_up
from stream.errors import InputError
from stream.kafka.cluster import reach
from stream.kafka.settings import Settings
from stream.listening import listen, url_of
from stream.worker.app import App
from stream.worker.counters import SharedCounters
from stream.worker.guard import Guard
from stream.worker.meter import Meter
from stream.worker.server import make_server

log = logging.getLogger(__name__)

_READY_SECONDS = 10.0
_STOP_SECONDS = int(WAIT_SECONDS) + 1


def run_worker(
    settings: Settings, host: str = "127.0.0.1", port: int = 8080, *, api_key: str | None = None, workers: int = 1
) -> None:
    """Serves until SIGTERM or SIGINT, on the main thread. Raises Unavailable if Kafka is out of reach at the start."""
    guard = Guard(api_key, host)
    if workers > 1 and not hasattr(os, "fork"):
        raise InputError("--workers: this system cannot fork; run several workers on different ports")
    with listen(host, port, lacks="MVT_API_KEY or --api-key-file" if api_key is None else None) as listener:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(0))
        reach(settings)
        warm_up()  # once, for all the processes
        log.info("serving on %s", url_of(host, listener))
        serve = functools.partial(_serve, settings, listener, guard, [SharedCounters() for _ in range(workers)])
        if workers == 1:
            serve(0, None)
        else:
            _supervise(serve, workers)


def _serve(
    settings: Settings,
    listener: socket.socket,
    guard: Guard,
    counters: Sequence[SharedCounters],
    own: int,
    parent: int | None,
) -> None:
    async def stop_if_orphaned() -> None:
        server.should_exit |= parent is not None and os.getppid() != parent

    meter = Meter(counters, own)
    connection = Connection(settings, meter.skipped)
    try:
        server = make_server(App(connection, meter, guard), _STOP_SECONDS)
        server.config.callback_notify = stop_if_orphaned
        # A process that took connections before it was ready would refuse requests that its siblings could answer.
        connection.follower.wait(_READY_SECONDS)
        gc.freeze()  # a full collection over numba's objects would stall requests for tens of milliseconds
        server.run([listener])
    finally:
        connection.close()


def _supervise(serve: Callable[[int, int], None], count: int) -> None:
    """Keeps `count` processes running. This one has no Kafka client, so it is safe to fork."""

    def start(own: int) -> BaseProcess:
        process = multiprocessing.get_context("fork").Process(target=serve, args=(own, os.getpid()))
        process.start()
        return process

    processes: list[BaseProcess] = []
    try:
        processes.extend(map(start, range(count)))
        while True:
            wait([process.sentinel for process in processes])
            time.sleep(1)  # so that a process that cannot start does not spin
            for own, process in enumerate(processes):
                if not process.is_alive():
                    log.warning("process %s ended with status %s; starting another", process.pid, process.exitcode)
                    processes[own] = start(own)
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(2 * _STOP_SECONDS)
            process.kill()
