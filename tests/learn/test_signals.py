"""Signals through the learner: open windows, edits and restarts."""

import msgspec
import numpy as np
import pytest

from stream.events.arrays import Conversions, Impressions, metric_hashes
from stream.experiment.file import Experiment
from stream.experiment.goal import Goal
from stream.learn.learner import Learner
from stream.learn.trainer import Trainer
from stream.records.checkpoint import TrainerState, checkpoint_record, read_checkpoint

START_MS, HOUR_MS = 1_800_000_000_000, 3_600_000
CARTS = np.array([0.1, 0.1, 0.2])


def experiment(*signals, variants="abc", value=False):
    goal = Goal("purchase", value, signals)
    return Experiment(name="shop", window="24h", grace="0s", slots={"title": list(variants)}, goal=goal)


def visit(learner, hour, count, purchase_delay_ms):
    """An hour of visitors. Carts come within a second, and one in twenty leads to a purchase."""
    rng = np.random.default_rng(hour)
    keys, variant = rng.integers(2**64, size=count, dtype=np.uint64), rng.integers(3, size=count)
    time_ms, luck = START_MS + hour * HOUR_MS + np.arange(count) * HOUR_MS // count, rng.random(count)
    learner.add_decoded(Impressions(keys, time_ms, (variant[:, None] + 1).astype(np.uint16)))
    for metric, share, delay_ms in (("cart", 1, 1_000), ("purchase", 0.05, purchase_delay_ms)):
        sent = luck < CARTS[variant] * share
        names, values = np.repeat(metric_hashes([metric]), sent.sum()), np.full(sent.sum(), 50.0)
        learner.add_decoded(conversions=Conversions(keys[sent], time_ms[sent] + delay_ms, metric=names, value=values))
    learner.advance(START_MS + (hour + 1) * HOUR_MS)


def found(learner, variants="abc"):
    snapshot = learner.snapshot()
    assert snapshot.summary.set_aside is None
    return np.array([snapshot.probability({"title": name}) for name in variants])


@pytest.mark.parametrize("value", [False, True])
def test_a_signal_leads_the_way_before_any_purchase_has_come(value):
    learners = Learner(experiment("cart", value=value)), Learner(experiment(value=value))
    for learner in learners:
        visit(learner, 0, 5_000, 10 * HOUR_MS)
    ours, alone = (learner.snapshot().posterior.mean[1:] for learner in learners)
    assert ours[2] > ours[:2].max() + 2 * abs(ours[0] - ours[1])
    assert not alone.any()


def test_a_signal_added_by_an_edit_counts_from_then_on():
    learner = Learner(experiment())
    visit(learner, 0, 3_000, 2_000)
    learner.advance(START_MS + 30 * HOUR_MS)
    before = found(learner)
    learner.apply(experiment("cart", variants="abcd"))
    assert found(learner) == pytest.approx(before, rel=0.25)
    visit(learner, 31, 20_000, 2_000)
    assert found(learner) == pytest.approx(CARTS * 0.05, rel=0.25)


def test_a_restored_trainer_keeps_its_own_signals_and_their_delays():
    learner = Learner(experiment("cart"))
    visit(learner, 0, 3_000, 2_000)
    learner.advance(START_MS + 30 * HOUR_MS)
    learner.snapshot()
    stored = checkpoint_record(learner._live.trainer_state())
    later = learner.catalog.extended(experiment("click"))
    state = read_checkpoint(stored, TrainerState)
    trainer = Trainer.restored(state, later)
    assert trainer.goal == experiment("cart").goal
    assert state.signal_delays[0]["counts"].unpack(np.int64).sum() == learner.trials().metrics.sum()
    assert msgspec.msgpack.encode(trainer.state(state.era)) == msgspec.msgpack.encode(state)


@pytest.mark.parametrize("signals", [1, 15])
def test_relearning_in_shorter_steps_for_many_signals_loses_no_trial(signals, monkeypatch):
    learner = Learner(experiment("cart", *(f"other{k}" for k in range(1, signals))))
    visit(learner, 0, 3_000, 2_000)
    learner.advance(START_MS + 30 * HOUR_MS)
    before = learner.snapshot().posterior.stored()
    monkeypatch.setattr("stream.learn.trainer.most_rows", lambda _: 2_400)
    learner.relearn()
    steps = 1
    while not learner._live.training.work():
        steps += 1
    assert steps == {1: 2, 15: 8}[signals]
    assert learner.snapshot().posterior.stored() == before
