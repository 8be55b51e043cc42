"""A small seeded version of tests/bench/regret.py, through the real learner and policy. Its bounds are looser."""

import numpy as np
import pytest

from stream.simulate.players import PerLayout, Uniform
from stream.simulate.run import Traffic, play
from tests.bench.regret_worlds import ENTRANTS, delayed, nights_and_a_sale, world

SHORT = Traffic(100_000, growth=0.1)


def regret(policy, name, traffic=SHORT, seeds=6, start=0):
    entrant = ENTRANTS.get(policy, policy)
    return np.mean([play(entrant, world(name, seed), traffic, seed).regret(start) for seed in range(seeds)])


def test_random_layouts_have_a_regret_of_one():
    assert regret(Uniform, "half-shared effects") == pytest.approx(1, abs=0.02)


def test_an_arm_for_each_layout_learns():
    assert regret(PerLayout, "shop", seeds=2) < 0.6


@pytest.mark.parametrize(("name", "most"), [("grid", 0.45), ("five", 0.55), ("wide", 0.55)])
def test_adaptive_loses_far_less_than_the_paper(name, most):
    assert regret("adaptive", name) < most * regret("paper", name)


def test_adaptive_beats_a_bandit_for_each_slot_when_slots_interact():
    assert regret("adaptive", "strong", start=20_000) < 0.5 * regret("per slot", "strong", start=20_000)


@pytest.mark.parametrize("hours", [(4,), (1, 8)])
def test_a_day_long_window_is_not_waited_for(hours):
    traffic = delayed(*hours)._replace(growth=0.05)
    assert regret("adaptive", "slow shop", traffic) < 0.55 * regret("paper", "slow shop", traffic)


def test_context_is_used_when_it_matters():
    late = [regret(policy, "own effects by device", start=50_000) for policy in ("adaptive", "no context")]
    assert late[0] < 0.65 * late[1]


def test_nights_and_a_sale_do_not_stop_it_settling():
    assert regret("adaptive", "shop", Traffic(250_000, shift=nights_and_a_sale), start=150_000) < 0.08


def test_a_new_winner_is_found():
    changes = [Traffic(600_000, growth=0.1, change=(300_000, world("grid", 100 + seed))) for seed in range(4)]
    runs = [play(ENTRANTS["adaptive"], world("grid", seed), traffic, seed) for seed, traffic in enumerate(changes)]
    assert np.mean([losses.regret(500_000) for losses in runs]) < 0.15


def test_a_seed_repeats_its_run():
    first, second = (play(ENTRANTS["adaptive"], world("shop", 0), Traffic(5_000), 0) for _ in range(2))
    assert first.lost.tolist() == second.lost.tolist()
