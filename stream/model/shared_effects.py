"""Keeps a group's priors wide enough for an effect that many of its weights could each explain.

`LearnedPriors` asks of each weight what the fit would lose without it. When keys say much the same, as income and
postcode do, the answer is "little" for all of them, and their priors shrink together although at least one is needed.

The size of the whole group is measured without that fault. With τ² a weight's prior variance, μ its posterior mean and
γ the share of τ² that evidence has removed, the marginal likelihood rises with all of the group's variances for as long
as Σ μ²/τ² > Σ γ, and the ratio of those sums is a good factor to multiply them by (MacKay 1992).
"""

import numpy as np

from stream.arrays import Floats, Ints
from stream.experiment.features import Group
from stream.model.evidence import Coefficients

_GROUPS = [Group.CONTEXT, Group.VARIANT_CONTEXT]
_LEAST_MEASURED = 1.0  # added to Σ γ, so that a group with few well-measured weights keeps its hierarchical prior
_OVERSHOOT = 1.3  # the ratio falls short of the whole way, and every further step costs a factorisation
_LONGEST_STEP = 4.0  # in the log of a variance
_WIDEST = 3.0**2  # outcomes that the context foretells without fail would widen the priors for ever


def raised_together(proposed: Floats, fit: Coefficients, group_of: Ints) -> Floats:
    """The proposed prior variances, with each context group's multiplied up as far as MacKay's ratio asks."""
    measured = np.maximum(1 - fit.variance / fit.prior, 0)
    total, found, proposed_steps = (
        np.bincount(group_of, values, len(Group))
        for values in (measured, fit.mean**2 / fit.prior, measured * np.log(proposed / fit.prior))
    )
    wanted = np.minimum(_OVERSHOOT * np.log(found / (total + _LEAST_MEASURED) + 1e-300), _LONGEST_STEP)
    raised = np.zeros(len(Group))
    raised[_GROUPS] = np.maximum(wanted - proposed_steps / (total + 1e-300), 0)[_GROUPS]
    return np.minimum(proposed * np.exp(raised)[group_of], np.maximum(proposed, _WIDEST))
