"""Large tables and wide pages are fitted in bounded pieces."""

import tracemalloc

import numpy as np
import pytest

from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.model import evidence, pieces
from stream.model.presets import new_model
from stream.records.trials import Trials
from stream.simulate.worlds import Effects, World, page
from tests.support.outcomes import GivenEarly, single_trials

presets = pytest.mark.parametrize("preset", ["paper", "adaptive"])
WIDEST = Features(Catalog.of(page(*[2] * 64)), True)


def table(world, rows):
    """Five periods with base rates of their own."""
    rng = np.random.default_rng(0)
    codes, period = world.layouts[rng.integers(len(world.layouts), size=rows)], -rng.integers(1, 6, rows)
    return Trials.counted(period, codes, np.full(rows, 50), rng.binomial(50, world.rates(codes, 0.1 * period)))


def folded(preset, world, parts):
    model = new_model(preset, world.features)
    for part in parts:
        model.fold(part)
    return model


@presets
@pytest.mark.parametrize("shape", [(6, 6, 6, 4), (12, 12, 12)], ids=["joint", "independent"])
def test_pieces_find_the_effects_about_as_well_as_one_fit(preset, shape, monkeypatch):
    world = World.drawn(page(*shape), Effects(0.1, 0.1, 0.05), 0)
    trials, active = table(world, 20_000), world.features.active(world.layouts)

    def error(model):
        return np.std(model.posterior().mean[active].sum(axis=1) - world.scores(world.layouts))

    whole = folded(preset, world, [trials])
    monkeypatch.setattr(pieces, "_MOST_ROWS", 600)
    parts = list(pieces.pieces(world.features, trials))
    assert len(parts) > 5 and max(map(len, parts)) <= 600
    assert sum(part.impressions.sum() for part in parts) == trials.impressions.sum()
    cut = folded(preset, world, parts)
    assert error(cut) < 1.2 * error(whole) < 0.05
    assert cut.state() == folded(preset, world, [trials[::-1]]).state()
    assert cut.unconverged == 0


@pytest.mark.parametrize("work", ["fold", "learn", "early"])
def test_memory_is_bounded_on_the_widest_page(work):
    rng, model = np.random.default_rng(0), new_model("adaptive", WIDEST)
    rows = {"fold": 15_000, "learn": 9_000, "early": 100_000}[work]
    trials = single_trials(rng.integers(1, 3, (rows, 64), np.uint16), rng.random(rows) < 0.1, np.zeros(rows, int))
    model._regression.periods = 1_000  # as late in an experiment, when steps are longest
    tracemalloc.start()
    if work != "early":
        getattr(model, work)(trials)
    posterior = model.posterior(GivenEarly(trials) if work == "early" else None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 125e6
    assert posterior.rates(WIDEST.active(trials.codes[:100])).mean() == pytest.approx(0.1, abs=0.02)


@presets
def test_a_fit_that_stops_at_the_step_limit_is_counted(preset, monkeypatch):
    world = World.drawn(page(3, 3), Effects(0.1, 0.3), 0)
    monkeypatch.setattr(evidence, "_MOST_STEPS", 1)
    assert folded(preset, world, [table(world, 100)]).unconverged == 1
