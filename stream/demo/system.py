"""The demo's learner, worker and console, each in a process of its own."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack

from stream.analysis import warm
from stream.control.admin import Admin
from stream.decide.warm import warm_up as warm_up_decisions
from stream.demo.caller import Caller
from stream.errors import InputError, Unavailable
from stream.experiment.file import Experiment
from stream.kafka.embedded import embedded_broker
from stream.kafka.log import Log
from stream.records.latest import LatestSnapshots
from stream.records.snapshot import Snapshot

PATIENCE_SECONDS = 180
USER = "demo"  # in the history


class System:
    def __init__(self, experiment: Experiment, stack: ExitStack, console_port: int | None = None) -> None:
        """Returns once the experiment is served. All that it starts ends when `stack` closes.

        There is a console unless its port is None; 0 takes any free one.
        """
        with _listening(console_port or 0) as console, _listening(0) as worker:
            self._ports = worker.getsockname()[1], console.getsockname()[1]
        self.settings = stack.enter_context(embedded_broker())
        self.admin = Admin(self.settings)
        self.admin.apply([experiment], by=USER)
        self.worker = Caller(f"http://127.0.0.1:{self._ports[0]}")
        stack.callback(self.worker.close)
        self.console_url = f"http://127.0.0.1:{self._ports[1]}"
        self._name, self._stack = experiment.name, stack
        self._errors = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._snapshots = stack.enter_context(Log(self.settings, self.settings.snapshots, kept=True))
        self._latest = LatestSnapshots(lambda snapshot: snapshot)
        self._snapshot: Snapshot | None = None

        # On a first run the learner compiles for longest. Meanwhile this process compiles all the other kernels, into
        # the cache on disk that they share, so that none is compiled twice.
        self._start("learner")
        warm_up_decisions()
        self._start("worker")
        if console_port is not None:
            self._start("console")
        warm.warm_up()
        self._wait(self._is_serving, "the learner and the worker did not start")
        if console_port is not None:
            self._wait(self._has_console, "the console did not start")

    def snapshot(self) -> Snapshot | None:
        """The experiment's latest, unless it was deleted. Raises Unavailable if one of the processes has ended."""
        for role, child in self._children.items():
            if child.poll() is not None:
                self._errors.seek(0)
                raise Unavailable(f"the demo's {role} ended: {self._errors.read()[-2000:].decode(errors='replace')}")
        for message in self._snapshots.more():
            self._latest.add(message.value())
        _, self._snapshot = self._latest.take().latest.get(self._name, (None, self._snapshot))
        return self._snapshot

    def _start(self, role: str) -> None:
        arguments = [role, self.settings.bootstrap_servers, *map(str, self._ports)]
        command = [sys.executable, "-P", "-m", "stream.demo.child", *arguments]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=self._errors, start_new_session=True)
        self._stack.callback(child.communicate)
        self._stack.callback(child.kill)
        self._children[role] = child

    def _wait(self, check: Callable[[], bool], failure: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.snapshot() is None or not check():
            if time.monotonic() > deadline:
                raise Unavailable(failure)
            time.sleep(0.1)

    def _is_serving(self) -> bool:
        try:
            self.worker.post("decide", {"experiment": self._name})
        except Unavailable:
            return False
        return True

    def _has_console(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._ports[1])) == 0


def _listening(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        raise InputError(f"--port: cannot listen on 127.0.0.1:{port}; choose another, or leave it out") from None
