"""The demo's learner and worker, each in a process of its own."""

import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from stream.control.admin import Admin
from stream.demo.caller import Caller
from stream.errors import Unavailable
from stream.experiment.file import Experiment
from stream.kafka.embedded import embedded_broker
from stream.kafka.log import Log
from stream.records.snapshot import Snapshot


class System:
    def __init__(self, experiment: Experiment, stack: ExitStack) -> None:
        """All that it starts ends when `stack` closes."""
        settings = stack.enter_context(embedded_broker())
        Admin(settings).apply([experiment])
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._errors = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._children = {}
        for role in ("learner", "worker"):
            command = [sys.executable, "-P", "-m", "stream.demo.child", role, settings.bootstrap_servers, str(port)]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=self._errors, start_new_session=True)
            stack.callback(child.communicate)
            stack.callback(child.kill)
            self._children[role] = child
        self._name = experiment.name
        self._snapshots = stack.enter_context(Log(settings, settings.snapshots))
        self._snapshot: Snapshot | None = None
        self.worker = Caller(f"http://127.0.0.1:{port}")
        stack.callback(self.worker.close)

    def snapshot(self) -> Snapshot | None:
        """The latest. Raises Unavailable if the learner or the worker has ended."""
        for role, child in self._children.items():
            if child.poll() is not None:
                self._errors.seek(0)
                raise Unavailable(f"the demo's {role} ended: {self._errors.read()[-2000:].decode(errors='replace')}")
        for message in self._snapshots.more()[-1:]:
            self._snapshot = Snapshot.from_bytes(message.value() or b"")
        return self._snapshot

    def serving(self) -> bool:
        if self.snapshot() is None:
            return False
        try:
            self.worker.post("decide", {"experiment": self._name})
        except Unavailable:
            return False
        return True
