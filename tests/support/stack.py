"""docker-compose.yml's services as plain processes: their own commands and environment, with no Docker engine.

Host names become loopback addresses, ports become free ones, and paths in a container become paths in a folder.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml

from tests.support.broker import BRIEF_JAVA, CACHE, classpath, free_port
from tests.support.kernels import COMPILED
from tests.support.processes import until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
WORKERS = ("127.0.0.1", "127.0.0.2")
_PORTS = (19092, 19093, 9092, 9108, 9109, 8080, 8090, 9090)


def need(tool):
    path = os.pathsep.join(
        [str(CACHE / "tools" / "bin"), os.environ["PATH"], "/usr/sbin", "/usr/libexec/docker/cli-plugins"]
    )
    return shutil.which(tool, path=path) or pytest.skip(f"{tool} is not installed")


def compose(env_file, *arguments):
    command = [need("docker-compose"), "--file", ROOT / "docker-compose.yml", "--env-file", env_file, *arguments]
    return subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)


def services(env_file):
    """As Compose reads them, with every profile."""
    done = compose(env_file, "--profile", "traffic", "--profile", "ingest", "config")
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)["services"]


def image_environment():
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    line = re.search(r"^ENV (.*)", text, re.MULTILINE)[1].replace("$CPU", re.search(r"ARG CPU=(.*)", text)[1])
    return dict(pair.replace('""', "").split("=") for pair in line.split())


class Stack:
    def __init__(self, folder, env_file):
        self.folder, self.services, self.processes = folder, services(env_file), {}
        self.ports = {port: free_port() for port in _PORTS}
        self.gateway = f"127.0.0.1:{free_port()}"
        self.image = folder / "image"
        self._dns = socket.socket(type=socket.SOCK_DGRAM)
        self._dns.bind(("127.0.0.1", 0))
        threading.Thread(target=self._name_workers, daemon=True).start()

    def local(self, text, host="127.0.0.1"):
        text = re.sub(r"\b(kafka|0\.0\.0\.0|127\.0\.0\.1)(?=:\d|$)|(?<=//)(?=:\d)", host, str(text))
        text = re.sub(r"(?:^|(?<=[:/]))\d+\b(?!\.)", lambda port: str(self.ports.get(int(port[0]), port[0])), text)
        return text.replace(f"gateway:{self.ports[8080]}", self.gateway)

    def build(self):
        """The image's scripts and kernels, around the product as it is installed here."""
        shutil.copytree(DEPLOY / "image", self.image / "bin")
        if COMPILED:
            shutil.copytree(COMPILED, self.image / "kernels")
        variables = self.environment("setup", "build") | {"NUMBA_CACHE_DIR": str(self.image / "kernels")}
        self._spawn("build", [sys.executable, DEPLOY / "image" / "compile.py"], variables)

    def environment(self, service, name):
        own = {key: self.local(value) for key, value in self.services[service].get("environment", {}).items()}
        image = {key: value.replace("/tmp", str(self.folder / name)) for key, value in image_environment().items()}
        if COMPILED:  # those were compiled for this machine's CPU, and not for the image's
            del image["NUMBA_CPU_NAME"], image["NUMBA_CPU_FEATURES"]
        path = os.pathsep.join([str(self.image / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        return image | own | {"PATH": path, "PYTHONPATH": str(ROOT)}  # this checkout, even if another is installed

    def secret(self, service, name):
        return self.services[service]["environment"][name]

    def start_kafka(self):
        """The image's own set-up class turns the variables into properties, and formats the storage."""
        config, variables = self.folder / "kafka", self.environment("kafka", "kafka")
        config.mkdir()
        variables["KAFKA_LOG_DIRS"] = str(config / "data")
        java = [*BRIEF_JAVA, "-cp", classpath()]
        folders = ["-D", config / "none", "-M", config / "none", "-F", config]
        self._spawn("format", [*java, "kafka.docker.KafkaDockerWrapper", "setup", *folders], variables)
        self.finished("format")
        self._spawn("kafka", [*java, "kafka.Kafka", config / "server.properties"], variables)

    def start(self, service, name=None, host="127.0.0.1", command=None):
        """One of the product's services, through the image's entry point."""
        mounts = {volume["target"]: self._source(volume) for volume in self.services[service].get("volumes", ())}
        words = [mounts.get(word) or self.local(word, host) for word in command or self.services[service]["command"]]
        self._spawn(name or service, ["mvt-start", *words], self.environment(service, name or service))

    def start_gateway(self):
        (mount,), config = self.services["gateway"]["volumes"], self.folder / "haproxy.cfg"
        text = Path(mount["source"]).read_text().replace("0.0.0.0:8080", self.gateway)
        text, found = re.subn(r"(?<=nameserver docker )\S+", f"127.0.0.1:{self._dns.getsockname()[1]}", text)
        assert found == text.count("nameserver")
        config.write_text(text.replace("worker:8080", f"worker:{self.ports[8080]}"))
        program, *words = self.services["gateway"]["command"]
        self._spawn("gateway", [need(program), *(config if word == mount["target"] else word for word in words)], {})

    def start_prometheus(self):
        """With addresses in place of Docker's DNS, and every interval a second."""
        etc = shutil.copytree(DEPLOY / "prometheus", self.folder / "etc" / "prometheus")
        for file in etc.iterdir():
            file.write_text(re.sub(r"interval: \d+[sm]", "interval: 1s", file.read_text()))
        config = yaml.safe_load((etc / "prometheus.yml").read_text())
        for job in config["scrape_configs"]:
            (lookup,) = job.pop("dns_sd_configs")
            hosts = {"learner": WORKERS[:1], "ingest": WORKERS[:1], "worker": WORKERS}[lookup["names"][0]]
            job["static_configs"] = [{"targets": [f"{host}:{self.ports[lookup['port']]}" for host in hosts]}]
        (etc / "prometheus.yml").write_text(json.dumps(config))
        words = [self.local(word).replace("=/", f"={self.folder}/") for word in self.services["prometheus"]["command"]]
        self._spawn("prometheus", [need("prometheus"), *words], {})

    def healthy(self, service, host="127.0.0.1"):
        """Runs the service's own health check once."""
        _, *words = self.services[service]["healthcheck"]["test"]
        if service == "gateway":
            words = [word.replace("127.0.0.1:8080", "gateway:8080") for word in words]
        variables = self.environment(service, service)
        done = subprocess.run([self.local(word, host) for word in words], env=variables, capture_output=True)
        return done.returncode == 0

    def wait(self, service, host="127.0.0.1"):
        until(lambda: self.healthy(service, host), 120, self.logs)

    def finished(self, name):
        assert self.processes[name].wait(300) == 0, self.log(name)
        return self.log(name)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def logs(self):
        return "\n".join(f"== {name}\n{self.log(name)[-1500:]}" for name in self.processes)

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()
        self._dns.close()

    def _source(self, volume):
        if volume["type"] == "bind":
            return volume["source"]
        assert f"-o 10001 -g 10001 {volume['target']}\n" in (DEPLOY / "Dockerfile").read_text(), "root would own it"
        (folder := self.folder / "volumes" / volume["source"]).mkdir(parents=True, exist_ok=True)
        return folder

    def _spawn(self, name, command, variables):
        with open(self.folder / f"{name}.log", "wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.processes[name] = subprocess.Popen(command, env=variables, cwd=self.folder, **streams)

    def _name_workers(self):
        """Stands in for Docker's DNS: any name has an A record for each worker."""
        records = b"".join(bytes.fromhex("c00c 0001 0001 00000005 0004") + socket.inet_aton(host) for host in WORKERS)
        header = bytes.fromhex(f"8180 0001 {len(WORKERS):04x} 0000 0000")
        with contextlib.suppress(OSError):  # closed
            while True:
                query, asker = self._dns.recvfrom(512)
                self._dns.sendto(query[:2] + header + query[12 : query.index(0, 12) + 5] + records, asker)
