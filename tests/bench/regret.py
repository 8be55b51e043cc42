"""Regret on fixed pages: python -m tests.bench.regret [PART ...] [--seeds N] [--first-seed N] [--cache FOLDER]

`peers` needs the extra of that name. `--cache` keeps the runs of peers and baselines, and never the product's.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from xxhash import xxh3_64_hexdigest

from stream.simulate.run import Average, Losses, Traffic, play
from tests.bench import regret_worlds as worlds
from tests.bench.regret_peers import PEERS
from tests.bench.regret_worlds import ENTRANTS, world

FIRST_SEED = 10_000  # defaults are tuned on seeds below this only
SHORT = Traffic(100_000)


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


def played(entrant, name, traffic, seeds):
    return [play(entrant, world(name, seed), traffic, seed) for seed in seeds]


def cached_regrets(cache, label, entrant, name, seeds):
    print(name, label, file=sys.stderr, flush=True)

    def run(seed):
        path = cache and cache / f"{xxh3_64_hexdigest(f'{label} {name} {seed}'.encode())}.npy"
        if path and path.exists():
            return Losses(*np.load(path))
        losses = play(entrant, world(name, seed), SHORT, seed)
        if path:
            np.save(path, losses)
        return losses

    return regrets(map(run, seeds))


def at_best_setting(cache, settings, name, seeds):
    """The best two on the first third of the seeds get all of them, and the better counts. That favours the peer."""
    pilot = seeds[: max(1, len(seeds) // 3)]
    ranked = sorted(settings, key=lambda text: cached_regrets(cache, text, settings[text], name, pilot).mean())
    finalists = {text: cached_regrets(cache, text, settings[text], name, seeds) for text in ranked[:2]}
    return min(finalists.items(), key=lambda finalist: finalist[1].mean())


def peers(seeds, cache):
    names, rivals = ("shop", "grid", "tangled"), PEERS | {"Per slot": {"per slot": ENTRANTS["per slot"]}}
    found = {rival: [at_best_setting(cache, rivals[rival], name, seeds) for name in names] for rival in rivals}
    table(["Best setting", *names], [[rival, *(best for best, _ in found[rival])] for rival in PEERS])
    ours = [regrets(played(ENTRANTS["adaptive"], name, SHORT, seeds)) for name in names]
    rows = [["adaptive", *map(Average.of, ours), ""]]
    for rival, cells in found.items():
        theirs = [scores for _, scores in cells]
        rows.append([rival, *map(Average.of, theirs), ratio(ours, theirs)])
    table(["Policy", *names, "adaptive ÷ it"], rows)


def conditions(seeds, cache):
    """Each row sets the default beside the policy that lacks what the condition calls for."""
    sale = SHORT._replace(visitors=250_000, shift=worlds.nights_and_a_sale)
    cases = {
        "Conversions take 4 hours": ("slow shop", worlds.delayed(4), "paper"),
        "Two variants' take 1 and 8 hours": ("slow shop", worlds.delayed(1, 8), "paper"),
        "Nights and a sale": ("shop", sale, "per slot"),
        "Each device has effects of its own": ("own effects by device", SHORT, "no context"),
    }
    rows = []
    for case, (name, traffic, rival) in cases.items():
        ours, theirs = (regrets(played(ENTRANTS[policy], name, traffic, seeds)) for policy in ("adaptive", rival))
        rows.append([case, Average.of(ours), rival, Average.of(theirs), ratio(ours, theirs)])
    ours, theirs = (regrets(map(partial(with_a_change, policy), seeds), 500_000) for policy in ("adaptive", "per slot"))
    rows.append(["The 500,000 after a change", Average.of(ours), "per slot", Average.of(theirs), ratio(ours, theirs)])
    table(["Condition", "adaptive", "Beside", "Its regret", "Ratio"], rows)


def with_a_change(policy, seed):
    traffic = Traffic(1_000_000, change=(500_000, world("shop", seed + 10**6)))
    return play(ENTRANTS[policy], world("shop", seed), traffic, seed)


def lock_in(seeds, cache):
    traffic, rows = Traffic(2_000_000, stops=(1_900_000,)), []
    for policy in ("adaptive", "per slot"):
        stuck = regrets(played(ENTRANTS[policy], "shop", traffic, seeds), 1_900_000) > 0.1
        rows.append([policy, f"{stuck.sum()} of {len(stuck)}"])
    table(["Policy", "Runs with a regret above 0.1 from 1,900,000 to 2,000,000"], rows)


PARTS = {"peers": peers, "conditions": conditions, "lock-in": lock_in}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--cache", type=Path, help="an existing folder")
    given = parser.parse_args()
    for part in given.parts:
        PARTS[part](range(given.first_seed, given.first_seed + given.seeds), given.cache)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
