"""The product's commands, as real processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from stream.kafka.settings import Settings
from tests.support.broker import free_port
from tests.support.forked import Forked

COMMAND = [sys.executable, "-m", "stream"]


def until(check, seconds=60, what=None):
    """Waits for `check` to give something true, and returns it."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while not (result := check()):
        assert time.monotonic() < deadline, f"timed out: {what() if what else check}"
        assert what is None or "Traceback" not in what(), what()
        time.sleep(pause := min(1.3 * pause, 0.3))  # most checks cost a connection, and some a whole process
    return result


def launch(arguments, variables, stdin, stdout, stderr):
    """Under MVT_TEST_FORK a command is forked, unless it has a variable that Python itself would read as it starts."""
    arguments, environment = list(map(str, arguments)), os.environ | variables
    if os.environ.get("MVT_TEST_FORK") and sys.platform == "linux" and all(n.startswith("MVT_") for n in variables):
        return Forked(arguments, environment, stdin, stdout, stderr)
    return subprocess.Popen([*COMMAND, *arguments], env=environment, stdin=stdin, stdout=stdout, stderr=stderr)


class Service:
    """A learner, a worker, a console or ingest."""

    def __init__(self, arguments, variables, port, log):
        self.url = f"http://127.0.0.1:{port}"
        self.log_path = log
        with open(os.devnull) as nothing, open(log, "ab") as sink:
            self.process = launch(arguments, variables, nothing, sink, sink)

    def log(self):
        return self.log_path.read_text()

    def get(self, path):
        try:
            return httpx.get(self.url + path, timeout=10, verify=False, trust_env=False)
        except httpx.TransportError:
            return httpx.Response(599)

    def ready(self):
        until(lambda: self.get("/readyz").status_code == 200, 120, self.log)
        return self

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def kill(self):
        self.process.kill()
        self.process.wait()


class Site:
    """One user's installation: a topic prefix and a group of its own on some broker."""

    def __init__(self, address, folder, start_of_name="t"):
        name = f"{start_of_name}{uuid.uuid4().hex[:8]}"
        self.folder = folder
        self.settings = Settings(address, name, name)
        self.variables = {"MVT_BOOTSTRAP_SERVERS": address, "MVT_TOPIC_PREFIX": name, "MVT_GROUP": name}
        self.services = []

    def run(self, *arguments, check=True, stdin=""):
        with tempfile.TemporaryDirectory() as folder:
            given, out, err = (Path(folder, name) for name in ("in", "out", "err"))
            given.write_text(stdin)
            with given.open() as source, out.open("w") as results, err.open("w") as errors:
                process = launch(arguments, self.variables, source, results, errors)
            try:
                done = subprocess.CompletedProcess(arguments, process.wait(180), out.read_text(), err.read_text())
            finally:
                process.kill()
        assert not check or done.returncode == 0, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def apply(self, toml, *options, check=True):
        path = self.folder / "experiment.toml"
        path.write_text(toml)
        return self.run("apply", path, *options, check=check)

    def learner(self, *options):
        return self._start("learn", "--metrics-port", options)

    def worker(self, *options):
        return self._start("serve", "--port", options)

    def console(self, *options):
        return self._start("console", "--port", options)

    def ingest(self, file, *options):
        return self._start("ingest", "--metrics-port", (str(file), *options))

    def close(self):
        for service in self.services:
            service.kill()

    def _start(self, command, port_option, options):
        port = free_port()
        log = self.folder / f"{command}-{len(self.services)}.log"
        arguments = [command, port_option, str(port), *options]
        self.services.append(Service(arguments, self.variables, port, log))
        return self.services[-1]
