"""A table's column of visitors. Ids become 32 bits of their hash as they are read, as those of events do."""

import re
from collections.abc import Iterator

import numpy as np

from stream.analysis.tallies import VisitorSample
from stream.arrays import Array
from stream.events.ids import hash_ids, short_hashes
from stream.records.trials import Trials
from stream.tables.fields import MISSING, shown

_EXPORTED = re.compile(r"[0-9]{1,10}")
MOST_KINDS, _MANY_IMPRESSIONS = 10, 100


class Visitors:
    """Give it each chunk's cells for `hashes`, and then its trials for `sample`."""

    def __init__(self, title: str, columns: int, exported: bool) -> None:
        self._title, self._exported = title, exported
        self.sample = VisitorSample(columns)
        self._distinct, self._impressions = set[int](), 0

    def hashes(self, cells: list[str], impressions: Array) -> Array:
        """0 where there is no visitor. The numbers of an export are hashes already."""
        cells = ["" if cell.lower() in MISSING else cell for cell in map(str.strip, cells)]
        hashes = short_hashes(hash_ids(cells))
        if self._exported:
            numbers = np.array([int(cell) if _EXPORTED.fullmatch(cell) else 0 for cell in cells])
            hashes = np.where((numbers > 0) & (numbers < 2**32), numbers, hashes).astype(np.uint32)
        if len(self._distinct) <= MOST_KINDS:
            self._distinct.update(hashes[hashes > 0].tolist())
        self._impressions += int(impressions[hashes > 0].sum())
        return hashes

    def visits(self) -> Trials:
        visits = self.sample.visits()
        return Trials.empty(visits.codes.shape[1]) if self._are_kinds() else visits

    def remarks(self) -> Iterator[str]:
        if self._are_kinds():
            yield f"column {shown(self._title)} is ignored: it has too few different values to be visitors' ids"

    def _are_kinds(self) -> bool:
        return not self._exported and are_kinds(len(self._distinct), self._impressions)


def are_kinds(distinct: int, impressions: int) -> bool:
    """Whether a column with so many different cells has kinds of visitor, such as "new" and "returning"."""
    return distinct <= MOST_KINDS and impressions >= _MANY_IMPRESSIONS
