"""Numbers whatever can have a fall in conversions, so that the evidence on all of them is one table.

In order, the subjects are:

1. The page.
2. Each code of each of the catalog's columns. A code 0 is never blamed, so it also stands for no subject.
3. Each known fall that is confined to a segment of the visitors.
4. Runs of neighbouring ranges of each number key, since one range has too few conversions to judge.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from stream.arrays import Codes, Flags, Floats, Ints
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column, range_text
from stream.experiment.file import spell
from stream.experiment.spans import MAX_TIME_MS
from stream.learn.selection import trials_of
from stream.records.reactions import BrokenSpan, Choice, Fall, Segment
from stream.records.trials import Trials

PAGE = 0  # the subject that every trial has
_INNER_PARTS = 12  # a run that reaches neither end of its key starts and stops at these fractions of the ranges


class Subjects:
    def __init__(self, catalog: Catalog, falls: Sequence[Fall]) -> None:
        self._catalog, columns = catalog, catalog.columns
        self._places = {column.name: place for place, column in enumerate(columns)}
        sizes = [len(column.values) + 1 for column in columns]
        self._firsts: Ints = np.cumsum([1, *sizes])[:-1]  # each column's code 0
        self._confined = [fall for fall in falls if fall.context and self._has_names(fall)]
        self._of_confined = {fall.subject: number for number, fall in enumerate(self._confined, 1 + sum(sizes))}
        runs = [first + run for first, column in zip(self._firsts, columns, strict=True) for run in _runs(column)]
        self.runs: Ints = np.array(runs, np.int64).reshape(-1, 2)  # the subjects of each one's first and last range
        self.count = 1 + sum(sizes) + len(self._confined) + len(runs)

        self.is_variant: Flags = np.zeros(self.count, np.bool_)
        self.is_context: Flags = np.zeros(self.count, np.bool_)  # but for those that are known to have stopped
        for first, column in zip(self._firsts + 1, columns, strict=True):
            (self.is_variant if column.is_slot else self.is_context)[first : first + len(column.values)] = True
        self.ratios: Floats = np.ones(self.count)  # of their known falls
        for fall in filter(self._has_names, falls):
            self.ratios[self.of_fall(fall)] = fall.ratio
            if fall.kind == "context" and fall.context and fall.is_stop:
                self.is_context[self.within(fall.context)] = False
        self._is_range: Flags = np.zeros(self.count, np.bool_)
        self._is_range[self.runs.ravel()] = self.is_context[self.runs.ravel()]
        so_far = self.is_context.cumsum()
        self.is_context[self.count - len(runs) :] = so_far[self.runs[:, 1]] > so_far[self.runs[:, 0] - 1]

    def of_fall(self, fall: Fall) -> int | None:
        """A fall that has only just been found has the subject that it had in the probe."""
        return self._of_confined.get(fall.subject, self.of_variant(fall.slot, fall.variant))

    def of_variant(self, slot: str, variant: str) -> int | None:
        """None if the catalog lacks it. No slot at all is the page."""
        if not slot:
            return PAGE
        place = self._places.get(slot)
        code = None if place is None else self._catalog.columns[place].codes.get(variant)
        return None if place is None or code is None else int(self._firsts[place]) + code

    def of_trials(self, trials: Trials, codes: Codes) -> Ints:
        """For each trial, one for each column and one for each confined fall. `codes` are the trials', binned."""
        numbers: Ints = np.full((len(codes), codes.shape[1] + len(self._confined)), self._firsts[0])
        numbers[:, : codes.shape[1]] = codes + self._firsts
        for place, fall in enumerate(self._confined, codes.shape[1]):
            inside = trials_of(self.span_of(fall), trials)
            numbers[inside, place] = self._of_confined[fall.subject]
            if fall.kind == "variant":  # they say nothing of how the variant does elsewhere
                numbers[inside, self._places[fall.slot]] = self._firsts[0]
        return numbers

    def span_of(self, fall: Fall) -> BrokenSpan:
        """The trials of a fall that goes on."""
        names, readings = [(fall.slot, fall.variant)] if fall.slot else [], None
        if fall.context and fall.context.bounds:
            readings = self._catalog.binned_places.index(self._places[fall.context.key]), fall.context.bounds
        elif fall.context:
            names.append((fall.context.key, fall.context.value))
        codes = tuple((self._places[name], self._column(name).codes[value]) for name, value in names)
        return BrokenSpan(fall.subject, codes, fall.start_ms, MAX_TIME_MS, readings)

    def within(self, segment: Segment) -> Ints:
        """The context values or bins that have any of its visitors."""
        codes = segment.codes(self._catalog)
        return np.array([self._firsts[self._places[segment.key]] + code for code in codes], np.int64)

    def variant(self, number: int) -> Choice:
        column, code = self._column_and_code(number)
        return column.name, column.values[code - 1]

    def segment(self, number: int, silent: Flags) -> Segment:
        """The visitors of a context value, a bin or a run. `silent` marks the subjects that have stopped with it."""
        run = number - (self.count - len(self.runs))
        ends = _fitted(self.runs[run], silent & self._is_range) if run >= 0 else (number, number)
        (column, first), (_, last) = map(self._column_and_code, ends)
        if not column.is_binned:
            return Segment(column.name, column.values[first - 1])
        edges = (0, *column.edges, 0)
        name = column.values[first - 1] if first == last else range_text(edges[first - 1], edges[last])
        return Segment(column.name, name, column.bounds_of(first, last))

    def spelled(self, number: int) -> str:
        return spell(dict([self.variant(number)]))

    def _has_names(self, fall: Fall) -> bool:
        """A catalog lacks the names of an edit until it has had a trial with them."""
        has_context = fall.context is None or len(self.within(fall.context)) > 0
        return has_context and self.of_variant(fall.slot, fall.variant) is not None

    def _column(self, name: str) -> Column:
        return self._catalog.columns[self._places[name]]

    def _column_and_code(self, number: int) -> tuple[Column, int]:
        place = int(self._firsts.searchsorted(number, "right")) - 1
        return self._catalog.columns[place], number - int(self._firsts[place])


def _fitted(run: Ints, silent: Flags) -> tuple[int, int]:
    """A run's ends are rough. They move to those of a row of silent ranges, if that fills most of it."""
    first, last = run.tolist()
    starts, stops = np.flatnonzero(np.diff(silent, prepend=False, append=False)).reshape(-1, 2).T
    shared = np.minimum(stops, last + 1) - np.maximum(starts, first)
    if 2 * shared.max(initial=0) <= last + 1 - first:
        return first, last
    return int(starts[shared.argmax()]), int(stops[shared.argmax()]) - 1


def _runs(column: Column) -> Iterator[Ints]:
    """The codes of each one's first and last range. Faults often begin at a threshold, so every tail is a run."""
    ranges = len(column.edges) + 1 if column.kind == "number" else 0
    inner = sorted({round(ranges * part / _INNER_PARTS) for part in range(1, _INNER_PARTS)})
    cuts = {*combinations(inner, 2), *(pair for cut in range(ranges) for pair in ((0, cut), (cut, ranges)))}
    return (np.array([below + 1, last]) for below, last in sorted(cuts) if 1 < last - below < ranges)
