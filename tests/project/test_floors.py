"""Imports point down only."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import stream

FLOORS = [
    {"errors", "jit"},
    {"arrays", "metrics"},
    {"hashing"},
    {"grouping"},
    {"experiment"},
    {"events", "records"},
    {"join", "model", "decide", "health"},
    {"analysis", "learn"},
    {"report", "tables", "simulate"},
    {"kafka", "exposition", "listening"},
    {"leader", "client", "control", "ingest"},
    {"console", "worker"},
    {"demo"},
    {"cli"},
    {"__init__", "__main__"},
]
FLOOR_OF = {name: floor for floor, names in enumerate(FLOORS) for name in names}
CLOCKS_AND_IO = {"time", "socket", "threading", "subprocess", "logging", "asyncio", "pickle"}
ROOT = Path(stream.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", sorted(ROOT.rglob("*.py")), ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_down(path):
    own = path.relative_to(ROOT).parts[0].removesuffix(".py")
    for top, *rest in (name.split(".") for name in imported(path)):
        if top == "stream" and rest[0] != own:
            assert FLOOR_OF[rest[0]] < FLOOR_OF[own], rest
            assert own != "kafka" or FLOOR_OF[rest[0]] < FLOOR_OF["experiment"], "transport knows no experiment"
        assert top != "confluent_kafka" or own == "kafka"
        assert top not in CLOCKS_AND_IO or FLOOR_OF[own] > FLOOR_OF["learn"], top


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("from stream import Client, Learner, Policy", ["matplotlib", "starlette", "uvicorn", "jinja2"]),
        ("from stream import Experiment, Learner, Policy, Snapshot", ["confluent_kafka"]),
        ("import stream.cli", ["numba", "numpy", "confluent_kafka"]),
    ],
)
def test_imports_load_only_what_they_need(statement, unwanted):
    code = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not set(unwanted) & set(loaded)
