"""Snapshots as a real learner makes them, so that decisions are timed with the default model."""

import itertools

import msgspec
import numpy as np
from msgspec.structs import replace

from stream import Learner, Policy
from stream.events.arrays import Conversions, Impressions
from stream.simulate.worlds import Effects, World
from tests.bench.pages import contexts

RULES = [{"slot0": "variant0", "slot1": "variant1"}, {"slot1": "variant0", "slot2": "variant1"}]


def with_rules(snapshot):
    """Another experiment with the same posterior, and two rules that spare the control."""
    name = f"{snapshot.experiment.name}-ruled"
    experiment = replace(snapshot.experiment, name=name, forbid=RULES)
    return replace(snapshot, experiment=experiment, origin=replace(snapshot.origin, name=name))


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


def visits(experiment, rng, size):
    """A fresh context for each of so many visitors, or None if the page has no context."""
    columns = contexts(experiment, rng, size)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)] or [None] * size


def shop_snapshots(experiment, batches):
    """As `snapshots`, for a page with the shop's goal and guardrail. Events go as JSON, which has its texts."""
    rng, learner, encode = np.random.default_rng(0), Learner(experiment), msgspec.json.encode
    lifts = {
        slot: dict(zip(names, rng.normal(0, 0.1, len(names)), strict=True)) for slot, names in experiment.slots.items()
    }
    snapshot, step_ms = learner.snapshot(), 2 * (experiment.window_ms + experiment.grace_ms)
    for now_ms, count in zip(itertools.count(1_700_000_000_000, step_ms), batches):
        visitors, given = [f"{now_ms}-{number}" for number in range(count)], visits(experiment, rng, count)
        impressions, conversions = [], []
        for visitor, context, made in zip(visitors, given, Policy(snapshot).decide_many(visitors, given), strict=True):
            event = {"visitor": visitor, "experiment": experiment.name, "time": now_ms}
            impressions.append(event | {"id": made.id, "layout": made.layout, "context": context})
            luck = rng.random() / (1 + sum(lifts[slot][variant] for slot, variant in made.layout.items()))
            happened = {"add_to_cart": luck < 0.1, "purchase": luck < 0.03, "page_error": rng.random() < 0.01}
            conversions += [event | {"metric": name, "value": context["basket"]} for name in happened if happened[name]]
        assert not learner.add(map(encode, impressions), map(encode, conversions))
        learner.advance(now_ms + step_ms)
        yield (snapshot := learner.snapshot())


def trained(experiment):
    """The shop gets more visitors, so that its number and text keys have about as many bins as they ever will."""
    *_, last = shop_snapshots(experiment, [20_000] * 5) if experiment.goal.value else snapshots(experiment, [4000] * 5)
    return last


def table(*rows):
    """Markdown, with the first row as its head."""
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
