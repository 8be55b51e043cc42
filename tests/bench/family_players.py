"""The policies that the family benchmark runs beside the product."""

import numpy as np
from scipy.stats import norm

from stream.decide.policy import Policy
from stream.experiment.catalog import Catalog
from stream.model.adaptive import Adaptive
from stream.model.learned_priors import LearnedPriors
from stream.records.snapshot import Origin, Snapshot
from stream.records.trials import Trials
from tests.bench.family_pages import SPARSE_SHARE

_NO_EFFECT = 1e-8  # a variance


class ModelAlone:
    """A model that is handed each batch's outcomes with no join, which saves time where conversions have no delay."""

    def __init__(self, experiment, rng, model):
        self._experiment, self._catalog, self._rng, self._model = experiment, Catalog.of(experiment), rng, model

    def choose(self, contexts):
        experiment, catalog = self._experiment, self._catalog
        origin, posterior = Origin(name=experiment.name, sequence=0), self._model.posterior()
        policy = Policy(Snapshot(origin=origin, experiment=experiment, catalog=catalog, posterior=posterior))
        return policy.choose(self._rng.integers(2**64, size=len(contexts), dtype=np.uint64), contexts)

    def learn(self, visits):
        count = len(visits.converted)
        codes = np.resize(visits.shown, (count, visits.shown.shape[1]))
        self._model.learn(Trials.counted(visits.time_ms, codes, np.ones(count, np.int64), visits.converted))


class TruePriors(LearnedPriors):
    """Told which terms matter, the size of each one's effects, and the share of its weights that have one."""

    def __init__(self, page):
        features, rate = page.world.features, page.world.random_rate
        super().__init__(features)
        probits_in_a_logit = rate * (1 - rate) / norm.pdf(norm.ppf(rate))
        self._variance = (page.sd[features.term_of] * probits_in_a_logit) ** 2
        sizes = np.bincount(features.term_of)[features.term_of]
        self._chance = SPARSE_SHARE + (1 - SPARSE_SHARE) ** sizes / sizes if page.sparse else 1.0

    def _given(self, information, shift):
        left = 1 / (1 + information * self._variance)
        effect = self._chance * left
        none = (1 - self._chance) * np.exp(-(shift**2) * self._variance * left / 2) / np.sqrt(left)
        return self._variance * effect / (effect + none) + _NO_EFFECT


def told_the_priors(page):
    return lambda world, rng: ModelAlone(world.experiment, rng, Adaptive(world.features, TruePriors(page)))
