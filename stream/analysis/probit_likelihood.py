"""The probit log likelihood and its derivatives, for millions of rows.

log Φ and its slope are tabulated, and its higher derivatives follow from the slope. A cubic around the nearest entry
is several times quicker than the error function, and right to about 13 decimals.
"""

import math

import numpy as np
from scipy.special import log_ndtr

from stream.arrays import Floats
from stream.jit import kernel

_REACH, _PER_UNIT = 40, 512
_SCORES = np.arange(-_REACH * _PER_UNIT, _REACH * _PER_UNIT + 1) / _PER_UNIT
_LOGS = log_ndtr(_SCORES)
_TABLE = np.column_stack([_LOGS, np.exp(-(_SCORES**2) / 2 - _LOGS) / math.sqrt(2 * math.pi)])


def log_likelihood(scores: Floats, trials: Floats, successes: Floats) -> tuple[float, Floats, Floats]:
    """The log likelihood, and each row's first and (negated) second derivative by its score."""
    slope, curvature = np.zeros(len(scores)), np.zeros(len(scores))
    return _add_rows(_TABLE, scores, trials, successes, slope, curvature), slope, curvature


@kernel
def _add_rows(
    table: Floats, scores: Floats, trials: Floats, successes: Floats, slope: Floats, curvature: Floats
) -> float:
    total = 0.0
    for row in range(len(scores)):
        for sign, count in ((1.0, successes[row]), (-1.0, trials[row] - successes[row])):
            if count:
                score = sign * scores[row]
                # Past the table's ends log Φ is all but a parabola, so the end's entry serves. It also catches NaN.
                entry = int((min(score, _REACH) + _REACH) * _PER_UNIT + 0.5) if score > -_REACH else 0
                near, log, first = entry / _PER_UNIT - _REACH, table[entry, 0], table[entry, 1]
                step, second = score - near, -first * (first + near)
                third = -second * (2 * first + near) - first if entry else 0.0
                total += count * (log + step * (first + step * (second / 2 + step * third / 6)))
                slope[row] += sign * count * (first + step * (second + step * third / 2))
                curvature[row] -= count * (second + step * third)
    return total
