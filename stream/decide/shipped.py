"""Which shipped layout each visitor gets."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from stream.arrays import Codes, Ints, Readings
from stream.decide.search import Search
from stream.experiment.columns import Column
from stream.experiment.file import Layout
from stream.experiment.readings import text_reading
from stream.experiment.shipping import Range
from stream.jit import kernel
from stream.records.snapshot import Snapshot


class ShippedLayouts:
    """`picks` has a row for each rule by context, and a last one for the layout that everyone else gets.

    The learner's bins need not end where the rules' ranges do. So `catalog` is the snapshot's with a further column
    for each number or text key that the rules name, whose bins are the rules' own. Contexts are coded with that.
    """

    def __init__(self, layout: Layout, snapshot: Snapshot, search: Search) -> None:
        rules, columns = snapshot.shipped_by_context, list(snapshot.catalog.columns)
        self.picks: Ints = np.array([search.picks_of(each) for each in (*(rule.layout for rule in rules), layout)])
        self._from_bins: list[tuple[int, Codes]] = []
        places, bounds = [], []
        for place, column in enumerate(snapshot.catalog.columns):
            if wanted := [rule.context[column.name] for rule in rules if column.name in rule.context]:
                own = column
                if column.is_binned:
                    columns.append(own := _binned_for(column, wanted))
                    self._from_bins.append((place, own.bins_of(_a_reading_of_each_bin(column))))
                places.append(len(columns) - 1 if column.is_binned else place)
                anything = 0, len(own.values)
                bounds.append([_codes(own, r.context[own.name]) if own.name in r.context else anything for r in rules])
        self.catalog = replace(snapshot.catalog, columns=tuple(columns))
        self._places = np.array(places, np.int64)
        self._bounds = np.array(bounds, np.int64).reshape(len(places), len(rules), 2)

    def rules_of(self, contexts: Codes) -> Ints:
        """For each row of context codes, its row in `picks`.

        A simulation gives the snapshot's codes alone. Each of its bins then counts as the least value in it.
        """
        if contexts.shape[1] < len(self.catalog.columns):
            contexts = np.column_stack([contexts, *(codes[contexts[:, place]] for place, codes in self._from_bins)])
        rules = np.empty(len(contexts), np.int64)
        _first_matches(contexts, self._places, self._bounds, rules)
        return rules


def _binned_for(column: Column, wanted: Sequence[str | Range | None]) -> Column:
    edges = {end for each in wanted if isinstance(each, Range) for end in each.readings}
    edges |= {text_reading(each) for each in wanted if isinstance(each, str)}
    return Column.with_bins(column.name, column.kind, sorted(edges - {0}), missing=True)


def _a_reading_of_each_bin(column: Column) -> Readings:
    """By code, from 0. The reading 1 is below every number, and stands for a rare text."""
    own = [1, *column.edges] if column.kind == "number" else [*column.edges, 1]
    return np.array([0, *own, 0], np.uint32)


def _codes(column: Column, wanted: str | Range | None) -> tuple[int, int]:
    """The first and the last that match."""
    if not isinstance(wanted, Range):
        return column.code_of(wanted), column.code_of(wanted)
    low, high = wanted.readings
    return column.edges.index(low) + 2 if low else 1, (column.edges.index(high) if high else len(column.edges)) + 1


@kernel
def _first_matches(contexts: Codes, places: Ints, bounds: Ints, out: Ints) -> None:
    """`bounds` has each rule's first and last code, for each of these columns. No match gives the number of rules."""
    for row in range(len(contexts)):
        out[row] = bounds.shape[1]
        for rule in range(bounds.shape[1]):
            for key in range(len(places)):
                if not bounds[key, rule, 0] <= contexts[row, places[key]] <= bounds[key, rule, 1]:
                    break
            else:
                out[row] = rule
                break
