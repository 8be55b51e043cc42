"""By what factor each variant multiplies a metric's rate, against the control's variant in its slot.

A bandit's raw counts mislead. It shows some variants mostly together, some mostly to one kind of visitor, and each at
its own times. So this is a Poisson regression with a log link:

    log(rate) = the period's own level + an effect for each variant + an effect for each context value

The control's variants have no effect, by definition. Each period's level is free, so only trials of the same period are
ever compared. The levels are maximised out, which leaves a multinomial likelihood: given a period's events, in which
cells did they fall? Every effect has a wide Gaussian prior, which only keeps the fit finite.
"""

from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Codes, Floats, Ints
from stream.grouping import group_rows, sums
from stream.jit import kernel

_PRIOR_PRECISION = 0.25
_MOST_EFFECTS = 192  # past this, the rarest names of each column share one effect
_MOST_STEPS = 30
_TOLERANCE = 0.01  # in log likelihood


class Cells(NamedTuple):
    """Counts of one metric, in order of period."""

    period: Ints  # counted from 0, with no gaps
    codes: Codes
    trials: Floats
    events: Floats


class RateRatios:
    """The fit. `control` is the control's row of codes, with 0 for every context key."""

    def __init__(self, cells: Cells, control: Codes) -> None:
        codes = _with_whole_context(cells.codes, control)
        self._effect_of = _number_effects(cells, codes, control)
        self._size = size = max(int(effects.max()) for effects in self._effect_of) + 1
        design = np.column_stack([effects[column] for effects, column in zip(self._effect_of, codes.T, strict=True)])
        informative = (sums(cells.period, cells.events) > 0)[cells.period]
        parts: tuple[Array, ...] = cells.period, design, cells.trials, cells.events
        self._effects, self._precision = _maximise(size, *(part[informative] for part in parts))
        self._covariance = np.linalg.inv(self._precision)
        # Each cell's log rate, less its period's.
        self.score: Floats = np.append(self._effects, 0)[design] @ np.ones(design.shape[1])

    def effects(self, column: int, codes: int) -> Floats:
        """The log rate ratio of each of the column's first so many codes."""
        return self._by_code(self._effects, column, codes)

    def unconfounded(self, column: int, codes: int) -> Floats:
        """For the same codes, the share of each one's information that is left after estimating the other columns.

        It is near 1 for a variant that was shown independently of the rest, and 0 for one that was only ever shown
        together with another. The prior's own information is not counted.
        """
        own = np.unique(self._effect_of[column])[1:]  # without the -1
        alone = 1 / np.diag(np.linalg.inv(self._precision[np.ix_(own, own)])) - _PRIOR_PRECISION
        left = 1 / np.diag(self._covariance)[own] - 2 * _PRIOR_PRECISION
        shares = np.zeros(self._size)
        shares[own] = np.clip(left / np.maximum(alone - _PRIOR_PRECISION, 1e-9), 0, 1)
        return self._by_code(shares, column, codes)

    def _by_code(self, by_effect: Floats, column: int, codes: int) -> Floats:
        """0 for the control's code, and for those that were not seen."""
        found: Floats = np.append(by_effect, 0)[self._effect_of[column].take(np.arange(codes), mode="clip")]
        return found


def _with_whole_context(codes: Codes, control: Codes) -> Ints:
    """With several keys, one more column numbers their combinations, since their effects need not add up.

    Not if there are very many: each event would get an effect of its own, and say nothing of its variants.
    """
    context = codes[:, control == 0]
    more = [group_rows(codes=context).of_row] if context.shape[1] > 1 else []
    return np.column_stack([codes.astype(np.int64), *(each for each in more if each.max() < _MOST_EFFECTS)])


def _number_effects(cells: Cells, codes: Ints, control: Codes) -> list[Ints]:
    """For each column, each code's effect (-1 for none).

    Each table has one entry past the column's highest code, so that it always has a -1.
    """
    weight = cells.trials / cells.trials.sum() + cells.events / max(cells.events.sum(), 1)
    weights = [sums(column, weight, int(column.max()) + 2) for column in codes.T]
    for own, code in zip(weights, control.tolist(), strict=False):
        if 0 < code < len(own):
            own[code] = 0
    ranked = np.sort(np.concatenate(weights))[::-1]
    least = ranked[_MOST_EFFECTS] if len(ranked) > _MOST_EFFECTS else 0.0
    tables, size = [], 0
    for own in weights:
        common = np.flatnonzero(own > least)
        table = np.where(own > 0, size + len(common), -1)
        table[common] = size + np.arange(len(common))
        size = max(size, int(table.max()) + 1)
        tables.append(table)
    return tables


def _maximise(size: int, period: Ints, design: Ints, trials: Floats, events: Floats) -> tuple[Floats, Floats]:
    """Newton's method, halving any step that does not help. Returns the effects and their precision."""
    starts = np.r_[np.flatnonzero(np.diff(period, prepend=-1)), len(period)]

    def at(effects: Floats) -> tuple[float, Floats, Floats]:
        gradient, precision, means = np.zeros(size), np.zeros((size, size)), np.zeros((len(starts) - 1, size))
        value = _derivatives(starts, design, trials, events, effects, gradient, precision, means)
        precision += np.tril(precision, -1).T - means.T @ means + _PRIOR_PRECISION * np.eye(size)
        return value - _PRIOR_PRECISION * float(effects @ effects) / 2, gradient - _PRIOR_PRECISION * effects, precision

    effects: Floats = np.zeros(size)
    value, gradient, precision = at(effects)
    step = np.linalg.solve(precision, gradient)
    for _ in range(_MOST_STEPS):
        if step @ gradient < _TOLERANCE:
            break
        if (tried := at(effects + step))[0] < value:
            step = step / 2
        else:
            effects, (value, gradient, precision) = effects + step, tried
            step = np.linalg.solve(precision, gradient)
    return effects, precision


@kernel
def _derivatives(
    starts: Ints,
    design: Ints,
    trials: Floats,
    events: Floats,
    effects: Floats,
    gradient: Floats,
    squares: Floats,
    means: Floats,
) -> float:
    """Returns the log likelihood, and fills the last three. The information is `squares` less `means.T @ means`.

    Only the lower triangle of `squares` is filled, which works because a row of `design` has its effects in order.
    """
    value, expected = 0.0, np.empty(len(trials))
    for period in range(len(starts) - 1):
        total = count = 0.0
        for cell in range(starts[period], starts[period + 1]):
            score = 0.0
            for effect in design[cell]:
                score += effects[effect] if effect >= 0 else 0.0
            expected[cell] = trials[cell] * np.exp(score)
            total, count, value = total + expected[cell], count + events[cell], value + events[cell] * score
        value -= count * np.log(total)
        root = np.sqrt(count)
        for cell in range(starts[period], starts[period + 1]):
            fitted = expected[cell] * count / total
            for column in range(design.shape[1]):
                effect = design[cell, column]
                if effect >= 0:
                    gradient[effect] += events[cell] - fitted
                    means[period, effect] += fitted / root
                    for earlier in range(column + 1):
                        if design[cell, earlier] >= 0:
                            squares[effect, design[cell, earlier]] += fitted
    return value
