"""`Policy.decide` beside MABWiser (one Thompson bandit a slot) and Vowpal Wabbit slates. Needs the `peers` extra.

Every side has learned first, and gives a layout by name. Each visitor has a context of their own. Neither peer models
how slots interact, and MABWiser is spared the context. Vowpal Wabbit gets it as text that is written beforehand. It has
no batch call in Python, so its batch path is its own driver over a file.
"""

import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from mabwiser.mab import MAB, LearningPolicy
from vowpalwabbit import Workspace

from stream import Policy
from tests.bench.decide_traffic import table, trained, visits, with_rules
from tests.bench.pages import SPEED_PAGES

CALLS, BATCH, REPEATS = 1000, 5000, 5


def side_by_side(count, **runs):
    """The median (CPU, wall) microseconds a decision. The sides take turns, so that noise falls on all."""
    times = {name: [] for name in runs}
    for _ in range(REPEATS + 1):
        for name, run in runs.items():
            start = np.array([time.process_time(), time.perf_counter()])
            run()
            times[name].append((np.array([time.process_time(), time.perf_counter()]) - start) / count * 1e6)
    return {name: np.median(taken[1:], axis=0) for name, taken in times.items()}


def per_slot(experiment, rng):
    bandits = {slot: MAB(names, LearningPolicy.ThompsonSampling()) for slot, names in experiment.slots.items()}
    for slot, bandit in bandits.items():
        bandit.fit(rng.choice(experiment.slots[slot], 20_000), (rng.random(20_000) < 0.03).astype(int))
    return bandits


def feature(key, value):
    """As Vowpal Wabbit's users give them: a text is a feature of its own, and a skewed number is its logarithm."""
    return f"{key}={value.replace(' ', '_')}" if isinstance(value, str) else f"{key}:{math.log1p(value):.3f}"


def slate(experiment, context, rng=None):
    """One example; with `rng`, a labelled one."""
    cost = f"{-int(rng.random() < 0.03)} " if rng else ""
    lines = [f"slates shared {cost}|U {' '.join(map(feature, context, context.values())) if context else 'all'}"]
    lines += [f"slates action {s} |A {s}{v}" for s, names in enumerate(experiment.slots.values()) for v in names]
    for slot, names in experiment.slots.items():
        lines.append(f"slates slot {f'{rng.integers(len(names))}:{1 / len(names)} ' if rng else ''}|S {slot}")
    return "\n".join(lines)


def compare(experiment, folder):
    rng, snapshot = np.random.default_rng(0), trained(experiment)
    policy, ruled = Policy(snapshot), Policy(with_rules(snapshot))
    visitors, contexts = (
        [f"visitor-{number}" for number in range(BATCH)],
        visits(experiment, np.random.default_rng(1), BATCH),
    )
    calls, batch_contexts = (
        list(zip(visitors[:CALLS], contexts, strict=False)),
        contexts if experiment.context else None,
    )
    bandits, rows, slots = per_slot(experiment, rng), np.zeros((BATCH, 1)), list(experiment.slots.items())
    vw = Workspace("--slates --quiet" + (" -q UA" if experiment.context else ""))
    for context in visits(experiment, rng, 500):
        vw.learn(slate(experiment, context, rng))
    vw.save(folder / "model")
    examples = [slate(experiment, context) for context in contexts]
    (folder / "batch").write_text("\n\n".join(examples) + "\n\n")

    def vw_once(example):
        return {slot: names[ranked[0][0]] for (slot, names), ranked in zip(slots, vw.predict(example), strict=True)}

    def mabwiser_batch():
        columns = [bandit.predict(rows) for bandit in bandits.values()]
        return [dict(zip(bandits, row)) for row in zip(*columns)]  # noqa: B905

    single = side_by_side(
        CALLS,
        ours=lambda: [policy.decide(visitor, context) for visitor, context in calls],
        ruled=lambda: [ruled.decide(visitor, context) for visitor, context in calls],
        mabwiser=lambda: [{slot: bandit.predict() for slot, bandit in bandits.items()} for _ in range(CALLS)],
        vw=lambda: [vw_once(example) for example in examples[:CALLS]],
    )
    batch = side_by_side(
        BATCH,
        ours=lambda: policy.decide_many(visitors, batch_contexts),
        ruled=lambda: ruled.decide_many(visitors, batch_contexts),
        mabwiser=mabwiser_batch,
        vw=lambda: Workspace(f"--quiet -t -i {folder / 'model'} -d {folder / 'batch'} -p {os.devnull}").finish(),
    )
    return single, batch


def main():
    """Name pages to run only those."""
    with tempfile.TemporaryDirectory() as folder:
        results = {name: compare(SPEED_PAGES[name], Path(folder)) for name in sys.argv[1:] or SPEED_PAGES}
    for place, title in enumerate(["One call at a time", f"A batch of {BATCH:,}"]):
        rows = [
            [
                f"{title}: CPU (wall) µs",
                "Policy",
                "With two rules",
                "MABWiser",
                "VW slates",
                "Ahead of MABWiser",
                "Of VW",
            ]
        ]
        for name, result in results.items():
            times = result[place]
            cells = [*times.values(), times["mabwiser"] / times["ours"], times["vw"] / times["ours"]]
            rows.append([name, *(f"{cpu:.1f} ({wall:.1f})" for cpu, wall in cells)])
        table(*rows)


if __name__ == "__main__":
    main()
