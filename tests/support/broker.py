"""Apache Kafka on loopback, from its Maven artifacts. `make kafka` runs this file."""

import fcntl
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VERSION = "4.4.0"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "mvt-stream"
JAVA = ["java", "-Xmx768m", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
# For a program that lives for a minute or two, optimising its code and verifying its classes cost more than they gain.
BRIEF_JAVA = [*JAVA, "-XX:TieredStopAtLevel=1", "-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"]
LOG_DENIALS = "-Dorg.slf4j.simpleLogger.log.kafka.authorizer.logger=info"


def missing_tools():
    return [tool for tool in ("java", "mvn") if not shutil.which(tool)]


def fetched_once(name, fetch):
    """A folder of the user's cache, which `fetch(folder)` fills the first time."""
    folder = CACHE / name
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            fetch(folder)
            (folder / "done").touch()
    return folder


def jars(name, artifacts):
    """The class path of Maven artifacts, each (group, artifact, version), and what they need."""

    def fetch(folder):
        needs = "".join(
            f"<dependency><groupId>{g}</groupId><artifactId>{a}</artifactId><version>{v}</version></dependency>"
            for g, a, v in artifacts
        )
        (folder / "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>local</groupId>"
            f"<artifactId>jars</artifactId><version>1</version><dependencies>{needs}</dependencies></project>"
        )
        command = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=libs"]
        subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)

    return str(fetched_once(name, fetch) / "libs" / "*")


def classpath(artifact="kafka_2.13"):
    """Fetches an Apache Kafka artifact and what it needs, once."""
    artifacts = [("org.apache.kafka", artifact, VERSION), ("org.slf4j", "slf4j-simple", "1.7.36")]
    return jars(f"{artifact}-{VERSION}", artifacts)


def free_port():
    """One that no other test is given while this process lives, even if nothing listens on it for minutes.

    So it lies below the ports that the system hands out by itself, and a lock on a file reserves it.
    """
    folder = Path(tempfile.gettempdir(), f"mvt-stream-ports-{os.getuid()}")
    folder.mkdir(exist_ok=True)
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        lock = os.open(folder / str(port), os.O_CREAT | os.O_WRONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            os.close(lock)
        else:
            return port


class Broker:
    """One node that keeps its data in `folder`, so that it can be stopped and started again."""

    def __init__(self, folder, port=None, extra=None, classes=None):
        """`classes` is a folder of plug-ins for the broker."""
        self.classes = classes
        self.folder = Path(folder).absolute()
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.process = None
        self.controller = controller = f"127.0.0.1:{free_port()}"
        self.config = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "log.dirs": self.folder / "data",
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "metadata.max.idle.interval.ms": 0,  # or an idle controller writes and syncs a record twice a second
            "log.cleaner.backoff.ms": 2000,
            "log.cleaner.dedupe.buffer.size": 16 << 20,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "share.coordinator.state.topic.replication.factor": 1,
            "share.coordinator.state.topic.min.isr": 1,
            # A killed broker must wait out its old session before it can register again.
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
            **(extra or {}),
        }

    def start(self, format_options=()):
        self.folder.mkdir(parents=True, exist_ok=True)
        properties = self.folder / "server.properties"
        properties.write_text("".join(f"{key}={value}\n" for key, value in self.config.items()))
        path = classpath() + (f"{os.pathsep}{self.classes}" if self.classes else "")
        java = [*BRIEF_JAVA, LOG_DENIALS, "-cp", path]
        with open(self.folder / "broker.log", "ab") as log:
            if not (self.folder / "data" / "meta.properties").exists():
                storage = ["kafka.tools.StorageTool", "format", "--cluster-id", "bXZ0LXN0cmVhbS1sb2NhbA"]
                arguments = [*java, *storage, "--config", properties, *format_options]
                subprocess.run(arguments, check=True, stdout=log, stderr=log)
            self.process = subprocess.Popen([*java, "kafka.Kafka", properties], stdout=log, stderr=log)
        self._wait()
        return self

    def log(self):
        return (self.folder / "broker.log").read_text().splitlines()

    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self, how=signal.SIGKILL):
        if self.is_running():
            self.process.send_signal(how)
            try:
                self.process.wait(30)
            except subprocess.TimeoutExpired:
                self.stop()

    def _wait(self):
        from confluent_kafka import KafkaException
        from confluent_kafka.admin import AdminClient

        config = {"bootstrap.servers": self.address, "log_level": 0, "reconnect.backoff.max.ms": 200}
        admin = AdminClient(config)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if admin.list_topics(timeout=1).brokers:
                    return
            except KafkaException:
                pass
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"Kafka did not start; see {self.folder / 'broker.log'}")


if __name__ == "__main__":
    if missing_tools():
        sys.exit(f"Apache Kafka needs Java 17 and Maven; missing: {', '.join(missing_tools())}")
    Path(sys.argv[1]).mkdir(exist_ok=True)
    lock = open(Path(sys.argv[1]) / "lock", "w")  # noqa: SIM115 (held until the end)
    try:  # a second broker would damage the first one's files before it found them in use
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        socket.create_server(("127.0.0.1", int(sys.argv[2]))).close()
    except OSError:
        sys.exit(f"Port {sys.argv[2]} or the folder {sys.argv[1]} is in use: is Kafka running already?")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    broker = Broker(sys.argv[1], int(sys.argv[2]))
    try:
        broker.start()
        print(f"Apache Kafka {VERSION} is on {broker.address}, with its data in {sys.argv[1]}.", flush=True)
        print("Ctrl-C stops it.", flush=True)
        sys.exit(broker.process.wait())
    except KeyboardInterrupt:
        pass
    finally:
        broker.stop(signal.SIGTERM)
