"""Worlds with order values, signals and guardrails: what visitors do must match the truth that regret is counted by."""

import numpy as np
import pytest

from stream.demo.worlds import SHOP_FILE, made_up, shop
from stream.experiment.file import Experiment
from stream.simulate.players import Product, Uniform
from stream.simulate.responses import react
from stream.simulate.run import Traffic, batches, play
from tests.bench.goal_worlds import SIGNAL, SOONER, signal_world, value_world

SHOP = Experiment.load(SHOP_FILE)


class Recorder(Product):
    def __init__(self, world):
        super().__init__(world, np.random.default_rng(0))
        self.seen = []

    def learn(self, visits):
        self.seen.append(visits)
        super().learn(visits)


@pytest.mark.parametrize("build", [shop, made_up])
def test_visitors_do_what_the_truth_says(build):
    world = build(SHOP, 3)
    row = world.in_every_context(world.best)
    did = react(world, np.random.default_rng(0), np.zeros(1, np.int64), row, visitors=1_000_000)
    assert did.converted.mean() == pytest.approx(world.rates(row)[0], rel=0.02)
    assert did.values.mean() == pytest.approx(world.best_reward, rel=0.02)
    assert did.lost == pytest.approx(0, abs=1e-6)
    assert list(did.events) == ["add_to_cart", "page_error"]
    for metric, sent in did.events.items():
        assert sent.mean() == pytest.approx(world.metric_rates(metric, row)[0], rel=0.04)
    assert did.events["add_to_cart"][did.converted].mean() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("seed", range(10))
def test_in_the_demos_shop_the_best_layout_neither_converts_best_nor_breaks_the_guardrail(seed):
    world = shop(SHOP, seed)
    assert world.best == {"title": "urgent", "image": "product", "discount": "10%", "button": "blue"}
    assert world.best_converting == world.best | {"discount": "20%"}
    assert world.rewards(world.in_every_context(world.best | {"image": "video"}))[0] > 0.95 * world.best_reward


def test_regret_is_in_revenue():
    world = shop(SHOP, 0)
    assert world.best != world.best_converting

    class BestConverting(Uniform):
        def choose(self, contexts):
            return contexts + world.features.catalog.encode(world.best_converting)

    earned = world.rewards(world.in_every_context(world.best_converting))[0]
    expected = (world.best_reward - earned) / (world.best_reward - world.random_reward)
    assert play(BestConverting, world, Traffic(2_000), 0).regret() == pytest.approx(expected)


def test_a_page_too_large_to_list_has_its_best_by_value():
    world = value_world("both", 0, variants=[6] * 7)
    sampled = world.random_layouts(np.random.default_rng(1), world.contexts[[0] * 30_000])
    assert world.best_reward >= world.rewards(sampled).max()


def test_every_order_and_metric_reaches_the_learner():
    world = shop(SHOP, 0)
    player = Recorder(world)
    list(batches(player, world, Traffic(3_000), 0))
    player.learner.advance(player.seen[-1].now_ms + 10_000)
    summary = player.learner.snapshot().summary
    assert summary.counts.value == pytest.approx(sum(visits.values.sum() for visits in player.seen))
    assert summary.by_metric == {
        metric: sum(visits.events[metric].sent.sum() for visits in player.seen) for metric in SHOP.other_metrics
    }


def test_a_buyers_signal_never_comes_after_the_purchase():
    world = signal_world("early", 0, rates=(0.9, 0.9), window="24h")
    player = Recorder(world)
    list(batches(player, world, SOONER._replace(visitors=1_000), 0))
    (visits,) = player.seen
    sent, delay_ms = visits.events[SIGNAL]
    assert (delay_ms[visits.converted[sent]] <= visits.delay_ms).all()
    assert 0 < 20 * delay_ms.mean() < visits.delay_ms.mean()
