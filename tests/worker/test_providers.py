"""The Java, JavaScript and Go examples in docs/openfeature.md, with the real providers, straight against a worker.

The packages and their versions are those that the page names. They are fetched once into the user's cache.
"""

import hashlib
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from stream import Policy
from tests.support.broker import fetched_once, free_port, jars
from tests.support.processes import Site, until
from tests.support.serving import Topics, checkout
from tests.support.snapshots import snapshot_of
from tests.support.stack import ROOT, need

PAGE = (ROOT / "docs" / "openfeature.md").read_text()
KEY = "the-key"
FALLBACK = {"title": "plain", "image": "none", "button": "red"}
ASKED = {"visitor": "v1", "context": {"device": "mobile"}, "exclude": {"image": ["people"]}}


def example(language):
    (code,) = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)
    return code


def packages(command):
    (line,) = re.findall(rf"^{command} (.*)", PAGE, re.M)
    return line.split()


def cache_name(language, versions):
    return f"openfeature-{language}-{hashlib.sha256(str(versions).encode()).hexdigest()[:8]}"


def build_java(folder):
    need("mvn")
    artifacts = re.findall(r"`(dev\.openfeature[\w.]*):(\w+):([\d.]+)`", PAGE)
    libraries = jars(cache_name("java", artifacts), artifacts)
    (folder / "Checkout.java").write_text(example("java"))
    subprocess.run([need("javac"), "-J-XX:TieredStopAtLevel=1", "-cp", libraries, folder / "Checkout.java"], check=True)
    return [need("java"), "-XX:TieredStopAtLevel=1", "-cp", f"{libraries}:{folder}", "Checkout"]


def build_javascript(folder):
    node, wanted = need("node"), packages("npm install")

    def fetch(cache):
        variables = os.environ | {
            "PATH": f"{Path(node).parent}:{os.environ['PATH']}"
        }  # npm runs the first node it finds
        options = ["--prefix", cache, "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run([need("npm"), "install", *options, *wanted], env=variables, check=True)

    (folder / "node_modules").symlink_to(fetched_once(cache_name("js", wanted), fetch) / "node_modules")
    (folder / "checkout.mjs").write_text(example("js"))
    return [node, folder / "checkout.mjs"]


def build_go(folder):
    wanted = packages("go get")

    def go(*arguments, cwd):
        subprocess.run([need("go"), *arguments], cwd=cwd, env=os.environ | {"CGO_ENABLED": "0"}, check=True)

    def fetch(cache):
        (cache / "go.mod").write_text("module checkout\n")
        go("get", *wanted, cwd=cache)

    shutil.copytree(fetched_once(cache_name("go", wanted), fetch), folder, dirs_exist_ok=True)
    (folder / "main.go").write_text(example("go"))
    go("build", "-buildvcs=false", "-o", "checkout", cwd=folder)
    return [folder / "checkout"]


def sensitive_snapshot():
    """One whose answer is not the fallback, and would differ had the visitor, the context or `exclude` been lost."""
    for seed in range(1000):
        snapshot = snapshot_of(checkout(), seed=seed, spread=0.3, sd=0.3)
        changes = [{}, {"visitor": "v2"}, {"context": None}, {"exclude": None}]
        right, *wrong = (Policy(snapshot).decide(**ASKED | change).layout for change in changes)
        if right not in [FALLBACK, *wrong]:
            return snapshot, right
    raise AssertionError("no seed gives such a snapshot")


@pytest.fixture(scope="module")
def worker(kafka_address, tmp_path_factory):
    site = Site(kafka_address, tmp_path_factory.mktemp("providers"))
    site.variables["MVT_API_KEY"] = KEY
    snapshot, layout = sensitive_snapshot()
    Topics(site.settings).create().publish(snapshot)
    try:
        yield site.worker().ready().url, layout
    finally:
        site.close()


@pytest.mark.parametrize("build", [build_java, build_javascript, build_go], ids=["java", "javascript", "go"])
def test_the_example_shows_the_workers_layout_or_else_the_fallback(worker, build, tmp_path):
    (url, layout), command = worker, build(tmp_path)

    def run(url, key=KEY):
        """The layout that it prints, and whether it prints a decision's id."""
        variables = {"WORKER_URL": url, "MVT_API_KEY": key}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        shown = dict(re.findall(r"(title|image|button)\W+(\w+)", done.stdout))
        return shown, bool(re.search(r"^decision [0-9a-f-]{16,}$", done.stdout, re.M))

    # On a loaded machine a program that has just started can miss the example's timeout.
    assert until(lambda: (result := run(url))[1] and result) == (layout, True)
    assert run(url, "a-wrong-key") == (FALLBACK, False)
    assert run(f"http://127.0.0.1:{free_port()}") == (FALLBACK, False)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert run(f"http://127.0.0.1:{silent.getsockname()[1]}") == (FALLBACK, False)
