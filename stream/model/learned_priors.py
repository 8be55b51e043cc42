"""Learning each weight's prior variance from the evidence about all of them (empirical Bayes).

The prior is the hierarchical mixture in `hierarchy`. A fit needs a normal prior, so each weight gets the normal that
shrinks it as much as the mixture would.
"""

import copy

import numpy as np

from stream.arrays import Floats
from stream.experiment.features import Features, Group
from stream.model.evidence import Coefficients
from stream.model.hierarchy import Hierarchy
from stream.model.scale_mixture import ScaleLikelihoods
from stream.model.shared_effects import raised_together

VARIANT_SD = 0.05  # the usual size of a variant's effect, in probits: an eighth more conversions at a rate of 3%
_LEAST_LEAD = 0.1  # in probits; see `grown`
_OWN_STEP = 0.6  # the share of the way that a weight's variance moves by itself
_LONGEST_STEP = 2.5  # in the log of a variance
_PRIOR_CURVATURE = 1.0  # how firmly the hierarchy holds a scale, in well-measured weights


class LearnedPriors:
    """A weight with a positive entry in `own` keeps that variance, and says nothing about the others."""

    def __init__(self, features: Features, variant_sd: float = VARIANT_SD) -> None:
        self._features, self._variant_sd, self.own = features, variant_sd, np.zeros(features.size)
        self._hierarchy = Hierarchy(features, variant_sd)
        self._bounds = np.r_[features.terms[:, 0], features.size]

    def start(self) -> Floats:
        """Each weight's prior variance before any outcome."""
        return self._given(np.zeros(len(self.own)), np.zeros(len(self.own)))

    def learn(self, fit: Coefficients) -> Floats:
        """Each weight's next prior variance."""
        information = np.maximum(1 / fit.variance - 1 / fit.prior, 0) * (self.own == 0)
        learned = self._given(information, fit.mean / fit.variance * (information > 0))
        step = self._damped(np.log(learned / fit.prior), information * fit.variance)
        return np.where(self.own > 0, self.own, raised_together(fit.prior * np.exp(step), fit, self._features.group_of))

    def with_own(self, own: Floats) -> "LearnedPriors":
        priors = copy.copy(self)
        priors.own = own
        return priors

    def grown(self, features: Features, mean: Floats) -> "LearnedPriors":
        """For a later revision, over whose weights `mean` is given.

        Under its slot's prior a new variant would hardly ever beat a leader that is known to be good. So it gets
        a prior of its own, whose standard deviation is twice the largest lead that a variant of its slot can have.
        """
        places = features.places_of(self._features)
        _, first, second, _ = features.terms.T
        highest = np.maximum.reduceat(np.maximum(mean, 0), features.terms[:, 0])
        lead = np.array([highest[(first == column) | (second == column)].sum() for column in first])
        own = (2 * np.maximum(lead, _LEAST_LEAD))[features.term_of] ** 2 * (features.group_of == Group.VARIANT)
        own[places] = self.own
        return LearnedPriors(features, self._variant_sd).with_own(own)

    def _given(self, information: Floats, shift: Floats) -> Floats:
        likelihoods = ScaleLikelihoods.of(self._bounds, information, shift)
        variances = likelihoods.variances(self._hierarchy.chances(likelihoods.by_term()))
        return np.where(self.own > 0, self.own, variances)

    def _damped(self, step: Floats, measured: Floats) -> Floats:
        """Shortens a step in the log of the variances. `measured` is the share of each that evidence has removed.

        Each weight's evidence supposes that the other priors stay as they are. Weights that could explain the same
        effect would therefore all claim it at once, and then all drop it. With γ for `measured`, a step that a set of
        weights takes together supposes a curvature of Σγ², where the true one may be as high as Σγ. So the part of
        the step that a group shares, and then the part that a term shares, is cut by that ratio.
        """
        rest, damped = np.clip(step, -_LONGEST_STEP, _LONGEST_STEP), np.zeros(len(step))
        for labels in (self._features.group_of, self._features.term_of):
            total = np.bincount(labels, measured)
            shared = np.bincount(labels, measured * rest) / (total + 1e-9)
            ratio = (np.bincount(labels, measured**2) + _PRIOR_CURVATURE) / (total + _PRIOR_CURVATURE)
            damped += (shared * ratio)[labels]
            rest = rest - shared[labels]
        return _OWN_STEP * (damped + rest)
