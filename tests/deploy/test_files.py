"""What the deployment's files promise, and that they agree with each other and with the product."""

import json
import os
import re
import shutil
import subprocess

import pytest
import typer
import yaml

from stream import metrics
from stream.cli import app
from tests.support.stack import DEPLOY, ROOT, compose, need, services

SECRETS = ("MVT_API_KEY", "MVT_CONSOLE_KEY", "GRAFANA_PASSWORD")


def write_env(folder, *experiment):
    return subprocess.run([DEPLOY / "write-env", ".env", *experiment], cwd=folder, capture_output=True, text=True)


def secrets(folder):
    found = services(folder / ".env")
    places = {"worker": "MVT_API_KEY", "console": "MVT_CONSOLE_KEY", "grafana": "GF_SECURITY_ADMIN_PASSWORD"}
    return [found[service]["environment"][name] for service, name in places.items()]


@pytest.fixture
def stack(tmp_path):
    write_env(tmp_path)
    return services(tmp_path / ".env")


def test_compose_refuses_to_start_without_secrets(tmp_path):
    for missing in SECRETS:
        (tmp_path / ".env").write_text("".join(f"{name}=x\n" for name in SECRETS if name != missing))
        done = compose(tmp_path / ".env", "config")
        assert done.returncode
        assert "make up" in done.stderr


def test_secrets_are_private_and_made_once_and_the_experiment_is_remembered(tmp_path):
    (tmp_path / ".env").write_text("MVT_API_KEY=\nWORKERS=5")
    write_env(tmp_path)
    first = secrets(tmp_path)
    assert len(set(first)) == 3
    assert all(re.fullmatch("[0-9a-f]{48}", secret) for secret in first)
    for name in ("old.toml", "my #1: page.toml"):
        (tmp_path / name).touch()
        write_env(tmp_path, name)
    write_env(tmp_path, "", "old.toml")
    write_env(tmp_path, "")
    refused = write_env(tmp_path, "absent.toml")
    assert (refused.returncode, refused.stderr) == (2, "error: EXPERIMENT: absent.toml is not a file\n")

    found = services(tmp_path / ".env")
    assert secrets(tmp_path) == first
    assert found["setup"]["volumes"][0]["source"] == str(tmp_path / "my #1: page.toml")
    assert found["ingest"]["volumes"][0]["source"] == str(tmp_path / "old.toml")
    assert found["traffic"]["volumes"][0]["source"] == str(DEPLOY / "example.toml")
    assert found["worker"]["deploy"]["replicas"] == 5
    assert (tmp_path / ".env").stat().st_mode & 0o777 == 0o600


@pytest.fixture
def printer(tmp_path):
    """A copy of the deployment's files, and a program to stand in for Compose."""
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    for name in ("Makefile", "docker-compose.yml"):
        shutil.copy(ROOT / name, tmp_path)
    # Whatever Compose is asked to do, it prints the services as it would run them.
    printer = tmp_path / "print-config"
    printer.write_text(f'#!/bin/sh\nexec {need("docker-compose")} "$1" "$2" --profile traffic config > seen.yml\n')
    printer.chmod(0o755)
    return printer


@pytest.mark.parametrize("target", ["up", "down"])
def test_an_env_file_from_before_the_console_gets_a_key_for_it_and_keeps_the_others(tmp_path, printer, target):
    (tmp_path / ".env").write_text("MVT_API_KEY=old-key\nGRAFANA_PASSWORD=old-password")
    subprocess.run(["make", target, f"COMPOSE={printer}"], cwd=tmp_path, check=True, capture_output=True)
    workers, console, grafana = secrets(tmp_path)
    assert (workers, len(console), grafana) == ("old-key", 48, "old-password")
    seen = yaml.safe_load((tmp_path / "seen.yml").read_text())["services"]
    assert [name for name, service in seen.items() if console in str(service)] == ["console"]


@pytest.mark.parametrize("command", [["make", "up"], ["deploy/mvt", "status"], ["deploy/compose", "up"]], ids=" ".join)
def test_a_rotated_secret_replaces_the_one_that_the_shell_still_exports(tmp_path, printer, command):
    def generate(experiment):
        (tmp_path / ".env").unlink(missing_ok=True)
        (tmp_path / experiment).touch()
        write_env(tmp_path, experiment)
        return dict(line.replace("'", "").split("=") for line in (tmp_path / ".env").read_text().splitlines())

    old, new = generate("old.toml"), generate("new.toml")
    shell = old | {"PATH": os.environ["PATH"], "COMPOSE": str(printer), "WORKERS": "7"}
    subprocess.run(command, cwd=tmp_path, env=shell, check=True, capture_output=True)
    seen = (tmp_path / "seen.yml").read_text()
    assert [name for name in new if new[name] not in seen or old[name] in seen] == []
    assert yaml.safe_load(seen)["services"]["worker"]["deploy"]["replicas"] == 7


def test_ports_are_on_loopback_and_what_stays_up_has_a_health_check(stack):
    assert {port["host_ip"] for service in stack.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert {name for name, service in stack.items() if "healthcheck" not in service} == {"setup", "example", "traffic"}
    assert {name for name, service in stack.items() if "profiles" in service} == {"example", "traffic", "ingest"}
    kafka = stack["kafka"]
    assert [volume["target"] for volume in kafka["volumes"]] == [kafka["environment"]["KAFKA_LOG_DIRS"]]


def test_grafana_finds_its_dashboard_and_prometheus(stack):
    grafana = DEPLOY / "grafana"
    (source,) = yaml.safe_load((grafana / "provisioning/datasources/prometheus.yml").read_text())["datasources"]
    (provider,) = yaml.safe_load((grafana / "provisioning/dashboards/mvt-stream.yml").read_text())["providers"]
    mounts = {volume["target"]: volume["source"] for volume in stack["grafana"]["volumes"]}
    assert mounts[provider["options"]["path"]] == str(grafana / "dashboards")
    assert source["url"] == f"http://prometheus:{stack['prometheus']['ports'][0]['target']}"
    dashboard = json.loads((grafana / "dashboards/mvt-stream.json").read_text())
    asking = [part for part in dashboard["panels"] + dashboard["templating"]["list"] if part["type"] != "row"]
    assert {part["datasource"]["uid"] for part in asking} == {source["uid"]}
    places = [panel["gridPos"] for panel in dashboard["panels"]]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)], (
        "panels overlap or leave a gap"
    )


def test_promtool_accepts_the_configuration():
    command = [need("promtool"), "check", "config", DEPLOY / "prometheus" / "prometheus.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("role", ["learner", "worker", "ingest", "console"])
def test_kubernetes_runs_what_compose_runs(stack, role):
    objects = {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes" / f"{role}.yaml").read_text())}
    pod = objects.pop("Deployment")["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert container["args"] == stack[role]["command"]
    assert "command" not in container, "it would skip the entry point, and the compiled kernels"
    name, *options = container["args"]
    given = typer.main.get_command(app).commands[name].make_context(name, options).params
    (port,) = container["ports"]
    assert port["containerPort"] == (given.get("port") or given["metrics_port"])
    assert {container[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "readiness", "liveness")} == {
        port["name"]
    }
    secret = {each["name"] for each in container.get("env", ()) if "valueFrom" in each}
    assert secret == stack[role]["environment"].keys() & SECRETS
    if role == "console":  # which has no metrics, and may be away for a moment
        assert objects["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
        assert container["readinessProbe"]["httpGet"]["path"] == stack[role]["healthcheck"]["test"][-1]
    else:
        assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(port["containerPort"])
        assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert f"USER {pod['spec']['securityContext']['runAsUser']}:" in (DEPLOY / "Dockerfile").read_text()


def test_the_docs_list_every_metric():
    rows = re.findall(
        r"^\| `(mvt_\w+)` \| (\w+) \|(.*?)\|", (ROOT / "docs" / "monitoring.md").read_text(), re.MULTILINE
    )
    listed = [(name, kind, tuple(re.findall(r"`(\w+)`", labels))) for name, kind, labels in rows]
    assert sorted(listed) == sorted(metric[:3] for metric in metrics.ALL)
