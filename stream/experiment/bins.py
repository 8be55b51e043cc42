"""Fits the bins of "number" and "text" keys to a sample of trials.

Numbers are cut into ranges that hold about as many trials each, so scale, skew and outliers do not matter. Each common
text gets a bin, and the rest share one. Outcomes play no part, so bins cannot be fitted to noise.
"""

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Decimal
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Ints, Readings
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.readings import number_readings, number_text

LEAST_VISITORS = 8  # of the sample, for a text to be common; a rarer one might single somebody out
LEAST_ANONYMOUS = 200  # impressions that count as much when they name no visitor, since they may be one person's
MOST_TEXTS = 256
_FIRST_TEXTS, _TRIALS_FOR_A_TEXT = 24, 500
_LEAST_IN_RANGE = 6  # rows of the sample
# Neighbouring ranges share strength in the model, so narrow ones lose nothing. But it links every two ranges of a key,
# for each variant, so a page with many numbers or variants gets fewer.
_FEWEST_RANGES, _MOST_RANGES, _MOST_RANGE_LINKS = 8, 48, 42_000
# New bins mean learning every trial again. So old ones are kept unless the new are this many times as many, or
# tell trials apart better by this many nats.
_MORE_BINS, _MORE_ENTROPY = 1.4, 0.15


class ReadingsSample(NamedTuple):
    readings: Readings  # a row for each trial, and a column for each binned key
    visitors: Array  # 0 where there is none
    trials: int  # how many it was drawn from


def fitted(catalog: Catalog, sample: ReadingsSample, room: int) -> Catalog:
    """With at most `room` bins for each binned key. Those that it has are kept while they serve about as well."""
    columns = list(catalog.columns)
    series = sum(c.kind == "number" for c in columns) * (1 + sum(len(c.values) for c in columns if c.is_slot))
    most_ranges = min(max(math.isqrt(_MOST_RANGE_LINKS // max(series, 1)), _FEWEST_RANGES), _MOST_RANGES)
    for readings, place in zip(sample.readings.T, catalog.binned_places, strict=False):
        old, given = columns[place], readings != 0
        missing = int(np.count_nonzero(~given)) >= LEAST_VISITORS
        if old.kind == "number":
            most = min(round(2 * sample.trials ** (1 / 3)), most_ranges, room - missing)
            edges, lacking = _range_edges(readings[given], most), False
        else:
            most = min(_FIRST_TEXTS + sample.trials // _TRIALS_FOR_A_TEXT, MOST_TEXTS, room - missing - 1)
            texts, visitors = common_texts(readings[given], sample.visitors[given], most)
            # Which of the rarest get a bin is a matter of chance, and no reason to change.
            clearly_common = texts[visitors >= 2 * (visitors[-1] if len(texts) == most else LEAST_VISITORS)]
            edges, lacking = texts.tolist(), not set(clearly_common.tolist()) <= set(old.edges)
        new = Column.with_bins(old.name, old.kind, edges, missing=missing)
        if lacking or len(old.values) > room or _is_better(new, old, readings):
            columns[place] = new
    return catalog.with_bins(columns)


def _is_better(new: Column, old: Column, readings: Readings) -> bool:
    def entropy(column: Column) -> float:
        shares = np.unique_counts(column.bins_of(readings)).counts / len(readings)
        return float(-(shares * np.log(shares)).sum())

    if len(new.values) >= _MORE_BINS * len(old.values) or (new.missing_code and not old.missing_code):
        return True
    return entropy(new) > entropy(old) + _MORE_ENTROPY


def common_texts(readings: Readings, visitors: Array, most: int) -> tuple[Readings, Ints]:
    """The commonest first, with how many visitors had each. Every trial with no visitor counts as another one."""
    known = visitors != 0
    pairs = np.unique(readings[known].astype(np.uint64) << np.uint64(32) | visitors[known].astype(np.uint64))
    texts, counts = np.unique_counts(np.concatenate([(pairs >> np.uint64(32)).astype(np.uint32), readings[~known]]))
    order = np.lexsort((texts, -counts))[: min(most, np.count_nonzero(counts >= LEAST_VISITORS))]
    return texts[order], counts[order]


def safe_to_spell(bins: Sequence[Column], sample: ReadingsSample) -> set[int]:
    """The readings of the texts that so many people have had that they single nobody out."""
    known, safe = sample.visitors != 0, set[int]()
    least_rows = max(LEAST_VISITORS, LEAST_ANONYMOUS * len(known) / max(sample.trials, 1))
    for column, readings in zip(bins, sample.readings.T, strict=False):
        if column.kind != "text":
            continue
        safe.update(common_texts(readings[known], sample.visitors[known], len(known))[0].tolist())
        anonymous, anonymous_rows = np.unique_counts(readings[~known])
        safe.update(anonymous[anonymous_rows >= least_rows].tolist())
    return safe


def _range_edges(readings: Readings, most: int) -> list[int]:
    """A value that fills several ranges, as zero often does, counts as one, so the rest still get their share."""
    values, counts = np.unique(readings, return_counts=True)
    size = len(readings) / most
    for _ in range(64):
        size = max(np.minimum(counts, size).sum() / most, _LEAST_IN_RANGE)
    filled = np.minimum(counts, size).cumsum()
    ranges = min(round(filled[-1] / size), most, len(values)) if len(values) else 0
    edges = set()
    for target in np.arange(1, ranges) * (filled[-1] / ranges) if ranges else ():
        distance = np.abs(filled[:-1] - target)  # for a cut after each value
        near = np.flatnonzero(distance <= max(size / 4, distance.min()))
        edges.add(roundest(int(values[near[0]]), int(values[near[-1] + 1])))
    return sorted(edges)


@lru_cache(maxsize=16_384)  # a trainer that reads the record again fits the same bins again
def roundest(above: int, at_most: int) -> int:
    """The reading between these two whose number has the fewest digits, so that people can read the ranges."""
    low, high = Decimal(number_text(above)), Decimal(number_text(at_most))
    first = math.ceil(math.log10(max(abs(low), abs(high)))) + 1
    steps = [Decimal(digit).scaleb(power) for power in range(first, first - 10, -1) for digit in (5, 1)]
    middle = (low + high) / 2
    for step in steps:
        below = (middle / step).to_integral_value(ROUND_FLOOR) * step
        for near in sorted([below, below + step], key=lambda each: abs(each - middle)):
            if low < near <= high and above < (reading := number_readings([near])[0]) <= at_most:
                return int(reading)
    return at_most
