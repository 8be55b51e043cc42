"""The layouts that may be served today, and which of them are worth a closer look."""

import copy
import math
from collections.abc import Callable, Iterator

import numpy as np

from stream.analysis.audience import Audience
from stream.analysis.design import Design
from stream.arrays import Codes, Flags, Singles
from stream.decide.search import Search, best_layouts
from stream.errors import InputError
from stream.experiment.allowed import allowed_layouts, coded_rules, forbidden
from stream.experiment.file import Experiment, Layout

_MAX_LISTED = 1_024  # layouts
_SAMPLE = 400  # layouts that stand for a larger page
_CHUNK_DRAWS = 100  # that are searched at a time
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

    @classmethod
    def seen(cls, experiment: Experiment, design: Design, unseen: Flags) -> "Layouts":
        """Without the variants that nobody saw, since nothing can be said of them, unless that leaves no layout.

        The variants of the control and the holdout stay.
        """
        every, holdout = cls(experiment, design), experiment.holdout
        gone = {(s, name) for s, names in experiment.slots.items() for name in names if unseen[every.level(s, name)]}
        for layout in (experiment.control, holdout and holdout.layout):
            gone -= set(layout.items() if layout else ())
        try:
            return cls(experiment.without(gone, holdout), design) if gone else every
        except InputError:
            return every

    def restricted(self, allows: Callable[[Codes], Flags], avoided: Flags) -> "Layouts":
        """Only the layouts that `allows` passes, as it must the control. The `avoided` variants count as retired."""
        other, passed = copy.copy(self), allows(self.typical)
        other._allows, other.retired = allows, self.retired | avoided
        other.typical = self.typical[passed] if passed.any() else np.array([self.control])
        return other

    def contenders(self, weights: Singles, audience: Audience, unseen: Flags) -> Codes:
        """`typical`, then layouts among which is the best for each row of weights, then the control.

        On a page too large to list, the first row is also searched in each context and without the unseen variants.
        """
        control = [] if self.control is None else [self.control]
        if self._listed:
            return np.vstack([self.typical, *control])
        design, weights = self._design, weights.copy()
        if self._allows:
            weights[:, np.flatnonzero(self.retired)] -= _PENALTY
        advisable = weights[:1].copy()
        advisable[:, np.flatnonzero(unseen)] -= _PENALTY

        def search(rows: Singles, contexts: Codes | None = None) -> Codes:
            return best_layouts(self._experiment, design.features, design.as_features(rows), contexts)

        shares, rows = audience.shares(design), np.vstack([advisable, weights])
        parts = np.array_split(rows, -(-len(rows) // _CHUNK_DRAWS))
        found = [search(design.with_average_context(part, shares)) for part in parts]
        if len(audience.codes) > 1:
            contexts = audience.codes[np.linspace(0, len(audience.codes) - 1, _CHUNK_DRAWS).astype(int)]
            drawn = weights[np.linspace(0, len(weights) - 1, _CHUNK_DRAWS).astype(int)]
            found += [search(each, contexts) - contexts for each in (advisable.repeat(_CHUNK_DRAWS, axis=0), drawn)]
        layouts = np.unique(np.concatenate(found), axis=0)
        if self._allows and not self._allows(layouts).all():
            # The search knows nothing of variants that break a guardrail only together, so look next to its favourite.
            layouts = np.unique(np.vstack([layouts, *(codes for _, _, codes in self.swaps(found[0][0]))]), axis=0)
            layouts = layouts[self.may_be_served(layouts)]
            layouts = layouts[self._allows(layouts)]
        return np.vstack([self.typical, layouts, *control])

    def may_be_served(self, layouts: Codes) -> Flags:
        return ~forbidden(layouts, coded_rules(self._experiment, self._design.catalog))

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
