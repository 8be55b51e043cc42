"""The paper's likelihood-ratio tests: do pairs, triples and context add anything?

The reference model has periods, context, variants, pairs and variants in a context. Each test takes one group away, or
adds triples. Leaving the others in matters: a bandit that serves by context makes context look like pairs.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpstrf
from scipy.special import chdtrc

from stream.analysis.design import HIGHER, Design
from stream.analysis.likelihood import Likelihood
from stream.analysis.outcomes import Outcomes
from stream.analysis.result import RatioTest
from stream.arrays import Flags, Floats, Ints
from stream.experiment.features import Group

_TOO_LARGE = RatioTest(None, note="too many combinations to test")


class _Model:
    """Some of a design's weights, fitted by maximum likelihood. `basis` is a largest independent subset."""

    def __init__(self, outcomes: Outcomes, design: Design, overlap: Floats, wanted: Flags, guess: Floats) -> None:
        self._outcomes, self._design, self._overlap, self._guess = outcomes, design, overlap, guess
        self._free = np.flatnonzero(wanted & (overlap.diagonal() > 1e-6))
        self.basis = self._free[_independent(overlap[np.ix_(self._free, self._free)])]
        self._maximum: float | None = None

    def maximum(self) -> float:
        if self._maximum is None:
            likelihood = Likelihood(self._outcomes, self._design, self.basis)
            inner, outer = (self._overlap[np.ix_(self.basis, other)] for other in (self.basis, self._free))
            start = likelihood.start(np.asarray(np.linalg.solve(inner, outer @ self._guess[self._free]), np.float64))
            tolerance = 1e-6 + 1e-8 * len(self.basis) ** 2  # far below the statistic's own spread
            self._maximum = likelihood.maximise(start, np.zeros(len(self.basis)), tolerance).value
        return self._maximum


class _Sample(NamedTuple):
    events: float
    dispersion: float


def ratio_tests(design: Design, outcomes: Outcomes, guess: Floats, dispersion: float) -> dict[str, RatioTest]:
    """`guess` is weights near the best fit, which saves steps."""
    slots = sum(column.is_slot for column in design.catalog.columns)
    sample = _Sample(outcomes.events, dispersion)
    wider = design.with_triples() if slots > 2 and Group.PAIR in design.groups else None
    shared = design.group_of != HIGHER
    if wider is not None:
        design = wider
        guess = np.pad(guess[shared], (0, design.size - shared.sum()))
    overlap = Likelihood(outcomes, design, np.arange(design.size)).information(np.ones(len(outcomes.cell)))

    def without(*groups: int) -> _Model:
        return _Model(outcomes, design, overlap, ~np.isin(design.group_of, groups), guess)

    reference = without(HIGHER)

    def test_of(group: Group) -> RatioTest:
        return _compare(without(HIGHER, group), reference, sample) if group in design.groups else _TOO_LARGE

    tests = {"pairs": test_of(Group.PAIR) if slots > 1 else RatioTest(1.0, 0.0, 0, "one slot has no pairs")}
    if slots > 2:
        tests["triples"] = _TOO_LARGE if wider is None else _compare(reference, without(), sample)
    if slots < len(design.catalog.columns):
        tests["context"] = test_of(Group.VARIANT_CONTEXT)
    return tests


def _compare(smaller: _Model, larger: _Model, sample: _Sample) -> RatioTest:
    freedom = len(larger.basis) - len(smaller.basis)
    if freedom <= 0:
        return RatioTest(None, None, 0, "too little data: the combinations that would tell were never shown together")
    # With few conversions for each weight the statistic is biased upwards. The bias grows with the degrees of freedom
    # and the χ² distribution's spread only with their root, so larger tests need more conversions for each weight.
    needed = round(max(20, len(larger.basis) * max(3, np.sqrt(freedom) / 3)))
    if sample.events < needed:
        return RatioTest(None, None, freedom, f"too little data: it needs about {needed:,} conversions")
    statistic = max(0.0, 2 * (larger.maximum() - smaller.maximum()))
    return RatioTest(float(chdtrc(freedom, statistic / sample.dispersion)), statistic, freedom)


def _independent(overlap: Floats) -> Ints:
    """A largest set of independent columns, by Cholesky's method with pivoting."""
    if not len(overlap):
        return np.zeros(0, np.int64)
    scale = overlap.diagonal() ** -0.5
    _, pivots, rank, _ = dpstrf((overlap * scale * scale[:, None]).T, tol=1e-9, lower=True, overwrite_a=True)
    return np.sort(pivots[:rank].astype(np.int64) - 1)
