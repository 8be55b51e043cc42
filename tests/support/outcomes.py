"""Outcomes of uniformly random layouts, for testing models without a learner."""

import numpy as np

from stream.model.presets import new_model
from stream.records.trials import Trials


def outcomes(world, count, seed=0, shift=0.0):
    """The arguments of `single_trials`."""
    rng = np.random.default_rng(seed)
    codes = world.layouts[rng.integers(len(world.layouts), size=count)] + world.contexts[world.arrivals(rng, count)]
    return codes, rng.random(count) < world.rates(codes, shift), np.arange(count)


def single_trials(codes, converted, time_ms):
    return Trials.counted(time_ms, codes, np.ones(len(codes), np.int64), converted)


class GivenEarly:
    """Open trials whose weights are given, in place of those that a delay model would find."""

    def __init__(self, rows):
        self.rows = rows

    def cells(self, signal=None):
        return self.rows if signal is None else self.rows.of_metric(signal)

    def trials(self):
        return iter([self.rows])


def trained(preset, world, codes, converted, time_ms):
    model = new_model(preset, world.features)
    model.learn(single_trials(codes, converted, time_ms))
    return model


def errors_in_se(model, world, trials):
    """Each layout's error, in standard errors of a plain average of this many trials."""
    rates = world.rates(world.layouts)
    found = model.posterior().rates(world.features.active(world.layouts))
    return np.abs(found - rates) / np.sqrt(rates * (1 - rates) / trials)
