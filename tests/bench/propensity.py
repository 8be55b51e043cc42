"""What `propensities = true` costs a worker, and how near its figures are to real frequencies.

A worker makes a new Policy up to once a second, so each turn makes one and then a second's worth of decisions. Each
visitor has a context of their own, but for every tenth, whose propensities are checked.
"""

import time

import numpy as np
from msgspec.structs import replace

from stream import Policy
from stream.decide.warm import warm_up
from tests.bench.decide_traffic import shop_snapshots, snapshots, table, visits
from tests.bench.pages import PAGES, SHOP

DECISIONS, TURNS, REFERENCE = 1_000, 7, 100_000


def turn(snapshot, contexts):
    """The decisions, and the CPU milliseconds that each took."""
    policy, decisions, taken = Policy(snapshot), [], []
    for n in range(DECISIONS):
        started = time.process_time()
        decisions.append(policy.decide(f"{snapshot.sequence}-{n}", contexts[n]))
        taken.append(1e3 * (time.process_time() - started))
    return decisions, taken


def measure(snapshot):
    experiment = snapshot.experiment
    contexts = visits(experiment, np.random.default_rng(1), DECISIONS)
    contexts[::10] = [contexts[0]] * len(contexts[::10])
    shown = Policy(snapshot).decide_many(range(REFERENCE), [contexts[0]] * REFERENCE)
    layouts, counts = np.unique([str(decision.layout) for decision in shown], return_counts=True)
    frequency = dict(zip(layouts.tolist(), counts / REFERENCE, strict=True))
    times, errors = [], []
    for sequence in range(1, TURNS + 1):
        plain = replace(snapshot, origin=replace(snapshot.origin, sequence=sequence))
        asking = replace(plain, experiment=replace(experiment, propensities=True))
        (_, without), (decisions, taken) = turn(plain, contexts), turn(asking, contexts)
        times.append([sum(without), sum(taken), max(taken), 1e3 * (np.median(taken) - np.median(without))])
        errors += [frequency.get(str(each.layout), 0) / each.propensity - 1 for each in decisions[::10]]
    without, total, longest, usual = np.median(times, axis=0)
    draws = Policy(asking)._propensities.draws
    costs = f"{without:.0f} ms", f"{total:.0f} ms", f"{usual:.1f} µs", f"{longest:.0f} ms"
    return f"{draws:,}", *costs, f"{np.mean(errors):+.1%}", f"{np.median(np.abs(errors)):.1%}"


if __name__ == "__main__":
    warm_up()
    pages = {name: snapshots(each, [1_000, 19_000]) for name, each in PAGES.items()}
    pages["shop"] = shop_snapshots(SHOP, [1_000, 19_000])
    larger = replace(SHOP, slots=PAGES["10 slots of 8"].slots, control=None, guardrails={})
    pages["10 slots of 8, the shop's context"] = shop_snapshots(larger, [1_000, 19_000])
    rows = [
        [name, f"{outcomes:,}", *measure(snapshot)]
        for name, learned in pages.items()
        for outcomes, snapshot in zip((1_000, 20_000), learned, strict=True)
    ]
    costs = f"{DECISIONS:,} decisions without", "With", "Added to the median", "Slowest"
    table(["Page", "Outcomes", "n", *costs, "Mean error of 1/p", "Median error"], *rows)
