"""Traffic and conversions over time, and how long conversions take."""

from collections.abc import Sequence

import numpy as np

from stream.analysis.result import DelayCurve, Timeline
from stream.arrays import Array, Floats, Ints
from stream.experiment.arm import Arm
from stream.experiment.catalog import Catalog
from stream.records.trials import PERIOD_MS, Trials, period_text

_MAX_POINTS = 48
_STEP_HOURS = (1, 3, 6, 24, 7 * 24, 28 * 24, 364 * 24, 3640 * 24)


def timeline(catalog: Catalog, trials: Trials, labels: Sequence[str] = ()) -> Timeline | None:
    """Over the dated periods, or else the labelled ones. None if there are not two of them."""
    dated = bool((trials.period > 0).any())
    kept = trials.period > 0 if dated else trials.period < 0
    trials = trials if kept.all() else trials[kept]
    periods, period = np.unique(np.abs(trials.period), return_inverse=True)
    if len(periods) < 2:
        return None
    if dated:
        steps = (hours * PERIOD_MS for hours in _STEP_HOURS)
        step = next(step for step in steps if len(np.unique(periods // step)) <= _MAX_POINTS)
    else:
        step = -(-int(periods[-1]) // _MAX_POINTS)
    _, first, point_of = np.unique(periods // step, return_index=True, return_inverse=True)
    starts = (periods[first] * (1 if dated else -1)).tolist()
    names = [labels[-1 - start] if labels and not dated else period_text(start) for start in starts]
    sums = sums_by_point(catalog, trials, point_of[period], len(first))
    return timeline_of(catalog, sums, names, dated=dated, with_value=trials.value is not None)


def sums_by_point(catalog: Catalog, trials: Trials, point: Ints, points: int) -> Floats:
    """A column for each point, given each trial's. The sums of more trials can be added to them.

    The rows are impressions, conversions and value by arm, and then impressions by each slot's codes.
    """

    def summed(kind: Array, kinds: int, counts: Array) -> Array:
        return np.bincount(kind.astype(np.int64) * points + point, counts, kinds * points).reshape(kinds, points)

    rows = [summed(trials.arm, len(Arm), each) for each in (trials.impressions, trials.conversions, trials.values)]
    for column, codes in zip(catalog.columns, trials.codes.T, strict=True):
        if column.is_slot:
            rows.append(summed(codes, len(column.values) + 1, trials.impressions)[1:])
    return np.vstack(rows, dtype=np.float64)


def timeline_of(catalog: Catalog, sums: Floats, names: list[str], *, dated: bool, with_value: bool) -> Timeline:
    """From what `sums_by_point` gave."""
    shown, won, value = sums[: 3 * len(Arm)].reshape(3, len(Arm), -1)
    total, variants = shown.sum(axis=0), iter(sums[3 * len(Arm) :])

    def for_each_trial(outcome: Array) -> dict[str, list[float | None]]:
        arms = (arm for arm in (Arm.BANDIT, Arm.HOLDOUT) if shown[arm].any())
        by_arm = {arm.name.lower(): _ratios(outcome[arm], shown[arm]) for arm in arms}
        return {"all": _ratios(outcome.sum(axis=0), total), **by_arm}

    slots = (column for column in catalog.columns if column.is_slot)
    shares = {slot.name: {name: _ratios(next(variants), total) for name in slot.values} for slot in slots}
    values = for_each_trial(value) if with_value else {}
    return Timeline(dated, names, total.astype(np.int64).tolist(), for_each_trial(won), shares, values)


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
