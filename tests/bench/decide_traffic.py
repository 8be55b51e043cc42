"""Snapshots as a real learner makes them, so that decisions are timed with the default model."""

import itertools

import msgspec
import numpy as np

from stream import Learner, Policy
from stream.events.arrays import Conversions, Impressions
from stream.simulate.worlds import Effects, World

RULES = [{"slot0": "variant0", "slot1": "variant1"}, {"slot1": "variant0", "slot2": "variant1"}]


def with_rules(experiment):
    return msgspec.structs.replace(experiment, name=f"{experiment.name}-ruled", forbid=RULES)


def snapshots(experiment, batches, seed=0):
    """One snapshot after each batch of visitors. 3% convert, and every window closes before the next batch."""
    world, rng = (
        World.drawn(experiment, Effects(pair=0.04 if len(experiment.slots) < 8 else 0.012), seed),
        np.random.default_rng(seed),
    )
    learner, step_ms = Learner(experiment), 2 * (experiment.window_ms + experiment.grace_ms)
    snapshot = learner.snapshot()
    for now_ms, count in zip(itertools.count(1_700_000_000_000, step_ms), batches):
        keys, times = rng.integers(2**64, size=count, dtype=np.uint64), np.full(count, now_ms)
        codes = Policy(snapshot).choose(keys, world.contexts[world.arrivals(rng, count)])
        converted = rng.random(count) < world.rates(codes)
        learner.add_decoded(Impressions(keys, times, codes), Conversions(keys[converted], times[converted]))
        learner.advance(now_ms + step_ms)
        yield (snapshot := learner.snapshot())


def trained(experiment):
    *_, last = snapshots(experiment, [4000] * 5)
    return last


def table(*rows):
    """Markdown, with the first row as its head."""
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
