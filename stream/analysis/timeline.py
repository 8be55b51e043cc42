"""Traffic and conversions over time, and how long conversions take."""

from collections.abc import Sequence

import numpy as np

from stream.analysis.result import DelayCurve, Timeline
from stream.arrays import Array, Ints
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.records.trials import PERIOD_MS, Trials, period_text

_MAX_POINTS = 48
_STEP_HOURS = (1, 3, 6, 24, 7 * 24, 28 * 24, 364 * 24, 3640 * 24)


def timeline(catalog: Catalog, tallies: Trials, labels: Sequence[str] = ()) -> Timeline | None:
    """Over the dated periods, or else the labelled ones. None if there are not two of them."""
    dated = bool((tallies.period > 0).any())
    kept = tallies.period > 0 if dated else tallies.period < 0
    tallies = tallies if kept.all() else tallies[kept]
    periods, period = np.unique(np.abs(tallies.period), return_inverse=True)
    if len(periods) < 2:
        return None
    if dated:
        steps = (hours * PERIOD_MS for hours in _STEP_HOURS)
        step = next(step for step in steps if len(np.unique(periods // step)) <= _MAX_POINTS)
    else:
        step = -(-int(periods[-1]) // _MAX_POINTS)
    _, first, point_of = np.unique(periods // step, return_index=True, return_inverse=True)
    point, points = point_of[period], len(first)

    def summed(kind: Array, kinds: int, counts: Ints) -> Array:
        return np.bincount(kind.astype(np.int64) * points + point, counts, kinds * points).reshape(kinds, points)

    shown = summed(tallies.arm, len(Arm), tallies.impressions)
    total = shown.sum(axis=0)

    def for_each_trial(column: Array) -> dict[str, list[float | None]]:
        won = summed(tallies.arm, len(Arm), column)
        arms = {
            arm.name.lower(): _ratios(won[arm], shown[arm]) for arm in (Arm.BANDIT, Arm.HOLDOUT) if shown[arm].any()
        }
        return {"all": _ratios(won.sum(axis=0), total), **arms}

    rates, values = for_each_trial(tallies.conversions), {} if tallies.value is None else for_each_trial(tallies.value)
    shares = {}
    for column, codes in zip(catalog.columns, tallies.codes.T, strict=True):
        if column.is_slot:
            counts = summed(codes, len(column.values) + 1, tallies.impressions)[1:]
            shares[column.name] = {name: _ratios(row, total) for name, row in zip(column.values, counts, strict=True)}
    starts = (periods[first] * (1 if dated else -1)).tolist()
    names = [labels[-1 - start] if labels and not dated else period_text(start) for start in starts]
    return Timeline(dated, names, total.astype(np.int64).tolist(), rates, shares, values)


def delay_curve(histogram: Sequence[tuple[int, int]], window_ms: int) -> DelayCurve | None:
    """From (bin's upper end in ms, conversions). What the window cuts off is a guess from how its end tails off."""
    total = sum(count for _, count in histogram)
    if not total:
        return None
    bins = sorted(histogram)
    ends = np.minimum([0, *(end for end, _ in bins)], window_ms)
    arrived = np.cumsum([0, *(count for _, count in bins)])
    middle, last = np.diff(np.interp(np.array([1, 2, 3]) * window_ms / 3, ends, arrived, right=total))
    # Conversions are taken to go on falling, for each third of a window, by the ratio of the last third to the middle
    # one. Under 20 conversions cannot measure that ratio, so a half is assumed.
    decay = 0.5 if middle + last < 20 else last / max(middle, 1)
    beyond = last * decay / (1 - decay) if decay < 0.9 else None
    curve = [(end, count / total) for end, count in zip(ends[1:].tolist(), arrived[1:].tolist(), strict=True)]
    median_ms = float(np.interp(total / 2, arrived, ends))
    return DelayCurve(window_ms, curve, median_ms, None if beyond is None else float(beyond / (total + beyond)))


def _ratios(parts: Array, wholes: Array) -> list[float | None]:
    return [part / whole if whole else None for part, whole in zip(parts.tolist(), wholes.tolist(), strict=True)]
