"""Classification sets played as bandits, by the product and by its peers at their best settings.

    python -m tests.bench.context --cache peers.json mushroom.csv:type adult.csv:income-per-year shuttle.csv:Class

The peers' search takes most of the time, so their results are kept in the cache file. docs/context.md says
where the sets come from.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np

from stream import Experiment, Learner, Policy
from tests.bench.context_peers import PEERS, best_setting
from tests.bench.context_sets import DataSet, loss

_FIRST_SHUFFLE = 101  # earlier ones were used for tuning, ours and the peers'
_WINDOW_MS = 60_000


class Product:
    """Default settings, raw values, and events as JSON. Each batch settles before the next is decided."""

    def __init__(self, data, rng):
        context = {key: "number" if key in data.numbers else "text" for key in data.table}
        slots = {"class": [str(k) for k in range(data.classes)]}
        self.name, self.now_ms = f"set-{rng.integers(10**9)}", 1_800_000_000_000
        self.learner = Learner(
            Experiment.from_dict({"name": self.name, "window": "1m", "slots": slots, "context": context})
        )
        self.contexts = data.table.replace(np.nan, None).to_dict("records")

    def choose(self, rows):
        policy = Policy(self.learner.snapshot())
        decisions = policy.decide_many(rows.tolist(), [self.contexts[row] for row in rows])
        return np.array([int(decision.layout["class"]) for decision in decisions])

    def learn(self, rows, shown, converted):
        impressions = [
            {"id": row, "experiment": self.name, "layout": {"class": str(k)}, "context": self.contexts[row]}
            for row, k in zip(rows.tolist(), shown, strict=True)
        ]
        self.learner.add(self._records(impressions), self._records({"impression": r} for r in rows[converted].tolist()))
        self.now_ms += 3 * _WINDOW_MS
        self.learner.advance(self.now_ms)

    def _records(self, events):
        return [json.dumps(event | {"time": self.now_ms}).encode() for event in events]


def supervised_loss(data):
    """Of gradient-boosted trees that are told every class, on rows that they were not trained on."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import KFold, cross_val_score

    trees = HistGradientBoostingClassifier(l2_regularization=1.0, early_stopping=False, random_state=0)
    folds = KFold(3, shuffle=True, random_state=0)
    return 1 - cross_val_score(trees, data.matrix(), data.labels, cv=folds).mean()


def baselines(data, shuffles, cache):
    """Each peer's best setting and its loss on each shuffle, and the supervised loss."""
    everything = json.loads(cache.read_text()) if cache.exists() else {}
    known = everything.setdefault(data.name, {})
    for name, peer in PEERS.items():
        if name not in known:
            setting, tried = best_setting(data, peer)
            known[name] = {"setting": setting, "tried": tried, "losses": {}}
        losses = known[name]["losses"]
        for shuffle in shuffles:
            if str(shuffle) not in losses:
                losses[str(shuffle)] = loss(data, partial(peer, setting=known[name]["setting"]), shuffle)
    if "supervised" not in known:
        known["supervised"] = supervised_loss(data)
    cache.write_text(json.dumps(everything, indent=1))
    return known


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", type=DataSet, metavar="CSV:LABEL")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--shuffles", type=int, default=3)
    arguments = parser.parse_args()
    shuffles, ratios = range(_FIRST_SHUFFLE, _FIRST_SHUFFLE + arguments.shuffles), {name: [] for name in PEERS}
    for data in arguments.sets:
        known = baselines(data, shuffles, arguments.cache)
        ours = [loss(data, Product, shuffle) for shuffle in shuffles]
        print(f"{data.name}: loss {np.mean(ours):.4f} {np.round(ours, 4)}; supervised {known['supervised']:.4f}")
        for name in PEERS:
            peer = known[name]
            theirs = np.mean([peer["losses"][str(shuffle)] for shuffle in shuffles])
            ratios[name].append(np.mean(ours) / theirs)
            print(f"  {name}: {theirs:.4f}, ratio {ratios[name][-1]:.2f}; best of {peer['tried']}: {peer['setting']}")
    for name, each in ratios.items():
        print(f"Against {name}: geometric mean {np.exp(np.log(each).mean()):.2f}")


if __name__ == "__main__":
    main()
