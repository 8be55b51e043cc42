"""How often a report on value claims a false winner, and how often its intervals cover: `python -m ... [RUNS]`."""

import sys
from typing import NamedTuple

import numpy as np

from stream import Learner, Policy
from stream.experiment.arm import Arm
from stream.records.trials import PERIOD_MS, Trials
from tests.support.orders import amounts, report_on, shop
from tests.support.tables import DAY_MS, START_MS, every_cell

SLOTS = {"a": ["0", "1", "2"], "b": ["0", "1"], "c": ["0", "1"]}
PAGE = shop(SLOTS, holdout={"share": 0.1, "layout": dict.fromkeys(SLOTS, "0")})
CELLS = every_cell(PAGE)
NEAR_ZERO = 0.3  # a share of a smaller average value means little, and the report does not claim to give it
PER_DAY, LOOKS = 4_000, (2, 4, 7, 10, 14)


class Case(NamedTuple):
    sigma: float = 1.0  # of log amounts
    rarer: float = 1.0  # each variant of slot a converts this many times less than the one before, with larger orders
    cost: float = 0.0  # of each order, as a share of the usual amount
    sums: bool = False  # the report sees only daily sums


CASES = {
    "Log-normal": Case(),
    "Heavy tail": Case(sigma=2.0),
    "Rare large orders": Case(rarer=3.0),
    "Negative margins": Case(cost=0.8),
    "Daily sums": Case(sigma=1.5, rarer=1.5, sums=True),
}


def looks(case, seed, effect_sd):
    """Yields each look's report, with every layout's true value for each trial. A sale doubles days 6 to 8."""
    rng = np.random.default_rng(seed)

    def effects(sd):
        return np.exp(sum(rng.normal(0, sd, 3)[codes - 1] for codes in CELLS.T))

    rarity = case.rarer ** (CELLS[:, 0] - 1.0)
    rates, means = 0.05 * effects(effect_sd) / rarity, 50 * effects(effect_sd) * rarity
    learner, parts, sale = Learner(PAGE), [], np.where(np.isin(np.arange(LOOKS[-1]), (5, 6, 7)), 2, 1)
    for day in range(LOOKS[-1]):
        policy, seeds = Policy(learner.snapshot()), rng.integers(2**64, size=PER_DAY, dtype=np.uint64)
        codes = policy.choose(seeds, np.zeros((PER_DAY, len(SLOTS)), np.uint16))
        cell = np.ravel_multi_index(tuple(codes.T - 1), (3, 2, 2))
        converted = (rng.random(PER_DAY) < rates[cell] * sale[day]).astype(np.int64)
        value = converted * (means[cell] * amounts(rng, PER_DAY, case.sigma) - 50 * case.cost)
        time_ms = START_MS + day * DAY_MS + rng.integers(1 if case.sums else 24, size=PER_DAY) * PERIOD_MS
        arm = np.where(policy.held_out(seeds), Arm.HOLDOUT, Arm.BANDIT)
        trials = Trials(time_ms, arm, codes, np.ones(PER_DAY, np.int64), converted * (value > 0), value=value)
        learner.warm_start(trials)
        parts.append(trials.summed() if case.sums else trials)
        if day + 1 in LOOKS:
            yield report_on(PAGE, Trials.concatenated(parts)), rates * (means - 50 * case.cost) * sale[: day + 1].mean()


def with_no_differences(case, seed):
    reports = [report for report, _ in looks(case, seed, 0.0)]
    gains = [report.holdout.gain for report in reports if report.holdout.gain]
    return {
        "No differences: a winner at any look": any(report.winner for report in reports),
        "No differences: the holdout's gain covers 0 at every look": all(gain.low <= 0 <= gain.high for gain in gains),
    }


def with_differences(case, seed):
    """Judged at the last look."""
    *_, (report, truth) = looks(case, seed, 0.15)
    best = truth[np.ravel_multi_index([int(name) for name in report.best.values()], (3, 2, 2))]
    averages = [
        (truth[codes == code].mean() - truth.mean()) / abs(truth.mean())
        for codes in CELLS.T
        for code in np.unique(codes)
    ]

    def covers(estimate, value):
        return estimate.low - 1e-9 <= value <= estimate.high + 1e-9

    effects = np.mean([covers(each.effect, true) for each, true in zip(report.variants, averages, strict=True)])
    return {
        "Best value covered": covers(report.best_value, best),
        "Gain over the control covered": covers(report.gain_over_control, best - truth[0]),
        "Variant effects covered": effects if abs(truth.mean()) > NEAR_ZERO else np.nan,
        "A winner by day 14": report.winner,
    }


def main(runs=100, first_seed=1_000):
    found = {
        name: [
            with_no_differences(case, seed) | with_differences(case, seed)
            for seed in range(first_seed, first_seed + runs)
        ]
        for name, case in CASES.items()
    }
    print(f"| | {' | '.join(found)} |\n" + "|---" * (len(found) + 1) + "|")
    for measure in found["Log-normal"][0]:
        shares = (f"{np.nanmean([run[measure] for run in own]):.0%}" for own in found.values())
        print(f"| {measure} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
