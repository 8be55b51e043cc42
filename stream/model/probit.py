"""The probit likelihood's slope and curvature, and the inner loops that use them."""

import math

import numpy as np

from stream.arrays import Array, Flags, Floats, Ints
from stream.jit import kernel

_FAR = 30.0  # beyond this φ and Φ underflow, and their ratio's series is good to six digits
_LEVEL_TOLERANCE = 0.03  # in probits; callers allow for the slope that is left
_MOST_LEVEL_STEPS = 50


@kernel
def ratios(t: float) -> tuple[float, float]:
    """φ(t)/Φ(t) and φ(t)/Φ(−t): the log-likelihood's slope for a success, and minus that for a failure."""
    size = abs(t)
    if size > _FAR:
        likely, unlikely = 0.0, size + 1 / size - 2 / (size * size * size)
    else:
        density = math.exp(-t * t / 2) / math.sqrt(2 * math.pi)
        tail = math.erfc(size / math.sqrt(2)) / 2
        likely, unlikely = density / (1 - tail), density / tail
    return (likely, unlikely) if t > 0 else (unlikely, likely)


@kernel
def _derivatives(score: float, trials: float, successes: float) -> tuple[float, float]:
    """The first derivative by the score of these trials' log-likelihood, and minus the second."""
    up, down = ratios(score)
    failures = trials - successes
    return successes * up - failures * down, successes * up * (up + score) + failures * down * (down - score)


@kernel
def filter_outcomes(mean: Floats, variance: Floats, active: Array, converted: Flags) -> None:
    """Assumed-density filtering (Graepel et al. 2010), one outcome at a time and in place."""
    for row in range(len(active)):
        score, total = 0.0, 1.0
        for term in range(active.shape[1]):
            weight = active[row, term]
            if weight >= 0:
                score += mean[weight]
                total += variance[weight]
        step = (1.0 if converted[row] else -1.0) / math.sqrt(total)
        slope, curvature = _derivatives(score * step, 1.0, 1.0)  # a failure is a success with the sign turned
        shrink = curvature / total
        for term in range(active.shape[1]):
            weight = active[row, term]
            if weight >= 0:
                mean[weight] += variance[weight] * step * slope
                variance[weight] *= 1 - variance[weight] * shrink


@kernel
def fit_levels(
    scores: Floats, trials: Floats, successes: Floats, bounds: Ints, levels: Floats, precisions: Floats
) -> tuple[Floats, Floats]:
    """Each row's slope and curvature of the log-likelihood, at its score plus its run's level.

    Run r is rows bounds[r] to bounds[r + 1]. Its level is first moved, in place, to near the mode under a
    prior of the given precision around where it stands.
    """
    slope, curvature = np.empty(len(scores)), np.empty(len(scores))
    for run in range(len(levels)):
        start, precision, limit, step = levels[run], precisions[run], 1.0, 0.0
        for attempt in range(_MOST_LEVEL_STEPS):
            gradient, information = precision * (start - levels[run]), precision
            for row in range(bounds[run], bounds[run + 1]):
                slope[row], curvature[row] = _derivatives(scores[row] + levels[run], trials[row], successes[row])
                gradient += slope[row]
                information += curvature[row]
            if abs(gradient) < _LEVEL_TOLERANCE * information or attempt == _MOST_LEVEL_STEPS - 1:
                break
            if gradient * step < 0:  # overshot
                limit /= 2
            step = max(-limit, min(limit, gradient / information))
            levels[run] += step
    return slope, curvature
