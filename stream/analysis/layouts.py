"""The layouts that may be served today, and which of them are worth a closer look."""

import math

import numpy as np

from stream.analysis.design import Design
from stream.arrays import Codes, Flags, Floats, Singles
from stream.decide.search import Search, best_layouts
from stream.experiment.allowed import allowed_layouts
from stream.experiment.file import Experiment, Layout

_MAX_LISTED = 1_024
_SAMPLE = 400
_CHUNK_DRAWS = 100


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

    def contenders(self, weights: Singles, shares: Floats) -> Codes:
        """Layouts among which is the best for each row of weights, for an audience with these shares."""
        if self._listed:
            return self.typical
        design = self._design
        found = [
            best_layouts(
                self._experiment, design.features, design.as_features(design.with_average_context(part, shares))
            )
            for part in np.array_split(weights, -(-len(weights) // _CHUNK_DRAWS))
        ]
        return np.unique(np.concatenate(found), axis=0)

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
