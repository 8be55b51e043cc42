"""Made-up values for "number" and "text" keys.

A world's truth depends on a few bins of each such key. A visitor gets a value from within their bin, and the learner
sees only the value, so it has to find the bins as it would on a site.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr, ndtri

from stream.arrays import Array, Codes, Readings
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.readings import number_readings, numbers_of, text_reading

_MEDIAN = 50.0  # numbers are log-normal, like baskets
_THRESHOLDS = (25, 50, 100)
_TEXTS = ("north", "south", "east")
_ZIPF = 1.3  # for all other texts


def with_true_bins(catalog: Catalog) -> Catalog:
    def binned(key: Column) -> Column:
        if key.kind == "number":
            return Column.with_bins(key.name, key.kind, number_readings(_THRESHOLDS).tolist())
        names = {text_reading(text): text for text in _TEXTS}
        return Column.with_bins(key.name, key.kind, list(names)).spelled(names)

    return catalog.with_bins(map(binned, catalog.bins))


def drawn_contexts(catalog: Catalog, rows: Codes, rng: np.random.Generator) -> list[dict[str, object]]:
    """What a site would send for each of these rows, which have a code for every key."""
    keys = dict(_drawn(catalog, rows, rng))
    return [{key.name: values.item(row) for key, values in keys.items()} for row in range(len(rows))]


def drawn_readings(catalog: Catalog, rows: Codes, rng: np.random.Generator) -> Readings | None:
    """The same, as trials store it."""
    if not catalog.bins:
        return None
    return np.column_stack(
        [key.readings_of(values.tolist()) for key, values in _drawn(catalog, rows, rng) if key.is_binned]
    )


def _drawn(catalog: Catalog, rows: Codes, rng: np.random.Generator) -> Iterator[tuple[Column, Array]]:
    for key, codes in zip(catalog.columns, rows.T, strict=True):
        if key.kind == "number":
            ends = np.r_[0.001, numbers_of(key.edges), 1e6]
            shares = ndtr(np.log(ends / _MEDIAN))
            numbers = _MEDIAN * np.exp(ndtri(rng.uniform(shares[codes - 1], shares[codes])))
            yield key, np.maximum(np.floor(100 * numbers) / 100, ends[codes - 1].round(2))
        elif not key.is_slot:
            values = np.array(key.values, object)[codes - 1]
            if key.kind == "text":
                rare = codes > len(key.edges)
                values[rare] = [f"place {rank}" for rank in rng.zipf(_ZIPF, int(rare.sum()))]
            yield key, values
