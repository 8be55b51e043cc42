"""Cholesky factors of one Hessian under many priors.

On a large page most weights are in one group with one prior scale. They are put first, so that their part of the
factor, which is nearly all of the work, serves every prior that gives them that scale.
"""

import numpy as np
from scipy.linalg import solve_triangular

from stream.analysis.likelihood import factorise
from stream.arrays import Floats, Ints

_FEWEST_SHARED = 500  # weights; a smaller factor is quicker to make again
_KEPT = 3  # shared parts of factors


class Factors:
    def __init__(self, hessian: Floats, dispersion: float) -> None:
        self._hessian, self._dispersion = hessian, dispersion
        self._shared: dict[tuple[float, bytes], Floats] = {}  # by scale and weights; the latest used is last

    def under(self, sd: Floats) -> tuple[Ints, Floats]:
        """The weights whose `sd` is above 0, and in their order the lower factor of Hessian + dispersion / sd²."""
        free = np.flatnonzero(sd)
        scales, counts = np.unique(sd[free], return_counts=True) if len(free) >= _FEWEST_SHARED else ((), ())
        if np.max(counts, initial=0) < _FEWEST_SHARED:
            return free, self._factor(self._between(free, free), sd[free])
        scale = float(scales[np.argmax(counts)])
        first, rest = free[sd[free] == scale], free[sd[free] != scale]
        key, size = (scale, first.tobytes()), len(first)
        if (shared := self._shared.pop(key, None)) is None:
            shared = self._factor(self._between(first, first), sd[first])
        self._shared = dict([*self._shared.items(), (key, shared)][-_KEPT:])
        link = solve_triangular(shared, self._between(rest, first).T, lower=True, check_finite=False)
        factor = np.zeros((len(free), len(free)), order="F")
        factor[:size, :size], factor[size:, :size] = shared, link.T
        factor[size:, size:] = self._factor(self._between(rest, rest) - link.T @ link, sd[rest])
        return np.concatenate([first, rest]), factor

    def _between(self, rows: Ints, columns: Ints) -> Floats:
        return self._hessian.take(rows, 0).take(columns, 1)

    def _factor(self, matrix: Floats, sd: Floats) -> Floats:
        return factorise(matrix, self._dispersion / sd**2)[0]
