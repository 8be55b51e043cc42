"""What each kind of goal costs the model alone, in CPU time: python -m tests.bench.model_speed"""

import msgspec
import numpy as np

from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.goal import Goal
from stream.model.presets import new_model
from stream.simulate.worlds import page
from tests.bench.context_cost import random_trials, timed
from tests.bench.regret import table

_TRIALS = 200_000
_PAGES = [page(2, 3, 2, 2, 2), page(8, 8, 8, devices=2), page(100, 100, 100)]
_GOALS = {"Rate": Goal(), "Value": Goal(value=True), "One signal": Goal("purchase", signals=("cart",))}


def costs(experiment, goal):
    features, rng = Features(Catalog.of(msgspec.structs.replace(experiment, goal=goal)), True), np.random.default_rng(1)
    trials = random_trials(features, _TRIALS)
    converted, ones = trials.conversions > 0, np.ones(_TRIALS, np.uint32)
    if goal.value:
        trials = msgspec.structs.replace(trials, value=rng.lognormal(4, 1, _TRIALS) * converted)
    if goal.signals:
        trials = msgspec.structs.replace(
            trials, metrics=ones * (converted | (rng.random(_TRIALS) < 0.1)), observed=ones
        )
    model = new_model("adaptive", features, goal)
    _, learning = timed(model.learn, trials)
    publishing = min(timed(model.posterior)[1] for _ in range(3))
    return f"{float(f'{_TRIALS / learning:.2g}'):,.0f}; {publishing * 1e3:.0f} ms"


if __name__ == "__main__":
    for goal in _GOALS.values():
        costs(_PAGES[0], goal)  # loads the kernels
    rows = [
        [f"{Features(Catalog.of(each), True).size:,}", *(costs(each, goal) for goal in _GOALS.values())]
        for each in _PAGES
    ]
    table(["Weights", *_GOALS], rows)
