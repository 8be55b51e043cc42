"""Starts the product's commands by forking a process that has the libraries imported and the kernels loaded.

That saves about a second of CPU for each of some hundreds. A command still has a process, an environment and streams
of its own, and signals and exit statuses are real. Run as a module, this is the process that is forked.
"""

import functools
import gc
import json
import os
import select
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from signal import SIG_DFL, SIG_IGN, SIGCHLD, SIGKILL, SIGTERM, signal


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, environment, stdin, stdout, stderr):
        self.args, self.returncode = arguments, None
        reading, writing = os.pipe()
        self._news = open(reading, "rb", buffering=0)  # noqa: SIM115 (the process's id, and at its end its status)
        request = json.dumps([arguments, environment, os.getcwd()]).encode()
        socket.send_fds(_server(), [request], [stdin.fileno(), stdout.fileno(), stderr.fileno(), writing])
        os.close(writing)
        self.pid = int(self._news.readline())

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._news], [], [], timeout)[0]:
            with self._news:
                self.returncode = int(self._news.readline())
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(SIGTERM)

    def kill(self):
        self.send_signal(SIGKILL)


@functools.cache
def _server():
    """It ends when this process does, since the socket then closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        subprocess.Popen([sys.executable, "-m", __name__], stdin=theirs, cwd=Path(__file__).parents[2])
    return ours


def _load():
    import confluent_kafka.admin  # noqa: F401
    import uvicorn  # noqa: F401

    import stream.cli
    import stream.control.advice  # noqa: F401
    from stream.analysis import warm
    from stream.learn import learner

    learner.warm_up()
    warm.warm_up()
    assert "stream.leader.attempts" not in sys.modules, "each learner must draw an id of its own as it imports that"
    gc.freeze()


def _fork_for_each_request():
    """Returns only in a command's process. Between that and this one is a third, which passes on its exit status."""
    requests = socket.socket(fileno=0)
    signal(SIGCHLD, SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 4)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)

    signal(SIGCHLD, SIG_DFL)
    requests.detach()
    *streams, news = descriptors
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    if pid := os.fork():
        try:
            os.write(news, b"%d\n" % pid)
            os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.close(news)
    sys.argv[1:], environment, folder = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)


if __name__ == "__main__":
    gc.set_threshold(50_000)
    _load()
    _fork_for_each_request()
    from stream.cli import main

    main()
