"""The compose stack, run as plain processes against Apache Kafka, HAProxy and Prometheus.

One test, since starting the stack takes most of the time and each test could land in another process.
"""

import json
import math
import re
import subprocess
import sys

import httpx
import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from stream import metrics
from tests.support.processes import until
from tests.support.stack import DEPLOY, WORKERS, Stack, need

OWN = """name = "mine"
window = "1s"
grace = "1s"
goal = { metric = "purchase", value = true, signals = ["cart"] }
control = { hero = "a" }
slots = { hero = ["a", "b"] }
holdout = { share = 0.2 }
"""
VARIABLES = {"$experiment": "mine", "$slot": "hero", "$__rate_interval": "1m", "$__range": "30m"}


@pytest.fixture
def stack(java, tmp_path):
    if sys.platform != "linux":
        pytest.skip("the workers need two loopback addresses")
    for tool in ("haproxy", "prometheus", "promtool", "wget"):
        need(tool)
    (tmp_path / "mine.toml").write_text(OWN)
    subprocess.run([DEPLOY / "write-env", ".env", "mine.toml"], cwd=tmp_path, check=True)
    stack = Stack(tmp_path, tmp_path / ".env")
    yield stack
    stack.close()


def test_from_an_experiment_file_to_a_dashboard_and_a_report(stack):
    with httpx.Client(trust_env=False, timeout=30) as http:
        start(stack)
        the_gateway_needs_the_key(stack, http)
        the_dashboard_has_data(stack, http)
        the_metrics_are_well_formed(stack, http)
        the_console_needs_its_own_key_and_its_edits_outlive_a_restart(stack, http)
        no_kernel_was_compiled_at_run_time(stack)
        the_commands_reach_the_stack(stack)
        the_gateway_outlives_a_worker(stack, http)


def start(stack):
    stack.build()
    assert not stack.healthy("kafka")
    stack.start_kafka()
    stack.wait("kafka")
    stack.finished("build")
    stack.start("setup")
    assert "mine: queued" in stack.finished("setup")
    assert not stack.healthy("learner")
    assert not stack.healthy("console")
    stack.start("learner")
    stack.start("console")
    admin = AdminClient({"bootstrap.servers": stack.local("127.0.0.1:9092"), "log_level": 0})
    admin.create_topics([NewTopic("shop.events", 1)])["shop.events"].result()
    stack.start("ingest")
    stack.start("example")
    for host in WORKERS:
        stack.start("worker", f"worker-{host}", host)
    stack.start_prometheus()
    stack.start_gateway()
    stack.finished("example")
    stack.start("traffic")
    # The example's window is too long to wait for, so the same command also visits the user's experiment.
    command = [word.replace("/example", "mine") for word in stack.services["traffic"]["command"]]
    stack.start("traffic", "own-traffic", command=command)
    for host in WORKERS:
        stack.wait("worker", host)
    for service in ("learner", "console", "ingest", "gateway", "prometheus"):
        stack.wait(service)


def decide(stack, http, key, **more):
    body = {"experiment": "mine", **more}
    return http.post(f"http://{stack.gateway}/v1/decide", json=body, headers={"X-API-Key": key})


def the_gateway_needs_the_key(stack, http):
    assert decide(stack, http, "wrong").status_code == 401


def the_dashboard_has_data(stack, http):
    api = f"http://127.0.0.1:{stack.ports[9090]}/api/v1"

    def values(expression):
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        reply = http.get(f"{api}/query", params={"query": expression}).raise_for_status()
        return [value for each in reply.json()["data"]["result"] if math.isfinite(value := float(each["value"][1]))]

    dashboard = json.loads((DEPLOY / "grafana" / "dashboards" / "mvt-stream.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(f"group by ({label}) ({series}) unless vector(1)")  # empty unless it has that label
    rules = [rule for group in http.get(f"{api}/rules").json()["data"]["groups"] for rule in group["rules"]]
    queries += [rule["name"] for rule in rules if rule["type"] == "recording"]
    queries += [
        'leader:mvt_outcomes_total:max{experiment="mine", outcome="converted"} > 5',
        'leader:mvt_impressions_total:max{experiment="example", fate="opened"} > 100',
        f"count(sum by (instance) (mvt_decisions_total)) == {len(WORKERS)}",
    ]

    def empty():
        key = stack.secret("worker", "MVT_API_KEY")  # the simulated visitors pass no tokens back, so this does
        decide(stack, http, key, token=decide(stack, http, key).json().get("token"))
        queries[:] = [query for query in queries if not values(query)]
        return queries

    until(lambda: not empty(), 120, lambda: f"{queries}\n{stack.logs()}")
    assert not values("ALERTS unless ALERTS{alertname='MvtLearnerDown', alertstate='pending'}")
    assert not values("leader:mvt_dead_letters_total:max > 0")
    groups = http.get(f"{api}/rules").json()["data"]["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}


def the_metrics_are_well_formed(stack, http):
    pages = [http.get(f"http://127.0.0.1:{stack.ports[port]}/metrics").text for port in (9108, 9109, 8080)]
    for page in pages:
        done = subprocess.run([need("promtool"), "check", "metrics"], input=page, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    expected = {metric.name for metric in metrics.ALL} - {metrics.WITHDRAWN.name, metrics.DEMOTED.name}  # none here
    assert set(re.findall(r"# TYPE (mvt_\w+)", "".join(pages))) == expected


def the_console_needs_its_own_key_and_its_edits_outlive_a_restart(stack, http):
    console, workers_key = f"http://127.0.0.1:{stack.ports[8090]}", stack.secret("worker", "MVT_API_KEY")
    own = {"Authorization": f"Bearer {stack.secret('console', 'MVT_CONSOLE_KEY')}", "Origin": console}

    def shown():
        return http.get(f"{console}/api/experiments/mine", headers=own).raise_for_status().json()

    def setup_again():
        stack.start("setup", "again")
        return stack.finished("again")

    assert http.get(f"{console}/api/experiments", headers={"Authorization": f"Bearer {workers_key}"}).status_code == 401
    until(lambda: shown()["report"], 120, stack.logs)
    form = {"share": "90", "version": shown()["version"]}
    assert http.post(f"{console}/experiments/mine/do/share", data=form, headers=own).status_code == 303
    assert "mine: unchanged" in setup_again()
    until(lambda: decide(stack, http, workers_key).json()["arm"] == "off", 60)
    (stack.folder / "mine.toml").write_text(OWN + "share = 0.95\n")
    assert "mine: done" in setup_again()


def no_kernel_was_compiled_at_run_time(stack):
    def kernels(name):
        return sorted(path.name for path in (stack.folder / name / "kernels").rglob("*.nbc"))

    assert kernels("image")
    for name in ("setup", "learner", "console", f"worker-{WORKERS[0]}"):
        assert kernels(name) == kernels("image")


def the_commands_reach_the_stack(stack):
    from_the_host = ["--bootstrap-servers", "127.0.0.1:9092"]
    stack.start("setup", "status", command=["status", "mine", "--json", *from_the_host])
    stack.start("setup", "report", command=["report", "mine", "--html", "report.html"])
    assert json.loads(stack.finished("status"))["converted"] > 5
    stack.finished("report")
    assert "hero" in (stack.folder / "report.html").read_text()


def the_gateway_outlives_a_worker(stack, http):
    worker = stack.processes[f"worker-{WORKERS[0]}"]
    worker.terminate()
    assert worker.wait(30) == 0
    key = stack.secret("worker", "MVT_API_KEY")
    assert {decide(stack, http, key).status_code for _ in range(20)} == {200}
