"""A goal with a value: which layout wins, what it is said to be worth, and what must not matter."""

import itertools
import json

import numpy as np
import pytest
from msgspec.structs import replace

from stream import Experiment, Learner, Policy, Snapshot
from stream.cli.status import _facts
from stream.cli.status_text import describe
from stream.decide.draw import Draws
from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.goal import Goal
from stream.model.presets import new_model
from stream.records.posterior import Posterior, scores
from stream.records.trials import Trials
from stream.simulate.worlds import page

GOAL = Goal("purchase", value=True)
START_MS = 1_800_000_000_000


class Shop:
    """Rates and mean amounts are by the first slot's variant; with two devices, amounts are by device and variant."""

    def __init__(self, rates, means, others=(), devices=0, sigma=0.7):
        self.features = Features(Catalog.of(page(len(rates), *others, devices=devices)), True)
        sizes = [len(column.values) for column in self.features.catalog.columns]
        self.rows = np.uint16(list(itertools.product(*(range(1, size + 1) for size in sizes))))
        self.active, self.variant = self.features.active(self.rows), self.rows[:, 0] - 1
        self.rates, self.sigma = np.array(rates)[self.variant], sigma
        self.means = np.array(means)[(self.rows[:, -1] - 1, self.variant) if devices else self.variant]

    def trials(self, count, seed=0, shown=None, times=1.0):
        rng = np.random.default_rng(seed)
        shown = rng.integers(len(self.rows), size=count) if shown is None else shown
        amounts = self.means[shown] * rng.lognormal(-(self.sigma**2) / 2, self.sigma, count) * times
        value = amounts * (rng.random(count) < self.rates[shown])
        rows = Trials.counted(
            START_MS + 3_600 * np.arange(count), self.rows[shown], np.ones(count, int), 1 * (value > 0)
        )
        return replace(rows, value=value)

    def model(self, *batches, preset="adaptive"):
        model = new_model(preset, self.features, GOAL)
        for trials in batches:
            model.learn(trials)
        return model

    def by_variant(self, of_rows):
        return np.bincount(self.variant, of_rows) / np.bincount(self.variant)

    def values(self, posterior):
        return self.by_variant(posterior.value.values(self.active))

    def winner(self, posterior):
        return self.by_variant(scores(posterior.mean, self.active)).argmax()

    def chosen(self, posterior, count=400, seed=0):
        draws = Draws(posterior, self.features).weights(np.arange(count, dtype=np.uint64) + np.uint64(seed * count))
        return draws[:, self.active].sum(axis=2).argmax(axis=1)


@pytest.mark.parametrize("preset", ["adaptive", "paper"])
@pytest.mark.parametrize(
    ("rates", "means"),
    [
        pytest.param([0.1, 0.13, 0.16], [50, 30, 15], id="discounts"),
        pytest.param([0.4, 0.23, 0.1], [10, 20, 40], id="the middle price"),
        pytest.param([0.1, 0.2, 0.3], [10, 2, -6], id="one loses"),
        pytest.param([0.2, 0.1, 0.3], [-10, -12, -6], id="all lose"),
    ],
)
def test_the_layout_that_earns_most_wins(preset, rates, means):
    shop = Shop(rates, means, others=[2])
    posterior, true = shop.model(shop.trials(40_000), preset=preset).posterior(), np.multiply(rates, means)
    assert shop.winner(posterior) == true.argmax()
    assert np.mean(shop.variant[shop.chosen(posterior)] == true.argmax()) > 0.9
    loose = 2 if preset == "paper" else 1  # its rates still bear the marks of its first outcomes
    assert shop.values(posterior) == pytest.approx(true, rel=0.08 * loose, abs=0.1)
    converting = np.where(np.array(means) > 0, rates, 0)
    assert shop.by_variant(posterior.rates(shop.active)) == pytest.approx(converting, abs=0.012 * loose)


@pytest.mark.parametrize("others", [[2], [14, 14]], ids=["joint", "independent"])
def test_more_orders_are_better_only_in_the_context_where_they_gain(others):
    shop = Shop([0.1, 0.2], [[20, 20], [-20, -20]], others, devices=2)
    score = scores(shop.model(shop.trials(30_000)).posterior().mean, shop.active)
    assert [shop.variant[np.where(shop.rows[:, -1] == device, score, -99).argmax()] for device in (1, 2)] == [1, 0]


def test_the_currency_changes_no_decision():
    shop = Shop([0.03, 0.033, 0.036], [50, 44, 41], others=[2, 2])
    posteriors = {unit: shop.model(shop.trials(20_000, times=unit)).posterior() for unit in (1, 1e-6, 137, 1e11)}
    assert len(set(shop.chosen(posteriors[1]))) > 5
    for unit, posterior in posteriors.items():
        assert shop.chosen(posterior).tolist() == shop.chosen(posteriors[1]).tolist()
        assert shop.values(posterior) == pytest.approx(unit * shop.values(posteriors[1]), rel=1e-5)


@pytest.mark.parametrize("how", ["learn", "fold"])
def test_rare_large_orders_win_though_the_usual_order_is_smaller(how):
    shop = Shop([0.1, 0.1], [50, 35], others=[2])
    trials = shop.trials(60_000)
    trials.value[(trials.codes[:, 0] == 2) & (np.random.default_rng(1).random(60_000) < 0.02)] *= 60
    model = shop.model()
    getattr(model, how)(trials)
    posterior = model.posterior()
    assert shop.winner(posterior) == 1
    earned = [trials.value[trials.codes[:, 0] == code].mean() for code in (1, 2)]
    assert shop.values(posterior) == pytest.approx(earned, rel=0.1)


def test_the_bandit_waits_for_rare_large_orders():
    shop, found = Shop([0.1, 0.085], [50, 50]), 0
    for seed in range(8):
        model, rng = shop.model(), np.random.default_rng(seed)
        for batch, count in enumerate(np.geomspace(300, 6_000, 14).astype(int)):
            shown = np.resize(shop.chosen(model.posterior(), seed=batch), count)
            times = np.where((shown == 1) & (rng.random(count) < 0.02), 50, 1)
            model.learn(shop.trials(count, 100 * seed + batch, shown, times))
        found += shop.winner(model.posterior())
    assert found >= 7


@pytest.mark.parametrize("place", [0, 500, -1], ids=["first", "settled", "last"])
@pytest.mark.parametrize("freak", [1e6, -1e6])
def test_one_order_of_a_million_does_not_decide(place, freak):
    shop = Shop([0.1, 0.1], [50, 42])
    trials = shop.trials(20_000)
    row = np.flatnonzero(trials.conversions)[place]
    trials.value[row], trials.codes[row, 0] = freak, 2 if freak > 0 else 1
    posterior = shop.model(trials).posterior()
    assert shop.winner(posterior) == 0
    assert shop.values(posterior) == pytest.approx([5, 4.2], rel=0.1)
    assert posterior.value.capped.orders == 1
    assert 500 < posterior.value.capped.cap < 2_000


@pytest.mark.parametrize("start", [0, 9_000])
def test_a_day_in_cents_is_converted_even_when_purchases_come_late(start):
    shop = Shop([0.1, 0.1], [50, 42])
    trials = shop.trials(40_000)
    trials = replace(
        trials, delay_ms=trials.conversions * np.random.default_rng(1).integers(3_600 * 1_000, size=40_000)
    )
    in_cents = ((trials.time_ms + trials.delay_ms - START_MS) // 3_600 - start) // 12_000 == 0
    trials.value[in_cents] *= 100
    posterior = shop.model(trials).posterior()
    assert shop.winner(posterior) == 0
    assert shop.values(posterior) == pytest.approx([5, 4.2], rel=0.1)
    assert posterior.value.capped.rescaled == pytest.approx(trials.conversions[in_cents].sum(), abs=4)


@pytest.mark.parametrize("times", [0.5, 2])
def test_a_move_of_all_amounts_does_not_change_the_ranking(times):
    """The first variant gets nine tenths of the traffic just while the move makes it look worse or better."""
    shop = Shop([0.1, 0.1], [50, 50 * times**0.25])
    later = 1 * (np.random.default_rng(2).random(30_000) < 0.1)
    posterior = shop.model(shop.trials(30_000), shop.trials(30_000, 1, later, times)).posterior()
    assert shop.winner(posterior) == (times > 1)


def test_changed_amounts_are_relearned_long_before_they_outweigh_the_old():
    before, after = Shop([0.1, 0.1], [60, 40], others=[2]), Shop([0.1, 0.1], [40, 60], others=[2])
    posterior = before.model(before.trials(100_000), after.trials(20_000, 1)).posterior()
    assert before.values(posterior) == pytest.approx([4, 6], rel=0.1)


def test_a_table_of_sums_teaches_values_and_one_without_values_does_not():
    shop = Shop([0.1, 0.13], [50, 30], others=[2])
    model = shop.model()
    model.fold(shop.trials(30_000).by_period().summed())
    model.fold(replace(Trials.merged([shop.trials(30_000, 1)]), value=None))
    assert shop.winner(model.posterior()) == 0
    assert shop.values(model.posterior()) == pytest.approx([5, 3.9], rel=0.08)


@pytest.mark.parametrize("dated", [True, False])
def test_an_imported_order_of_a_million_does_not_decide(dated):
    shop = Shop([0.1, 0.1], [50, 42])
    trials, model = shop.trials(20_000), shop.model()
    trials.value[np.flatnonzero(trials.conversions * (trials.codes[:, 0] == 2))[0]] = 1e6
    model.fold(replace(trials, time_ms=trials.time_ms * dated))
    assert shop.winner(model.posterior()) == 0
    assert shop.values(model.posterior()) == pytest.approx([5, 4.2], rel=0.1)


def test_a_table_of_losses_is_ranked_by_the_loss_for_each_trial():
    shop = Shop([0.1, 0.1], [-1, -1])
    table = Trials.counted(np.zeros(2, int), shop.rows, np.array([50_000, 5_000]), np.zeros(2, int))
    model = shop.model()
    model.fold(replace(table, value=np.array([-25_000.0, -10_000.0])))
    assert shop.winner(model.posterior()) == 0
    assert shop.values(model.posterior()) == pytest.approx([-0.5, -2], rel=0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_any_amounts_give_a_posterior_that_workers_can_read(seed):
    rng, shop = np.random.default_rng(seed), Shop([0.3, 0.3], [[1, 1], [1, 1]], others=[1], devices=2, sigma=0)
    model = shop.model()
    for batch in range(5):
        count = rng.choice([1, 3, 40, 500])
        amounts = rng.choice([0, 1e-9, -3, 25, 25, 1e15, -1e15], rng.integers(1, 4))
        trials = shop.trials(count, seed + batch)
        value = trials.value * rng.choice(amounts, count)
        trials = replace(trials, value=value, conversions=trials.conversions * (value >= 0))
        trials.codes[::2, -1] = 0
        (model.learn if rng.random() < 0.7 else model.fold)(trials)
        posterior = Posterior.restore(model.posterior().stored(), shop.features.size)
        assert np.isfinite(posterior.value.values(shop.active)).all()


def test_the_state_does_not_depend_on_calls_restarts_or_snapshots():
    shop = Shop([0.1, 0.1], [50, 42], others=[3])
    trials = shop.trials(12_000)
    trials.value[np.flatnonzero(trials.conversions)[7]] = 1e6
    trials.value[3_000:4_500] *= 100
    trials.value[7_000 + np.flatnonzero(trials.conversions[7_000:] == 0)[::200]] = -20
    model = shop.model()
    for start, end in itertools.pairwise([0, *np.sort(np.random.default_rng(0).integers(12_000, size=25)), 12_000]):
        model.learn(trials[start:end])
        model.posterior()
        state, model = model.state(), shop.model()
        model.restore(state)
    assert model.state() == shop.model(trials).state()


def test_a_new_variant_gets_traffic_and_the_old_keep_their_values():
    shop = Shop([0.1, 0.1], [50, 30])
    model = shop.model(shop.trials(20_000))
    before, wider = shop.values(model.posterior()), Shop([0.1] * 3, [50, 30, 50])
    model.grow(wider.features)
    assert wider.values(model.posterior())[:2] == pytest.approx(before, rel=0.01)
    assert np.mean(wider.chosen(model.posterior()) == 2) > 0.1


def checkout(**more):
    return Experiment(name="checkout", window="24h", grace="0s", slots={"discount": ["none", "20%"]}, **more)


@pytest.mark.parametrize(("discounted", "signals"), [(20, ()), (-5, ()), (-5, ("add_to_cart",))])
def test_a_learner_learns_values_from_open_windows_and_publishes_them(discounted, signals):
    learner = Learner(checkout(goal=replace(GOAL, signals=signals)))
    assert learner.snapshot().value({"discount": "none"}) == 0
    impressions, conversions = [], []
    for number in range(4_000):
        variant, every, value = ("20%", 8, discounted) if number % 2 else ("none", 10, 50)
        event = {"time": START_MS + 1_000 * number}
        impressions.append(event | {"id": f"i{number}", "experiment": "checkout", "layout": {"discount": variant}})
        if number // 2 % every == 0:
            conversions.append(
                event | {"impression": f"i{number}", "metric": "purchase", "value": 1e6 if number == 1 else value}
            )
    learner.add(*([json.dumps(event).encode() for event in events] for events in (impressions, conversions)))
    learner.advance(START_MS + 4_001_000)
    snapshot = Snapshot.from_bytes(learner.snapshot().to_bytes())
    assert snapshot.counts.open == 4_000
    assert Policy(snapshot).best() == {"discount": "none"}
    assert snapshot.value({"discount": "none"}) == pytest.approx(5, rel=0.1)
    assert snapshot.value({"discount": "20%"}) == pytest.approx(discounted / 8, abs=0.6)
    assert snapshot.probability({"discount": "20%"}) == pytest.approx((discounted > 0) / 8, abs=0.015)
    assert snapshot.summary.capped_values.orders == 1
    assert f"1 capped at {snapshot.summary.capped_values.cap:,.6g}" in describe(
        _facts(snapshot) | {"learner_running": True}
    )


def test_a_rate_goal_has_no_value_and_a_value_goal_has_fewer_weights():
    with pytest.raises(InputError, match=r"goal\.value"):
        Learner(checkout()).snapshot().value({"discount": "none"})
    with pytest.raises(InputError, match="40,000 for a goal with a value"):
        replace(page(220, 220), goal=GOAL)
