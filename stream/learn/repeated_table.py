"""Refusing a table whose visitors were imported before, in another form.

The very same table is known by its digest. One that has other periods, context or outcomes, or that only overlaps, is
known by its impressions: random traffic never gives each variant exactly as many twice.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from stream.arrays import Floats, Hashes
from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.grouping import sums
from stream.hashing import hash_rows
from stream.records.pages import Page
from stream.records.trials import Trials

_SURE = 10.0  # nats against chance, such as three equal counts of about a thousand
_ROUND = 50  # a multiple of this may have been planned, and so can be the same in two tests


def check_not_imported(table: Trials, catalog: Catalog, record: Iterable[Page], place: str) -> None:
    """Raises InputError if a table in the record has the same counts by variant, in all or in periods of both."""
    own = [_counts(table, catalog, by_period=by_period) for by_period in (False, True)]
    earlier = defaultdict[str, list[Floats]](lambda: [np.zeros_like(counts) for _, counts in own])
    for page in (page for page in record if page.table):
        for by_period, (cells, _) in enumerate(own):
            found, counts = _counts(page.trials, catalog, by_period=bool(by_period))
            _, in_own, in_page = np.intersect1d(cells, found, assume_unique=True, return_indices=True)
            earlier[page.table][by_period][:, in_own] += counts[:, in_page]
    for in_all, in_periods in earlier.values():
        if _are_the_same(own[0][1], in_all):
            raise InputError(
                f"{place}: gives each variant as many impressions as a table that was imported before, so its "
                "visitors would count twice; to replace that table, `reset` the experiment first"
            )
        if _are_the_same(own[1][1], in_periods):
            raise InputError(
                f"{place}: repeats periods of a table that was imported before, whose visitors would count twice; "
                "import only the new rows"
            )


def _counts(trials: Trials, catalog: Catalog, *, by_period: bool) -> tuple[Hashes, Floats]:
    """A hash for each variant, or for each in each period. Then a row of their impressions, and one of conversions."""
    cells, counts = [], []
    for slot in (place for place, column in enumerate(catalog.columns[: trials.codes.shape[1]]) if column.is_slot):
        columns = [np.full(len(trials), slot), trials.codes[:, slot], trials.period * by_period]
        distinct, cell = np.unique(hash_rows(columns), return_inverse=True)
        cells.append(distinct)
        counts.append([sums(cell, trials.impressions), sums(cell, trials.conversions)])
    return np.concatenate(cells), np.concatenate(counts, axis=1, dtype=np.float64)


def _are_the_same(own: Floats, earlier: Floats) -> bool:
    """A count of n is repeated by chance about once in √n. Equal counts of one table may have one cause."""
    equal = (own == earlier) & (own[0] == earlier[0])
    if 2 * equal[0].sum() < np.count_nonzero(earlier[0]):
        return False
    repeated = np.unique(own[equal & (own % _ROUND != 0)])
    return bool(np.log(repeated).sum() / 2 > _SURE)
