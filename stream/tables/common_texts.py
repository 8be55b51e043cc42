"""The spellings of a table's common texts. Of all others only hashes are kept, since they might single somebody out."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from stream.arrays import Array, Readings
from stream.experiment.bins import LEAST_ANONYMOUS, LEAST_VISITORS, MOST_TEXTS
from stream.experiment.catalog import MOST_BINS, Catalog
from stream.experiment.columns import Column
from stream.experiment.readings import text_reading
from stream.grouping import sums
from stream.records.trials import Trials
from stream.tables.context_cells import readings_by_column
from stream.tables.fields import MISSING
from stream.tables.header import Header
from stream.tables.visitors import MOST_KINDS, are_kinds

_LONGEST_SPELLING = 100  # characters
_MOST_PASSED = 10_000
# Of the impressions. Each is about half of what a text needs to get a bin: from the learner, and in a report.
_LEAST_STORED, _LEAST_REPORTED = 1 / 2_000, 1 / 12_000


def with_common_texts(
    catalog: Catalog,
    trials: Trials,
    header: Header,
    rows: Iterable[list[str]],
    text: Callable[[str], str],
    *,
    stored: bool,
) -> Iterator[Column]:
    """Each text key with its common values. `rows` are those that gave the trials, and `text` gives a cell's text."""
    most = min(MOST_TEXTS, MOST_BINS // max(len(catalog.bins), 1)) if stored else 2 * MOST_TEXTS
    impressions = int(trials.impressions.sum())
    least = max(LEAST_VISITORS, impressions * (_LEAST_STORED if stored else _LEAST_REPORTED))
    if stored and (trials.visitor is None or not trials.visitor.all()):
        least = max(least, LEAST_ANONYMOUS)
    keys = {
        place: _Spellings(_commonest(readings, trials.impressions, least)[:most])
        for place, readings in readings_by_column(catalog, trials).items()
        if catalog.columns[place].kind == "text"
    }
    waiting, visitors = [(header.columns[place], key) for place, key in keys.items() if key.wanted], set[str]()
    for row in rows if waiting else ():
        visitor = "" if header.visitor is None else row[header.visitor].strip()
        visitor = "" if visitor.lower() in MISSING else visitor
        if visitor and len(visitors) <= MOST_KINDS:
            visitors.add(visitor)
        for place, key in waiting:
            if row[place] not in key.passed:
                key.meet(row[place], text, visitor)
                waiting = waiting if key.wanted else [each for each in waiting if each[1].wanted]
        if not waiting:
            break
    has_ids = header.is_export or not are_kinds(len(visitors), impressions)
    for place, key in keys.items():
        found = {reading: name for reading, name in key.found.items() if not (has_ids and reading in key.wanted)}
        yield Column.with_bins(catalog.columns[place].name, "text", list(found)).spelled(found)


def _commonest(readings: Readings, impressions: Array, least: float) -> list[int]:
    distinct, which = np.unique(readings, return_inverse=True)
    counts = sums(which, impressions) * (distinct != 0)
    return list(distinct[np.argsort(-counts, stable=True)[: np.count_nonzero(counts >= least)]].tolist())


class _Spellings:
    """A text is `wanted` until enough visitors have been met with it, or a row that names no visitor."""

    def __init__(self, readings: list[int]) -> None:
        self.wanted = {reading: set[str]() for reading in readings}
        self.found: dict[int, str] = {}
        self.passed: set[str] = set()  # cells that need not be read again

    def meet(self, cell: str, read: Callable[[str], str], visitor: str) -> None:
        text = read(cell)
        if (visitors := self.wanted.get(reading := text_reading(text))) is None:
            if len(self.passed) < _MOST_PASSED:
                self.passed.add(cell)
        else:
            if len(text := text.strip()) <= _LONGEST_SPELLING and text.isprintable():
                self.found.setdefault(reading, text)
            visitors.add(visitor)
            if not visitor or len(visitors) >= LEAST_VISITORS:
                del self.wanted[reading]
