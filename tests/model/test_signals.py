"""The model with signals, on uniformly random layouts."""

import itertools
import tracemalloc

import msgspec
import numpy as np
import pytest
from scipy.special import ndtri
from scipy.stats import multivariate_normal, norm

from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.file import ModelSettings
from stream.experiment.goal import Goal
from stream.model.funnel import Funnel
from stream.model.presets import new_model
from stream.model.signal_prior import CoefficientEvidence, _GivenSlopes
from stream.records.posterior import Posterior
from stream.records.trials import Trials
from stream.simulate.worlds import page
from tests.support.outcomes import GivenEarly

SMALL, LARGE = (8,), (400,)  # with a joint posterior, and with independent weights


def model_of(variants, signals=1, devices=0):
    goal = Goal("purchase", signals=tuple(f"signal{k}" for k in range(signals)))
    features = Features(Catalog.of(msgspec.structs.replace(page(*variants, devices=devices), goal=goal)), True)
    return new_model("adaptive", features, goal)


def trials_of(codes, converted, *sent):
    count = len(codes)
    plain = Trials.counted(np.arange(count), codes.astype(np.uint16), np.ones(count, np.int64), converted.astype(int))
    metrics = sum((flags.astype(np.uint32) << k for k, flags in enumerate(sent)), np.zeros(count, np.uint32))
    return msgspec.structs.replace(plain, metrics=metrics, observed=np.full(count, 2 ** len(sent) - 1, np.uint32))


def funnel(first, second, count, seed=0, useless=0, skipped=0.0):
    """One slot, whose variants have these chances of the signal, and of the goal after it."""
    rng = np.random.default_rng(seed)
    variant, luck = rng.integers(len(first), size=count), rng.random(count)
    converted = luck < (first * second)[variant]
    sent = (luck < first[variant]) & ~(converted & (rng.random(count) < skipped))
    others = [rng.random(count) < rng.permutation(first)[variant] for _ in range(useless)]
    return trials_of(variant[:, None] + 1, converted, sent, *others)


def spread(count, seed=0):
    return 0.15 * np.exp(np.random.default_rng([seed, 9]).normal(0, 0.25, count))


def rates(model, count, early=None):
    return model.posterior(early).rates(np.column_stack([np.zeros(count, int), np.arange(1, count + 1)]))


def error(variants, signals, trials, truth, table=False):
    """The variance of the errors in the variants' log rates."""
    model = model_of(variants, signals)
    (model.fold if table else model.learn)(trials)
    return np.var(np.log(rates(model, len(truth)) / truth))


@pytest.mark.parametrize(
    ("variants", "count", "more", "table"),
    [
        ((40,), 30_000, {}, False),
        ((40,), 30_000, {"skipped": 0.3}, False),
        ((40,), 30_000, {"useless": 14}, False),
        ((40,), 30_000, {}, True),
        (LARGE, 300_000, {}, False),
    ],
)
def test_a_signal_that_foretells_the_goal_makes_its_rates_more_exact(variants, count, more, table):
    first = spread(*variants)
    trials = funnel(first, 0.07, count, **more)
    if table:
        trials = msgspec.structs.replace(trials, time_ms=np.zeros(count, int))
    ours, alone = (error(variants, signals, trials, first * 0.07, table) for signals in (1 + more.get("useless", 0), 0))
    assert ours < 0.5 * alone


@pytest.mark.parametrize("variants", [(40,), LARGE])
def test_a_signal_that_misleads_costs_little(variants):
    first, truth = spread(*variants), spread(*variants, seed=1) * 0.07
    trials = funnel(first, truth / first, 2_000 * variants[0] if variants != LARGE else 400_000)
    assert error(variants, 1, trials, truth) < 1.15 * error(variants, 0, trials, truth)


@pytest.mark.parametrize("seed", range(3))
def test_a_variant_that_draws_clicks_and_no_purchases_does_not_win(seed):
    first, second, model = spread(8, seed), np.full(8, 0.07), model_of(SMALL)
    first[0], second[0] = 0.5, 0.007
    model.learn(funnel(first, second, 30_000, seed))
    found = rates(model, 8)
    assert found[0] < np.median(found)


def test_the_rates_are_the_goals_and_context_keeps_its_own_effect():
    rng, model = np.random.default_rng(0), model_of((2,), devices=2)
    codes, luck = rng.integers(1, 3, (100_000, 2)), rng.random(100_000)
    goal, signal = np.array([[0.02, 0.01], [0.03, 0.015]]), np.array([[0.1, 0.3], [0.15, 0.45]])
    model.learn(trials_of(codes, *(luck < chances[tuple(codes.T - 1)] for chances in (goal, signal))))
    active = model._features.active(np.array([[1, 1], [1, 2], [2, 1], [2, 2]], np.uint16))
    assert model.posterior().rates(active) == pytest.approx(goal.ravel(), rel=0.1)


@pytest.mark.parametrize("copies", [1, 5])
def test_signals_that_only_repeat_the_goal_add_no_certainty(copies):
    trials, doubts = funnel(spread(8), 0.2, 40_000), []
    for signals in (copies, 0):
        model = model_of(SMALL, signals)
        model.learn(trials_of(trials.codes, trials.conversions, *[trials.conversions] * signals))
        factor = model.posterior().factor
        doubts.append(np.linalg.norm(factor[1] - factor[2]))
    assert doubts[0] == pytest.approx(doubts[1], rel=0.15)


def test_the_goal_follows_a_change_that_so_far_only_the_signal_shows():
    before, found = np.array([0.2, 0.15, 0.15]), []
    for signals in (1, 0):
        model = model_of((3,), signals)
        model.learn(funnel(before, 0.03, 300_000))
        model.learn(funnel(before[::-1], 0.03, 30_000, seed=1))
        found.append(rates(model, 3).argmax())
    assert found == [2, 0]


@pytest.mark.parametrize("variants", [SMALL, LARGE])
def test_the_state_does_not_depend_on_calls_restarts_or_snapshots(variants):
    # The second half has other effects, so that forgetting is covered. One signal is observed only from a later trial.
    first = np.resize([0.1, 0.4], variants)
    halves = [funnel(chances, 0.4, 40_000, useless=1) for chances in (first, first[::-1])]
    trials = Trials.concatenated(halves)
    trials.observed[:777] = 2
    whole, model = model_of(variants, 2), model_of(variants, 2)
    whole.learn(trials)
    cuts = sorted([0, 0, 1, 1024, *np.random.default_rng(0).integers(len(trials), size=25), len(trials)])
    for start, end in itertools.pairwise(cuts):
        model.learn(trials[start:end])
        model.posterior(GivenEarly(trials[:50]))
        state, model = model.state(), model_of(variants, 2)
        model.restore(state)
    assert model.state() == whole.state()
    assert model.posterior().stored() == whole.posterior().stored()


@pytest.mark.parametrize("variants", [SMALL, LARGE])
@pytest.mark.parametrize(("goal", "signal"), list(itertools.product([0, 0.1, 1], [0, 0.1, 1, None])))
def test_outcomes_that_never_vary_or_are_unknown_give_a_usable_posterior(variants, goal, signal):
    rng, model = np.random.default_rng(0), model_of(variants, 2)
    sent = rng.random(3_000) < (signal or 0)
    trials = trials_of(rng.integers(1, variants[0] + 1, (3_000, 1)), rng.random(3_000) < goal, sent, sent)
    if signal is None:
        trials = msgspec.structs.replace(trials, metrics=None, observed=None)
    Posterior.restore(model.posterior().stored(), 1 + variants[0])  # refuses what is not finite
    model.learn(trials)
    model.fold(msgspec.structs.replace(trials, time_ms=np.zeros(3_000, int)))
    Posterior.restore(model.posterior().stored(), 1 + variants[0])
    assert rates(model, variants[0]).mean() == pytest.approx(goal, abs=0.03)


def test_the_funnels_slope_is_the_one_that_more_senders_would_show():
    trials = funnel(np.array([0.15]), 0.1, 400_000, useless=1, skipped=0.2)
    goal, signal = 0.015, 0.15 - 0.003
    found = Funnel.empty(2).plus(trials, [0, 1]).regression(goal, np.array([signal, 0.15]))
    errors = [np.sqrt(rate * (1 - rate)) / norm.pdf(ndtri(rate)) for rate in (goal, signal)]
    gain = 0.012 / signal - 0.003 / (1 - signal)  # in the goal's rate, for each visitor who now sends the signal
    slope = (ndtri(goal + 1e-6 * gain) - ndtri(goal)) / (ndtri(signal + 1e-6) - ndtri(signal))
    assert found.partial * errors[0] / errors[1] == pytest.approx([slope, 0], abs=0.02)


@pytest.mark.parametrize("joint", [True, False])
def test_each_hypothesis_agrees_with_the_textbook_formulas(joint):
    rng, likelihoods = np.random.default_rng(0), []
    information, doubt = (m @ m.T if joint else np.diag(np.diag(m @ m.T)) for m in rng.normal(size=(2, 5, 5)))
    estimate, effects, noise = rng.normal(size=5), rng.normal(size=(2, 5)), np.linalg.inv(information)
    given = (information, doubt) if joint else (information.diagonal(), doubt.diagonal())
    for _ in range(3):
        residual, mean, sd = rng.random(5), rng.normal(size=2), rng.random(2)
        fit = _GivenSlopes(CoefficientEvidence(given[0], information @ estimate), given[1], residual, effects)
        slopes = fit.slopes(mean, sd)
        found, rows = fit.averaged([slopes], np.zeros(1))
        prior = doubt + np.diag(residual) + effects.T @ np.diag(sd**2) @ effects
        gain = prior @ np.linalg.inv(prior + noise)
        assert found == pytest.approx(mean @ effects + gain @ (estimate - mean @ effects))
        covariance = fit.covariance if joint else np.diag(fit.covariance)
        assert covariance + rows.T @ rows == pytest.approx(prior - gain @ prior, abs=1e-6)
        likelihoods.append(slopes.log_likelihood - multivariate_normal(mean @ effects, prior + noise).logpdf(estimate))
    assert np.ptp(likelihoods) < 1e-5  # they are right up to a constant


@pytest.mark.parametrize(("variants", "signals"), [(99, 1), (11, 15)])
def test_memory_and_state_are_bounded_at_the_limit_and_more_is_refused(variants, signals):
    rng, model = np.random.default_rng(0), model_of((variants,), signals, devices=998)
    codes = np.column_stack([rng.integers(1, variants + 1, 1_000), rng.integers(1, 999, 1_000)])
    model.learn(trials_of(codes, *rng.random((1 + signals, 1_000)) < 0.1))
    tracemalloc.start()
    model.posterior()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert len(msgspec.msgpack.encode(model.state())) < 16e6
    with pytest.raises(InputError, match=r"goal\.signals: a model of [\d,]+ weights has room for \d+; name fewer"):
        model_of((variants * 2 // 3 if signals == 1 else variants + 1,), min(signals + 2, 15), devices=998)


def test_the_paper_preset_refuses_signals():
    with pytest.raises(InputError, match=r"goal\.signals: the preset \"paper\" cannot"):
        msgspec.structs.replace(page(2), goal=Goal(signals=("cart",)), model=ModelSettings("paper"))
