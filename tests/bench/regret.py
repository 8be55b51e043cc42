"""The full regret comparison: python -m tests.bench.regret [--upworthy CSV] [--plots FOLDER]

Needs the `peers` extra. Defaults were tuned on seeds below 10,000 only. Finished runs are kept in `--cache`, so an
interrupted comparison goes on; delete that folder after changing the model.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits
from xxhash import xxh3_64_hexdigest

from stream.simulate import plots
from stream.simulate.comparison import over_time
from stream.simulate.run import Average, Losses, Traffic, play
from tests.bench import regret_worlds as worlds
from tests.bench.regret_peers import PEERS
from tests.bench.regret_worlds import ENTRANTS, OTHER_WORLDS, WORLDS, world

FIRST_SEED = 10_000
ENDS = (100_000, 1_000_000)
LONG = Traffic(ENDS[1], stops=ENDS)
MAIN = ("adaptive", "paper", "per slot")


class Bench:
    def __init__(self, seeds, cache):
        self.seeds, self.cache, self.headlines = range(FIRST_SEED, FIRST_SEED + seeds), cache, []

    def run(self, key, compute):
        if self.cache is None:
            return compute()
        path = self.cache / f"{xxh3_64_hexdigest(repr(key).encode())}.npy"
        if not path.exists():
            np.save(path, compute())
        return Losses(*np.load(path))

    def runs(self, name, policy, traffic=LONG, label="", seeds=None, entrant=None):
        """`traffic` may depend on the seed. `label` must tell it from any other used with this world."""
        print(name, policy, label, file=sys.stderr, flush=True)

        def one(seed):
            given = traffic if isinstance(traffic, Traffic) else traffic(seed)
            return play(entrant or ENTRANTS[policy], world(name, seed), given, seed)

        return [self.run((name, policy, label, seed), lambda seed=seed: one(seed)) for seed in seeds or self.seeds]

    def headline(self, measure, estimate):
        self.headlines.append([measure, estimate])


def regrets(runs, start=0, end=None):
    return np.array([losses.regret(start, end) for losses in runs])


def ratio(ours, theirs):
    """The geometric mean over rows of the ratio of their means. Its error resamples the paired columns."""
    ours, theirs = np.atleast_2d(ours), np.atleast_2d(theirs)
    picks = np.random.default_rng(0).integers(ours.shape[1], size=(2_000, ours.shape[1]))
    resampled = np.exp(np.log(ours[:, picks].mean(axis=2) / theirs[:, picks].mean(axis=2)).mean(axis=0))
    return Average(float(np.exp(np.log(ours.mean(axis=1) / theirs.mean(axis=1)).mean())), float(resampled.std()))


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def against_better(ours, *others):
    return ratio(ours, min(others, key=np.mean))


def cells(bench, names):
    """Regrets by world and visitors, then by policy."""
    runs = {name: {policy: bench.runs(name, policy) for policy in MAIN} for name in names}
    found = {(name, end): [regrets(runs[name][policy], 0, end) for policy in MAIN] for name in names for end in ENDS}
    rows = [[name, f"{end:,}", *map(Average.of, cell), against_better(*cell)] for (name, end), cell in found.items()]
    table(["World", "Visitors", *MAIN, "adaptive ÷ the better"], rows)
    return runs, found


def main_worlds(bench):
    runs, found = cells(bench, WORLDS)
    ours, paper, per_slot = np.array(list(found.values())).transpose(1, 0, 2)
    bench.headline("Against the paper preset, geometric mean over cells", ratio(ours, paper))
    bench.headline("Against one bandit per slot, likewise", ratio(ours, per_slot))
    name, end = max(found, key=lambda cell: against_better(*found[cell]).mean)
    bench.headline(f"Worst cell ({name}, {end:,}) against the better of those", against_better(*found[name, end]))
    return runs


def upworthy(bench, path):
    found = np.zeros((len(MAIN), len(bench.seeds)))
    tests = list(worlds.upworthy(path))
    for number, (test, impressions) in enumerate(tests):
        for row, column in np.ndindex(found.shape):
            seed, entrant = bench.seeds[column] * 100 + number, ENTRANTS[MAIN[row]]
            losses = bench.run((path.name, MAIN[row], seed), lambda: play(entrant, test, Traffic(impressions), seed))  # noqa: B023
            found[row, column] += losses.lost[-1]
    found /= sum(impressions * (test.best_rate - test.random_rate) for test, impressions in tests)
    table(["", *MAIN], [[f"{len(tests)} Upworthy tests, pooled", *map(Average.of, found)]])
    bench.headline("Upworthy tests pooled, against the better of those", against_better(*found))


def peers(bench):
    """Each peer's setting is chosen for each world on the first third of these very seeds, which favours it."""
    names, rows, short = ("shop", "grid"), [], Traffic(ENDS[0])
    ours = [regrets(bench.runs(name, "adaptive"), 0, ENDS[0]) for name in names]
    pilot = bench.seeds[: max(1, len(bench.seeds) // 3)]
    for peer, settings in PEERS.items():
        theirs = []
        for name, own in zip(names, ours, strict=True):
            tried = {
                text: regrets(bench.runs(name, text, short, peer, pilot, e)).mean() for text, e in settings.items()
            }
            best = min(tried, key=tried.get)
            theirs.append(regrets(bench.runs(name, best, short, peer, entrant=settings[best])))
            rows.append([peer, name, f"`{best}`", Average.of(theirs[-1]), ratio(own, theirs[-1])])
        bench.headline(f"Against {peer}, shop and grid at 100,000", ratio(ours, theirs))
    table(["Peer", "World", "Best setting", "Regret", "adaptive ÷ peer"], rows)


def lock_in(bench):
    traffic, rows = Traffic(2_000_000, stops=(1_900_000,)), []
    for policy, repeats in (("adaptive", 4), ("paper", 1), ("per slot", 1)):
        seeds = range(FIRST_SEED, FIRST_SEED + repeats * len(bench.seeds))
        stuck = regrets(bench.runs("shop", policy, traffic, "2M", seeds), 1_900_000) > 0.1
        rows.append([policy, f"{stuck.sum()} of {len(stuck)}"])
        if policy == "adaptive":
            bench.headline("Share of runs on shop still losing over 10% at 2,000,000", Average.of(stuck))
    table(["Policy", "Runs losing over 10% from 1,900,000 to 2,000,000"], rows)


def delays(bench):
    rows = []
    for label, traffic in (
        ("mean delay 4 h", worlds.delayed(4)),
        ("variants convert in 1 h and 8 h", worlds.delayed(1, 8)),
        ("half in 3 min, a tenth over 4 h", worlds.heavy_tailed()),
    ):
        ours, paper = (regrets(bench.runs("slow shop", policy, traffic, label)) for policy in MAIN[:2])
        rows.append([label, Average.of(ours), Average.of(paper), ratio(ours, paper)])
        bench.headline(f"24-hour window against the paper preset, {label}", ratio(ours, paper))
    table(["Delays", "adaptive", "paper", "Ratio"], rows)


def change(bench):
    rows, runs = [], {}
    for name in ("shop", "grid"):

        def traffic(seed, name=name):
            return Traffic(1_000_000, change=(500_000, world(name, seed + FIRST_SEED)))

        runs[name] = {policy: bench.runs(name, policy, traffic, "change") for policy in MAIN}
        after = [Average.of(regrets(runs[name][policy], 500_000)) for policy in MAIN]
        rows.append([f"{name}, the 500,000 after a change", *after])
        bench.headline(f"Regret over the 500,000 after the winner changes, {name}", after[0])
    shifting = LONG._replace(growth=0.01, shift=worlds.nights_and_a_sale)
    found = [Average.of(regrets(bench.runs("shop", policy, shifting, "shifts"))) for policy in MAIN]
    table(["", *MAIN], [*rows, ["shop, 1,000,000 with nights and a sale", *found]])
    return runs["shop"]


def context(bench):
    rows = []
    for name in ("own effects by device", "half-shared effects", "device is irrelevant"):
        runs = [bench.runs(name, policy) for policy in ("adaptive", "no context")]
        for end in ENDS:
            ours, blind = (regrets(policy, 0, end) for policy in runs)
            rows.append([name, f"{end:,}", Average.of(ours), Average.of(blind), ratio(ours, blind)])
            if name != "device is irrelevant":
                bench.headline(f"Against no context: {name}, {end:,}", ratio(ours, blind))
    table(["World", "Visitors", "adaptive", "without context", "Ratio"], rows)


def plot(panels, path):
    figure = Figure((12, 6), layout="constrained")
    for axes, (name, runs) in zip(figure.subplots(2, 4, sharey=True).flat, panels.items(), strict=True):
        plots.draw(axes, over_time(runs), "visitors", "regret in each batch", log=True).set_title(name)
        axes.locator_params(axis="x", nbins=2)
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    plots.save(figure, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--upworthy", type=Path, help="a CSV of the archive's headline × image tests")
    parser.add_argument("--cache", type=Path, help="an existing folder for finished runs")
    parser.add_argument("--plots", type=Path, help="an existing folder for the plot")
    given = parser.parse_args()
    bench = Bench(given.seeds, given.cache)
    panels = main_worlds(bench)
    if given.upworthy:
        upworthy(bench, given.upworthy)
    delays(bench)
    panels["shop, with a change"] = change(bench)
    context(bench)
    peers(bench)
    lock_in(bench)
    table(["Measure", "Measured"], bench.headlines)
    if given.plots:
        plot(panels, given.plots / "regret-worlds.png")
    cells(bench, OTHER_WORLDS)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
