"""The layouts that may be served today, and which of them are worth a closer look."""

import copy
import math
from collections.abc import Callable, Iterator

import numpy as np

from stream.analysis.design import Design
from stream.arrays import Codes, Flags, Floats, Singles
from stream.decide.search import Search, best_layouts
from stream.experiment.allowed import allowed_layouts, coded_rules, forbidden
from stream.experiment.file import Experiment, Layout

_MAX_LISTED = 1_024
_SAMPLE = 400
_CHUNK_DRAWS = 100
_PENALTY = 100.0  # on the weight of a variant that the search should avoid


class Layouts:
    """`typical` is every allowed layout or, where there are too many to list, a uniform sample of them."""

    def __init__(self, experiment: Experiment, design: Design) -> None:
        self._experiment, self._design = experiment, design
        catalog = design.catalog
        self.columns = {column.name: index for index, column in enumerate(catalog.columns)}
        self.retired: Flags = np.array(
            [c.is_slot and name not in experiment.slots.get(c.name, ()) for c in catalog.columns for name in c.values]
        )
        self._listed = math.prod(map(len, experiment.slots.values())) <= _MAX_LISTED
        self.typical = self._all() if self._listed else self._sample()
        self.control = None if experiment.control_layout is None else catalog.encode(experiment.control_layout)
        self._allows: Callable[[Codes], Flags] | None = None

    def restricted(self, allows: Callable[[Codes], Flags], avoided: Flags) -> "Layouts":
        """Only the layouts that `allows` passes, as it must the control. The `avoided` variants count as retired."""
        other, passed = copy.copy(self), allows(self.typical)
        other._allows, other.retired = allows, self.retired | avoided
        other.typical = self.typical[passed] if passed.any() else np.array([self.control])
        return other

    def contenders(self, weights: Singles, shares: Floats) -> Codes:
        """Layouts among which is the best for each row of weights, for an audience with these shares."""
        if self._listed:
            return self.typical
        design = self._design
        if self._allows:
            weights = weights.copy()
            weights[:, np.flatnonzero(self.retired)] -= _PENALTY
        found = [
            best_layouts(
                self._experiment, design.features, design.as_features(design.with_average_context(part, shares))
            )
            for part in np.array_split(weights, -(-len(weights) // _CHUNK_DRAWS))
        ]
        rows = np.unique(np.concatenate(found), axis=0)
        if self._allows is None or self._allows(rows).all():
            return rows
        # The search knows nothing of variants that break a guardrail only together, so look next to its favourite.
        rows = np.unique(np.vstack([rows, self.typical, *(codes for _, _, codes in self.swaps(found[0][0]))]), axis=0)
        rows = rows[~forbidden(rows, coded_rules(self._experiment, design.catalog))]
        return rows[self._allows(rows)]

    def swaps(self, layout: Codes) -> Iterator[tuple[str, str, Codes]]:
        """Each of today's variants that the layout lacks, by slot and name, and the layout with it swapped in."""
        for slot, names in self._experiment.slots.items():
            column = self.columns[slot]
            for name in names:
                if (code := self._design.catalog.columns[column].codes[name]) != layout[column]:
                    swapped = layout.copy()
                    swapped[column] = code
                    yield slot, name, swapped

    def level(self, slot: str, variant: str) -> int:
        column = self.columns[slot]
        return int(self._design.first_level[column]) + self._design.catalog.columns[column].codes[variant] - 1

    def having(self, layouts: Codes, marked: Flags) -> Flags:
        """Which layouts have one of the marked levels."""
        return np.asarray((marked[self._design.first_level[:-1] + layouts - 1] & (layouts > 0)).any(axis=1))

    def named(self, codes: Codes) -> Layout:
        columns = self._design.catalog.columns
        return {
            slot: columns[self.columns[slot]].values[codes[self.columns[slot]] - 1] for slot in self._experiment.slots
        }

    def _all(self) -> Codes:
        rows = allowed_layouts(self._experiment, self._design.catalog)
        return rows if len(rows) else self._sample()  # which raises the error for rules that leave no layout

    def _sample(self) -> Codes:
        search = Search.of(self._experiment, self._design.features)
        picks = search.uniform(np.arange(_SAMPLE, dtype=np.uint64), search.everything)
        return search.codes(picks, search.checked(None, _SAMPLE))
