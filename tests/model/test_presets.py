"""What both presets promise the learner."""

import itertools

import msgspec
import numpy as np
import pytest

from stream.decide.draw import Draws
from stream.decide.search import best_layouts
from stream.errors import FormatError
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.model import adaptive
from stream.model.presets import new_model
from stream.records.posterior import Posterior
from stream.records.trials import Trials
from stream.simulate.worlds import Effects, World, page
from tests.support.outcomes import GivenEarly, errors_in_se, outcomes, single_trials, trained

PAGES = {"joint": page(3, 2, 2, devices=2), "independent": page(12, 12, 12)}
presets = pytest.mark.parametrize("preset", ["paper", "adaptive"])
pages = pytest.mark.parametrize("form", PAGES)


@presets
@pages
def test_the_state_does_not_depend_on_calls_restarts_or_snapshots(preset, form):
    # The second half has other weights, so that noticing a change is covered too.
    halves = [outcomes(World.drawn(PAGES[form], Effects(0.2, 0.3), seed), 70_000) for seed in (1, 2)]
    world, columns = World.drawn(PAGES[form], Effects(), 1), list(map(np.concatenate, zip(*halves, strict=True)))
    whole, model = trained(preset, world, *columns), new_model(preset, world.features)
    cuts = sorted([0, 0, 1, 1024, *np.random.default_rng(0).integers(140_000, size=25), 140_000])
    for start, end in itertools.pairwise(cuts):
        model.learn(single_trials(*(column[start:end] for column in columns)))
        early = Trials.counted(np.zeros(50, int), columns[0][:50], np.full(50, 0.5), columns[1][:50] / 2)
        model.posterior(GivenEarly(early))
        state, model = model.state(), new_model(preset, world.features)
        model.restore(state)
    assert model.state() == whole.state()
    assert model.posterior().stored() == whole.posterior().stored()


def test_only_a_busy_large_page_takes_long_steps_and_calls_leave_no_trace_in_them(monkeypatch):
    monkeypatch.setattr(adaptive, "_BUSY_AGE", 64)
    world, count = World.drawn(PAGES["independent"], Effects(), 1), 125_000
    codes, converted, _ = outcomes(world, count)
    busy, slow = (trained("adaptive", world, codes, converted, np.arange(count) * gap_ms) for gap_ms in (15, 25))
    assert busy.state()["codes"].shape[0] > 8_192 > slow.state()["codes"].shape[0]
    assert errors_in_se(busy, world, count).mean() == pytest.approx(errors_in_se(slow, world, count).mean(), rel=0.05)

    model = new_model("adaptive", world.features)
    for rows in np.split(np.arange(count), np.sort(np.random.default_rng(0).integers(count, size=20))):
        model.learn(single_trials(codes[rows], converted[rows], rows * 15))
        state, model = model.state(), new_model("adaptive", world.features)
        model.restore(state)
    assert model.state() == busy.state()


@presets
@pytest.mark.parametrize("base", [0.002, 0.03, 0.5])
def test_random_layouts_give_the_true_rates(preset, base):
    world = World.drawn(page(2, 3, 2), Effects(base, 0.15, 0.05), 3)
    model = trained(preset, world, *outcomes(world, 240_000))
    assert errors_in_se(model, world, 20_000).max() < 3.5


@presets
@pages
@pytest.mark.parametrize("converted", [False, True])
def test_a_million_identical_outcomes_stay_finite(preset, form, converted):
    world = World.drawn(PAGES[form], Effects(), 0)
    codes = np.ones((1_000_000, len(world.features.catalog.columns)), np.uint16)
    model = trained(preset, world, codes, np.full(len(codes), converted), np.arange(len(codes)))
    posterior = Posterior.restore(model.posterior().stored(), world.features.size)  # refuses what is not finite
    assert posterior.rates(world.features.active(codes[:1]))[0] == pytest.approx(float(converted), abs=0.002)
    assert sum(len(part.data) for part in model.state().values()) < 340_000  # with the longest step waiting


@presets
def test_a_variant_that_always_converts_beside_one_that_never_does(preset):
    world = World.drawn(page(2, 2), Effects(), 0)
    codes, _, time_ms = outcomes(world, 100_000)
    model = trained(preset, world, codes, codes[:, 0] == 2, time_ms)
    assert model.posterior().rates(world.features.active(world.layouts)) == pytest.approx([0, 0, 1, 1], abs=0.005)


@presets
@pages
@pytest.mark.parametrize("trials", [5_000, 50_000_000])
def test_a_table_gives_its_rates_in_any_order(preset, form, trials):
    world, rng = World.drawn(PAGES[form], Effects(0.05, 0.3, 0.1), 4), np.random.default_rng(0)
    codes = np.concatenate([world.layouts + context for context in world.contexts])
    rates = world.rates(codes)
    table = Trials.counted(np.zeros(len(codes), int), codes, np.full(len(codes), trials), rng.binomial(trials, rates))
    models = []
    for order in (np.arange(len(codes)), rng.permutation(len(codes))):
        models.append(new_model(preset, world.features))
        models[-1].fold(table[order])
    assert models[0].state() == models[1].state()
    found = models[0].posterior().rates(world.features.active(codes))
    assert (np.abs(found - rates) < 4 * np.sqrt(rates / trials) + 0.003 * rates).all()


@presets
def test_periods_of_a_table_undo_simpsons_paradox(preset):
    """The second variant is better in both periods, but ran mostly in the quiet one."""
    world = World.drawn(page(2), Effects(), 0)
    trials = np.array([90_000.0, 10_000, 10_000, 90_000])
    model = new_model(preset, world.features)
    model.fold(
        Trials.counted(
            np.array([-1, -1, -2, -2]), np.tile(world.layouts, (2, 1)), trials, trials * [0.1, 0.12, 0.02, 0.025]
        )
    )
    first, second = model.posterior().rates(world.features.active(world.layouts))
    assert 1.1 < second / first < 1.3


@pytest.mark.parametrize(("preset", "as_table"), [("paper", True), ("adaptive", True), ("adaptive", False)])
def test_layouts_that_ran_one_after_another_get_their_rates(preset, as_table):
    world, size = World.drawn(page(2, 2), Effects(0.1, 0.3, 0.1), 5), 5_000
    codes = world.layouts.repeat(size, axis=0)
    converted = np.random.default_rng(0).random(len(codes)) < world.rates(codes)
    model = new_model(preset, world.features)
    if as_table:
        model.fold(single_trials(codes, converted, np.arange(len(codes)) // size - 4))
    else:
        model.learn(single_trials(codes, converted, np.arange(len(codes))))
    assert errors_in_se(model, world, size).max() < 3.5


@presets
@pytest.mark.parametrize("sizes", [((4, 3), (5, 3, 2)), ((9, 9, 9), (10, 10, 10))], ids=["joint", "outgrows joint"])
def test_growing_keeps_what_was_learned_and_explores_the_new_variant(preset, sizes):
    world, edited = World.drawn(page(*sizes[0]), Effects(0.1, 0.2, 0.05), 6), page(*sizes[1])
    model = trained(preset, world, *outcomes(world, 200_500))
    before = model.posterior().rates(world.features.active(world.layouts))
    features = Features(world.features.catalog.extended(edited), True)
    model.grow(features)
    state, model = model.state(), new_model(preset, features)
    model.restore(state)
    posterior = model.posterior()
    assert posterior.rates(features.active(features.catalog.padded(world.layouts))) == pytest.approx(before, rel=0.05)
    chosen = best_layouts(edited, features, Draws(posterior, features).weights(np.arange(500, dtype=np.uint64)))
    assert 0.1 < np.mean(chosen[:, 0] == sizes[1][0]) < 0.7


@presets
def test_the_largest_page_fits_in_a_snapshot(preset):
    world_page = page(314, 314)
    features = Features(Catalog.of(world_page), True)
    model, rng = new_model(preset, features), np.random.default_rng(0)
    model.learn(
        single_trials(rng.integers(1, 315, (3_000, 2)).astype(np.uint16), rng.random(3_000) < 0.1, np.arange(3_000))
    )
    assert features.size > 99_000
    assert len(msgspec.msgpack.encode(model.posterior().stored())) < 8 * features.size + 1_000


@pytest.mark.parametrize("part", ["mean", "sd", "triangle", "widths"])
def test_a_damaged_posterior_is_refused(part):
    features = Features(Catalog.of(page(2, 2)), True)
    posterior = new_model("adaptive", features).posterior()
    damaged = msgspec.structs.replace(posterior, **{part: getattr(posterior, part) * np.float32("nan")})
    with pytest.raises(FormatError):
        Posterior.restore(damaged.stored(), features.size)
    with pytest.raises(FormatError):
        Posterior.restore(posterior.stored(), features.size + 1)
