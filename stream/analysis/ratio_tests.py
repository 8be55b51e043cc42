"""The paper's likelihood-ratio tests: do pairs, triples and context add anything?

The reference model has periods, context, variants, pairs and variants in a context. Each test takes one group away, or
adds triples. Leaving the others in matters: a bandit that serves by context makes context look like pairs.

The likelihood ratio follows χ² only if every tested combination has many conversions. A bandit leaves many with few,
and stops showing those that began badly, which inflates the ratio further. The score statistic has the same limit and
keeps its mean on such data, so it takes the ratio's place there, and for values, which have no true likelihood.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace
from scipy.linalg import cho_solve, solve_triangular
from scipy.linalg.lapack import dpstrf
from scipy.special import chdtrc

from stream.analysis.cell_outcomes import CellOutcomes
from stream.analysis.design import HIGHER, Design
from stream.analysis.families import Probit
from stream.analysis.likelihood import Expansion, Likelihood, Point, factorise
from stream.analysis.result import RatioTest
from stream.analysis.score_test import ScoreTest, Variance
from stream.analysis.tallies import Tallies
from stream.arrays import Floats, Ints
from stream.experiment.arm import Arm
from stream.experiment.features import Group

_DENSE_EVENTS = 50  # expected in every tested combination, for the likelihood ratio to be used
_FEWEST_EVENTS, _EVENTS_PER_WEIGHT = 20, 3  # for any test
# The bandit learns pairs and variants in a context, and stops showing those whose luck was bad before it evens out.
# No formula gives what that adds to their statistics, so this is from simulation, for traffic that is all the bandit's.
_ADDED_BY_BANDIT = 0.09
_TOO_LARGE = RatioTest(None, note="too many combinations to test")


def ratio_tests(
    design: Design, outcomes: CellOutcomes, tallies: Tallies, guess: Floats, dispersion: float
) -> dict[str, RatioTest]:
    """`guess` is weights near the best fit, which saves steps.

    The tests allow for the returning visitors that `tallies` names. `dispersion` is any further factor of variance.
    """
    slots = sum(column.is_slot for column in design.catalog.columns)
    wider = design.with_triples() if slots > 2 and Group.PAIR in design.groups else None
    if wider is not None:
        shared = guess[design.group_of != HIGHER]
        design, guess = wider, np.pad(shared, (0, wider.size - len(shared)))
    tester = _Tester(design, outcomes, tallies, guess, dispersion)

    def test_of(group: Group) -> RatioTest:
        return tester.test(group, left_out=[HIGHER]) if group in design.groups else _TOO_LARGE

    tests = {"pairs": test_of(Group.PAIR) if slots > 1 else RatioTest(1.0, 0.0, 0, "one slot has no pairs")}
    if slots > 2:
        tests["triples"] = _TOO_LARGE if wider is None else tester.test(HIGHER, left_out=[])
    if slots < len(design.catalog.columns) - design.selection.base_rates:
        tests["context"] = test = test_of(Group.VARIANT_CONTEXT)
        if test.p_value is not None:  # Bonferroni's correction, for keys that were chosen because they looked good
            choices = math.exp(min(design.selection.log_tests, 700))
            tests["context"] = replace(test, p_value=min(1.0, test.p_value * choices))
    return tests


class _Tester:
    def __init__(
        self, design: Design, outcomes: CellOutcomes, tallies: Tallies, guess: Floats, dispersion: float
    ) -> None:
        self._design, self._outcomes, self._tallies = design, outcomes, tallies
        self._guess, self._dispersion = guess, dispersion

    def test(self, group: int, left_out: Sequence[int]) -> RatioTest:
        """Whether this group adds anything to a model with all the others but those left out."""
        design, outcomes = self._design, self._outcomes
        seen = self._overlap.diagonal() > 1e-6
        others = np.flatnonzero(seen & ~np.isin(design.group_of, [group, *left_out]))
        tested = np.flatnonzero(seen & (design.group_of == group))
        kept = self._independent(others, beside=others[:0])
        added = self._independent(tested, beside=kept)
        free, freedom = np.concatenate([kept, added]), len(added)
        if not freedom:
            return RatioTest(
                None, None, 0, "too little data: the combinations that would tell were never shown together"
            )
        if outcomes.events < (needed := max(_FEWEST_EVENTS, _EVENTS_PER_WEIGHT * len(free))):
            return RatioTest(None, None, freedom, f"too little data: it needs about {needed:,} conversions")

        smaller, larger = self._best_fit(kept, others), Likelihood(outcomes, design, free)
        score = ScoreTest(larger, Point(np.pad(smaller.point.weights, (0, freedom)), smaller.point.base), freedom)
        if self._is_dense(tested, score.means):
            statistic, variance = max(0.0, 2 * (_maximum(larger, score.near).value - smaller.value)), Variance(1.0, 1.0)
        else:
            statistic, variance = score.statistic, score.trial_variance()
        statistic /= variance.mean * self._dispersion * score.design_effect(design, free, self._tallies)
        if group != HIGHER:
            rows = self._tallies.rows
            statistic /= 1 + _ADDED_BY_BANDIT * float(np.average(rows.arm == Arm.BANDIT, weights=rows.impressions))
        p_value = float(chdtrc(freedom / variance.unevenness, statistic / variance.unevenness))
        return RatioTest(p_value, statistic, freedom)

    @cached_property
    def _whole(self) -> Likelihood:
        return Likelihood(self._outcomes, self._design, np.arange(self._design.size))

    @cached_property
    def _overlap(self) -> Floats:
        """X'X with the periods projected out. Its rank is how many weights the rows can tell apart."""
        return self._whole.information(np.ones(len(self._outcomes.cell)))

    def _between(self, rows: Ints, columns: Ints) -> Floats:
        return self._overlap.take(rows, 0).take(columns, 1)

    def _independent(self, weights: Ints, beside: Ints) -> Ints:
        """A largest subset that is independent, also of the weights `beside`, by Cholesky's method with pivoting."""
        if not len(weights):
            return weights
        factor, _ = factorise(self._between(beside, beside), np.zeros(len(beside)))
        explained = solve_triangular(factor, self._between(beside, weights), lower=True, check_finite=False)
        scale = self._overlap.diagonal()[weights] ** -0.5
        left = (self._between(weights, weights) - explained.T @ explained) * scale * scale[:, None]
        if left.diagonal().max() < 1e-9:  # LAPACK takes the first pivot whatever its size
            return weights[:0]
        _, pivots, rank, _ = dpstrf(left.T, tol=1e-9, lower=True, overwrite_a=True)
        return weights.take(np.sort(pivots[:rank].astype(np.int64) - 1))

    def _best_fit(self, basis: Ints, spanned: Ints) -> Expansion:
        likelihood = Likelihood(self._outcomes, self._design, basis)
        factor = factorise(self._between(basis, basis), np.zeros(len(basis)))
        start = cho_solve(factor, self._between(basis, spanned) @ self._guess[spanned], check_finite=False)
        return _maximum(likelihood, likelihood.start(start))

    def _is_dense(self, tested: Ints, means: Floats) -> bool:
        if not isinstance(self._outcomes.family, Probit):
            return False
        expected = self._whole.matrix.totals(self._outcomes.traffic * np.minimum(means, 1 - means))[tested]
        # A combination that the smaller model already gives a rate of zero adds nothing to either statistic.
        return bool(((expected >= _DENSE_EVENTS) | (expected < 1e-3)).all())


def _maximum(likelihood: Likelihood, start: Point | Expansion) -> Expansion:
    tolerance = 1e-6 + 1e-8 * likelihood.size**2  # far below the statistic's own spread
    return likelihood.maximise(start, np.zeros(likelihood.size), tolerance, exact=False)
