"""Other ways to maximise revenue, as players, each with the settings that the comparison searches.

Where a setting depends on the scale of revenue, the peer is told the world's true scale. The product is not.
"""

from functools import partial
from itertools import product

import numpy as np


def moments_by_row(visits):
    """For each row that was shown: its visitors, the sum of their rewards, and the sum of the squares."""
    rows = np.arange(len(visits.values)) % len(visits.shown)
    return np.array([np.bincount(rows, visits.values**power) for power in range(3)], np.float64)


class GrowthBook:
    """`BanditsSimple` from gbstats, with an arm for each layout, reweighted after every batch.

    The defaults here are those that GrowthBook's server passes. `prior_sd` replaces its vague prior by one centred on
    the true mean revenue, with that share of it as its standard deviation.
    """

    def __init__(self, world, rng, floor=0.01, top_two=False, prior_sd=None):
        from gbstats.bayesian.bandits import BanditConfig, BanditsSimple, GaussianPrior, SampleMeanStatistic

        class Bandit(BanditsSimple):
            # A tenth of its usual draws, for speed. The weights are unbiased, so each arm's chance is as it was.
            n_samples = 1_000

        mean = world.random_reward
        prior = GaussianPrior(0, 1e4, True) if prior_sd is None else GaussianPrior(mean, (prior_sd * mean) ** 2, True)
        self.config = partial(BanditConfig, prior_distribution=prior, top_two=top_two, min_variation_weight=floor)
        self.bandit, self.statistic = Bandit, SampleMeanStatistic
        self.rng, self.layouts = rng, world.layouts
        self.weights = [1 / len(self.layouts)] * len(self.layouts)
        self.moments = np.zeros((3, len(self.layouts)))

    def choose(self, contexts):
        self.arms = self.rng.choice(len(self.layouts), len(contexts), p=self.weights)
        return self.layouts[self.arms]

    def learn(self, visits):
        self.moments += [np.bincount(self.arms, moment, len(self.layouts)) for moment in moments_by_row(visits)]
        stats = [self.statistic(int(n), total, squares) for n, total, squares in self.moments.T.tolist()]
        config = self.config(bandit_weights_seed=int(self.rng.integers(1, 2**31)))
        # It gives no weights until every arm has had 100 visitors.
        self.weights = self.bandit(stats, self.weights, config).compute_result().bandit_weights or self.weights


class BayesianBandits:
    """One of its linear models of revenue, on variants and their pairs, with one of its policies.

    Revenue is centred and scaled so that its mean is 0 and its noise about 1. `prior_sd` is a variant's effect as a
    share of the mean revenue, and a pair's is `pairs` times that. `noise` below 1 narrows the known-variance model.
    """

    def __init__(self, world, rng, model="NormalRegressor", prior_sd=0.2, pairs=0.5, noise=1.0, policy=None):
        import bayesianbandits as bb

        self.rng, self.layouts, features = rng, world.layouts, world.features
        self.mean = world.random_reward
        self.scale = self.mean * np.sqrt(np.mean(world.orders.amounts(rng, 100_000) ** 2) / world.random_rate)
        self.rows = np.zeros((len(self.layouts), features.size))
        np.put_along_axis(self.rows, features.active(self.layouts), 1, axis=1)
        self.rows[:, 1:] -= self.rows[:, 1:].mean(axis=0)  # so that effects do not stand in for the intercept
        self.rows *= np.array([3, 1, pairs])[features.group_of]
        self.rows = self.rows[:, self.rows.any(axis=0)]
        precision = (self.scale / (prior_sd * self.mean)) ** 2
        if model == "NormalInverseGammaRegressor":
            self.model = bb.NormalInverseGammaRegressor(lam=precision, a=10, b=10, random_state=rng)
        else:
            self.model = getattr(bb, model)(alpha=precision, beta=noise**-2, random_state=rng)
        self.policy = {None: None, "IDS": bb.InformationDirectedSampling(), "UCB": bb.UpperConfidenceBound(0.9)}[policy]

    def choose(self, contexts):
        if self.policy is None:  # Thompson sampling
            self.arms = self.model.sample(self.rows, size=len(contexts)).argmax(axis=1)
        else:  # these need a thousand draws for each decision, so a batch shares two decisions
            draws = self.model.sample(self.rows, size=2_000).T.reshape(len(self.rows), 2, -1)
            self.arms = np.resize(self.policy.select(draws, list(range(len(self.rows))), self.rng), len(contexts))
        return self.layouts[self.arms]

    def learn(self, visits):
        """Each order is a row. The visitors who saw one layout and bought nothing are one row with a weight."""
        arms = np.resize(self.arms, len(visits.values))
        unconverted, counts = np.unique(arms[~visits.converted], return_counts=True)
        revenue = np.r_[np.zeros(len(counts)), visits.values[visits.converted]]
        self.model.partial_fit(
            self.rows[np.r_[unconverted, arms[visits.converted]]],
            (revenue - self.mean) / self.scale,
            sample_weight=np.r_[counts, np.ones(visits.converted.sum())],
        )


class GaussianPerSlot:
    """Thompson sampling of each variant's mean revenue, slot by slot, with flat priors."""

    def __init__(self, world, rng, pooled=True):
        self.world, self.rng, self.pooled = world, rng, pooled
        self.moments = [np.zeros((3, len(names))) for names in world.experiment.slots.values()]

    def choose(self, contexts):
        codes = self.world.random_layouts(self.rng, contexts)
        for slot, moments in enumerate(self.moments):
            if moments[1].all():  # every variant has had an order
                visitors, total, squares = moments.sum(axis=1) if self.pooled else moments
                variance = squares / visitors - (total / visitors) ** 2
                shape = len(codes), moments.shape[1]
                draws = self.rng.normal(moments[1] / moments[0], np.sqrt(variance / moments[0]), shape)
                codes[:, slot] = 1 + draws.argmax(axis=1)
        return codes

    def learn(self, visits):
        by_row = moments_by_row(visits)
        for slot, moments in enumerate(self.moments):
            moments += [np.bincount(visits.shown[:, slot] - 1, moment, moments.shape[1]) for moment in by_row]


def _grid(player, **choices):
    settings = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    return {", ".join(f"{key}={value}" for key, value in each.items()): partial(player, **each) for each in settings}


_PRIORS = {"prior_sd": (0.05, 0.1, 0.2, 0.4), "pairs": (0, 0.25, 0.5)}
PEERS = {
    "GrowthBook as shipped": _grid(GrowthBook, floor=[0.01]),
    "GrowthBook, tuned": {
        **_grid(GrowthBook, floor=(0, 0.001), prior_sd=(None, 0.5)),
        **_grid(GrowthBook, floor=[0], prior_sd=[0.25], top_two=(False, True)),
    },
    "bayesianbandits": {
        **_grid(BayesianBandits, **_PRIORS, noise=(0.35, 0.5, 0.7, 1)),
        **_grid(BayesianBandits, model=["NormalInverseGammaRegressor"], prior_sd=(0.1, 0.2), pairs=(0, 0.5)),
        **_grid(BayesianBandits, model=["EmpiricalBayesNormalRegressor"], pairs=(0, 0.25, 0.5)),
        **_grid(BayesianBandits, policy=("IDS", "UCB"), prior_sd=(0.1, 0.2), pairs=[0.5]),
    },
    "Gaussian per slot": _grid(GaussianPerSlot, pooled=(True, False)),
}
