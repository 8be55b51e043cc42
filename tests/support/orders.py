"""Single trials with amounts, from a known truth, for reports."""

import numpy as np
from msgspec.structs import replace

from stream.analysis.analysis import analyse
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.records.trials import PERIOD_MS, Trials
from tests.support.tables import START_MS

DISCOUNTS = {"discount": ["none", "10%", "20%"], "title": ["plain", "urgent"]}


def shop(slots=DISCOUNTS, **fields):
    control = {slot: names[0] for slot, names in slots.items()}
    usual = {"name": "shop", "window": "1h", "slots": slots, "control": control, "goal": {"value": True}}
    return Experiment.from_dict(usual | fields)


def amounts(rng, count, sigma=1.0):
    """Log-normal, with a mean of 1."""
    return rng.lognormal(-(sigma**2) / 2, sigma, count)


def visits(rng, cells, count, rates, means=50.0, *, sigma=1.0, errors=None, days=10):
    """Uniformly random cells. Each has a rate, a mean amount, and perhaps a rate of the catalog's first metric."""
    cell = rng.integers(len(cells), size=count)

    def own(values):
        return np.broadcast_to(values, len(cells))[cell]

    converted = (rng.random(count) < own(rates)).astype(np.int64)
    time_ms = START_MS + rng.integers(24 * days, size=count) * PERIOD_MS
    trials = Trials.counted(time_ms, cells[cell], np.ones(count, np.int64), converted)
    trials = replace(trials, value=converted * own(means) * amounts(rng, count, sigma))
    if errors is None:
        return trials
    return replace(
        trials, metrics=(rng.random(count) < own(errors)).astype(np.uint32), observed=np.ones(count, np.uint32)
    )


def report_on(experiment, trials, **more):
    return analyse(experiment, Catalog.of(experiment), Trials.merged([trials]), **more)
