"""What tokens add to `Policy.decide`, or save it, from a small page to the one with the most slots."""

import time

import numpy as np
from msgspec.structs import replace

from stream import Policy
from stream.records.secret import Secret
from tests.bench.decide_traffic import table
from tests.bench.pages import PAGES, page
from tests.support.snapshots import snapshot_of

VISITORS, TURNS = 5_000, 3  # more visitors than the process remembers layouts


def measure(experiment):
    unsigned = snapshot_of(experiment)
    plain, policy = Policy(unsigned), Policy(replace(unsigned, secret=Secret(b"a benchmark's secret")))
    visitors = [f"visitor-{number}" for number in range(VISITORS)]
    earlier = [(visitor, policy.decide(visitor)) for visitor in visitors]
    runs = [
        lambda visitor, _: plain.decide(visitor),
        lambda visitor, _: policy.decide(visitor),
        lambda visitor, was: policy.decide(visitor, token=was.token),
        lambda visitor, was: policy.decide(visitor, exclude={"slot0": [was.layout["slot0"]]}, token=was.token),
        lambda visitor, was: policy.decide(visitor + "x", token=was.token),
    ]

    def cpu_us(run):
        began = time.process_time()
        for visitor, was in earlier:
            run(visitor, was)
        return (time.process_time() - began) / VISITORS * 1e6

    costs = np.median([list(map(cpu_us, runs)) for _ in range(TURNS)], axis=0)
    return len(earlier[0][1].token), *(f"{cost:.1f}" for cost in costs)


if __name__ == "__main__":
    pages = {name: PAGES[name] for name in ("48 layouts", "10 slots of 8")} | {"64 slots of 2": page("long", [2] * 64)}
    head = ["CPU µs", "Token's length", "No secret", "New token", "Kept", "One variant excluded", "Another visitor's"]
    table(head, *([name, *measure(experiment)] for name, experiment in pages.items()))
