"""Holds reports against the truth, on traffic that the bandit allocated.

python -m tests.bench.report_calibration [part of a case's name ...] [--runs N] [--first-seed N] [--results FILE]

Each run is appended to the results file, and one that is there already is not made again. Delete the file after a
change to the product.
"""

import argparse
import itertools
import json
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from stream.analysis.analysis import since_last_change
from stream.analysis.fits import Fits
from stream.analysis.stopping import CONVINCING_BAYES_FACTOR
from stream.analysis.tallies import Tallies
from stream.experiment.file import Experiment
from stream.experiment.goal import Goal
from stream.simulate.worlds import Effects, page
from tests.bench.regret import table
from tests.support.bandit_days import BanditDays, Scene

DAYS, LOOKS = 14, (3, 7, 10, 14)
SIZES = 1, 2, 1, 3  # successive runs have effects this many times the case's, so that many reach a verdict
SHOP = page(2, 3, 2, 2, 2)


class Case(NamedTuple):
    scene: Scene = Scene()
    page: Experiment = SHOP
    effects: Effects = Effects()

    def traffic(self, seed, size):
        scaled = {name: size * getattr(self.effects, name) for name in ("variant", "pair", "variant_context")}
        return BanditDays(self.page, self.effects._replace(**scaled), self.scene._replace(snapshot_hours=12), seed)


CASES = {
    "Steady": Case(),
    "Moving base rate": Case(Scene(moving=True)),
    "Heavy repeat visitors": Case(Scene(loyal_share=0.3)),
    "Both": Case(Scene(moving=True, loyal_share=0.3)),
    "Extreme repeat visitors": Case(Scene(loyal_share=0.5, loyal_sd=1.0)),
    "Tokens, like visitors": Case(Scene(loyal_share=0.3, tokens=True)),
    "Tokens, keener visitors": Case(Scene(loyal_share=0.3, loyal_lift=0.3, tokens=True)),
    "Heavy-tailed values": Case(Scene(variation=3.0), replace(page(3, 2, 2), goal=Goal(value=True)), Effects(0.3)),
    "Ten context keys": Case(
        page=replace(page(3, 2), context={f"key{k}": ["a", "b", "c"] for k in range(10)}),
        effects=Effects(0.1, context=0.08, variant_context=0.06),
    ),
    "A few large effects": Case(Scene(large_effects=3), page(40, 2), Effects(variant=0.01, pair=0)),
    "Change of winner": Case(Scene(change_day=DAYS - 5), effects=Effects(variant=0.1)),
}


def covers(estimate, truth):
    return estimate is None or estimate.low - 1e-6 <= truth <= estimate.high + 1e-6


class Truth:
    """What a report's figures should have been. Comparisons are held against the effects of today."""

    def __init__(self, traffic, report):
        self.report, self.catalog = report, traffic.learner.catalog
        slots = traffic.experiment.slots
        self.names = [dict(zip(slots, names, strict=True)) for names in itertools.product(*slots.values())]
        since_ms = datetime.fromisoformat(report.change.since).timestamp() * 1000 if report.change else 0
        layouts = np.array([self.catalog.encode(layout) for layout in self.names])
        self.contexts, self.by_context = traffic.true_rewards(layouts, since_ms)
        self.past = traffic.true_past_reward(self.catalog.encode(report.best), since_ms)
        self.rewards = self.by_context.mean(axis=0)
        self.own, self.best = self.of(report.best), self.by_context.max(axis=1).mean()

    def of(self, layout):
        return self.rewards[self.names.index(layout)]

    def of_plan(self):
        served = np.zeros(len(self.contexts))
        for rule in reversed(self.report.context_plan.rules):
            wanted = self.catalog.encode(rule.layout, rule.context) - self.catalog.encode(rule.layout)
            rows = ((self.contexts == wanted) | (wanted == 0)).all(axis=1)
            served[rows] = self.by_context[rows, self.names.index(rule.layout)]
        return served.mean()

    def loss(self, reward):
        return 1 - reward / self.best

    def loss_from_following(self):
        report = self.report
        if report.decision == "ship_by_context":
            return self.loss(self.of_plan())
        return self.loss(self.own if report.decision == "ship" else self.of(report.control))

    def coverage(self):
        report, own = self.report, self.own
        means = {
            (each.slot, each.variant): self.rewards[[name[each.slot] == each.variant for name in self.names]].mean()
            for each in report.variants
        }
        swaps = [each for each in report.variants if each.swap]
        return {
            "Best rate or value covered": covers(report.best_value or report.best_rate, self.past),
            "Lift over the median covered": covers(report.lift_over_median, own / np.median(self.rewards) - 1),
            "Variants' effects covered": np.mean(
                [covers(v.effect, means[v.slot, v.variant] / self.rewards.mean() - 1) for v in report.variants]
            ),
            "Largest lift covered": report.largest_lift + 1e-6 >= self.best / self.of(report.control) - 1,
            "Costs of swaps covered": np.mean(
                [covers(v.swap, self.of(report.best | {v.slot: v.variant}) / own - 1) for v in swaps]
            ),
        }


def with_no_differences(case, seed, days=DAYS):
    """Looks every day. A winner needs layouts to differ, so a whole report is made only then, and on the last day."""
    traffic = case._replace(scene=case.scene._replace(large_effects=0, change_day=None)).traffic(seed, 0)
    catalog, reports, changed = traffic.learner.catalog, [], False
    for day in range(1, days + 1):
        tallies = Tallies.of([traffic.live().trials()], len(catalog.columns))
        now, since = since_last_change(Fits.of(traffic.experiment, catalog, tallies))
        changed |= since is not None
        if day == days or now.goal.log_bayes_factor >= np.log(CONVINCING_BAYES_FACTOR):
            reports.append(traffic.report())
    return {
        "A winner, or layouts differ, at any look": any(report.layouts_differ for report in reports),
        "A change, at any look": changed,
        "Best rate or value covered": Truth(traffic, reports[-1]).coverage()["Best rate or value covered"],
    }


def with_differences(case, seed):
    """The first verdict from day 7 on is followed. After a change, the one look is five days later."""
    traffic, looks, at_every_look, loss = case.traffic(seed, SIZES[seed % len(SIZES)]), [], [], None
    for day in LOOKS[-1:] if case.scene.change_day else LOOKS:
        report = traffic.live(day - traffic.days).report()
        truth = Truth(traffic, report)
        over_control = covers(report.lift_over_control, truth.own / truth.of(report.control) - 1)
        at_every_look.append([over_control, covers(report.holdout.lift, traffic.true_lift())])
        looks.append(truth.coverage() | {"Expected loss": report.expected_loss, "True loss": truth.loss(truth.own)})
        if day >= 7 and loss is None and report.decision not in ("keep_going", "fix_data"):
            loss = truth.loss_from_following()
    control, holdout = np.all(at_every_look, axis=0)
    return averaged(looks) | {
        "Lift over the control covered at all looks": control,
        "Lift over the holdout covered at all looks": holdout,
        "A change found": report.change is not None,
        "A verdict": loss is not None,
        "Loss from following the verdict": np.nan if loss is None else loss,
    }


def averaged(rows):
    return {name: np.nanmean([row[name] for row in rows]) for name in rows[0]}


def run(name, seed):
    case = CASES[name]
    found = {"Real differences": with_differences(case, seed)}
    if not case.scene.change_day:  # which would be the steady case again
        found["No real differences"] = with_no_differences(case, seed)
    return {kind: {measure: float(value) for measure, value in row.items()} for kind, row in found.items()}


def print_table(kind, runs):
    found = {name: [each[kind] for each in own] for name, own in runs.items() if kind in own[0]}
    if found:
        rows = [[name, len(own), *map("{:.1%}".format, averaged(own).values())] for name, own in found.items()]
        table([kind, "Runs", *next(iter(found.values()))[0]], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[""])
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=30_000, help="the default played no part in the design")
    parser.add_argument("--results", type=Path)
    given = parser.parse_args()
    lines = given.results.read_text().splitlines() if given.results and given.results.exists() else []
    done = {(name, seed): found for name, seed, found in map(json.loads, lines)}
    names = [name for name in CASES if any(part in name for part in given.cases)]
    seeds = range(given.first_seed, given.first_seed + given.runs)
    for seed, name in itertools.product(seeds, names):
        if (name, seed) not in done:
            done[name, seed] = run(name, seed)
            if given.results:
                with given.results.open("a") as file:
                    print(json.dumps([name, seed, done[name, seed]]), file=file)
    for kind in ("No real differences", "Real differences"):
        print_table(kind, {name: [done[name, seed] for seed in seeds] for name in names})


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
