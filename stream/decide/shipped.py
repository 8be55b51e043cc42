"""Which shipped layout each visitor gets."""

import numpy as np

from stream.arrays import Codes, Ints
from stream.decide.search import Search
from stream.experiment.file import Layout
from stream.jit import kernel
from stream.records.snapshot import Snapshot


class ShippedLayouts:
    """`picks` has a row for each rule by context, and a last one for the layout that everyone else gets."""

    def __init__(self, layout: Layout, snapshot: Snapshot, search: Search) -> None:
        rules = snapshot.shipped_by_context
        self.picks: Ints = np.array([search.picks_of(each) for each in (*(rule.layout for rule in rules), layout)])
        wanted = np.zeros((len(rules), len(snapshot.catalog.columns)), np.uint16)
        for row, rule in zip(wanted, rules, strict=True):
            row[:] = snapshot.catalog.encode({}, rule.context)
        self._columns = np.flatnonzero(wanted.any(axis=0))
        self._wanted = np.ascontiguousarray(wanted[:, self._columns])

    def rules_of(self, contexts: Codes) -> Ints:
        """For each row of context codes, its row in `picks`."""
        rules = np.empty(len(contexts), np.int64)
        _first_matches(contexts, self._columns, self._wanted, rules)
        return rules


@kernel
def _first_matches(contexts: Codes, columns: Ints, wanted: Codes, out: Ints) -> None:
    """`wanted` has each rule's codes in these columns, where 0 matches any. No match gives the number of rules."""
    for row in range(len(contexts)):
        out[row] = len(wanted)
        for rule in range(len(wanted)):
            for place in range(len(columns)):
                if wanted[rule, place] and wanted[rule, place] != contexts[row, columns[place]]:
                    break
            else:
                out[row] = rule
                break
