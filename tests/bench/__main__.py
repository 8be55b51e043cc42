"""`make bench`: runs the speed benchmarks in turn, or those that are named."""

import subprocess
import sys

SPEED = [
    "learner",
    "learner_scale",
    "reading",
    "trials",
    "live",
    "snapshots",
    "written",
    "decide",
    "tokens",
    "propensity",
    "bad_records",
    "serve",
    "serve_memory",
    "report_speed",
    "ingest",
    "identity",
    "console",
    "experiments",
    "groups",
]

for name in sys.argv[1:] or SPEED:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"tests.bench.{name}"], check=True)
