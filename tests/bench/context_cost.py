"""What context keys cost the model and a decision: python -m tests.bench.context_cost [KEYS ...]

The page has slots of 3, 4, 4 and 4 variants. Its keys are numbers of 16 ranges, texts of 40 values and lists of 3 in
turn, and the first three matter. Times are CPU times.
"""

import sys
import time

import msgspec
import numpy as np
from scipy.special import ndtr

from stream import Policy
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.features import Features
from stream.experiment.readings import number_readings
from stream.model.adaptive import Adaptive
from stream.records.snapshot import Origin, Snapshot
from stream.records.trials import Trials
from stream.simulate.worlds import page
from tests.bench.regret import table

_SETTLED, _WAITING, _DECISIONS = 81_920, 4_000, 10_000
_EDGES = {"number": number_readings(range(1, 16)).tolist(), "text": range(1, 40)}


def page_with(keys):
    context = {f"key{k}": ["number", "text", ["a", "b", "c"]][k % 3] for k in range(keys)}
    experiment = msgspec.structs.replace(page(3, 4, 4, 4), context=context)
    catalog = Catalog.of(experiment)
    return experiment, catalog.with_bins(Column.with_bins(c.name, c.kind, _EDGES[c.kind]) for c in catalog.bins)


def random_trials(features, count):
    rng = np.random.default_rng(0)
    codes = 1 + rng.integers(features.catalog.sizes, size=(count, len(features.catalog.columns)), dtype=np.uint16)
    _, a, b, _ = features.terms.T
    weights = rng.normal(0, 0.04, features.size) * (np.maximum(a, b) < 7)[features.term_of]
    converted = rng.random(count) < ndtr(weights[features.active(codes)].sum(axis=1) - 1.7)
    return Trials.counted(np.zeros(count, np.int64), codes, np.ones(count, np.int64), converted)


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def costs(keys):
    experiment, catalog = page_with(keys)
    features = Features(catalog, True)
    model, trials = Adaptive(features), random_trials(features, _SETTLED + _WAITING)
    _, learning = timed(model.learn, trials)
    posterior, publishing = timed(model.posterior)
    origin = Origin(name=experiment.name, sequence=1)
    snapshot = Snapshot(origin=origin, experiment=experiment, catalog=catalog, posterior=posterior)
    _, deciding = timed(Policy(snapshot).choose, np.arange(_DECISIONS, dtype=np.uint64), trials.codes[:_DECISIONS])
    return [
        str(keys),
        f"{features.size:,}",
        f"{round(len(trials) / learning, -3):,.0f}",
        f"{publishing * 1e3:.0f} ms",
        f"{len(snapshot.to_bytes()) / 1e3:.0f} kB",
        f"{len(msgspec.msgpack.encode(model.state())) / 1e6:.1f} MB",
        f"{deciding / _DECISIONS * 1e6:.1f} µs",
    ]


if __name__ == "__main__":
    costs(1)  # loads the kernels
    heads = ["Keys", "Weights", "Settled trials a second", "A posterior", "Snapshot", "State", "A draw and search"]
    table(heads, [costs(int(keys)) for keys in sys.argv[1:] or (2, 10, 30, 64)])
