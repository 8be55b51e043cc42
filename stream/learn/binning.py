"""Decides which bins an experiment's "number" and "text" keys should have.

Bins are fitted again each time the trials have grown by a share, to a sample of all of them. Both the sample and the
moments go by the count of trials alone, so the same record gives the same bins however it is split into calls.

Early in a long window few trials have settled, or none. For as long as open trials are the greater part, bins that
were fitted with those too are preferred.
"""

import copy
from collections.abc import Iterable

import numpy as np

from stream.arrays import Floats, Ints, Packed
from stream.experiment.bins import ReadingsSample, fitted, safe_to_spell
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.revisions import Definition
from stream.hashing import hash_rows
from stream.records.checkpoint import BinningState
from stream.records.definitions import StoredCatalog
from stream.records.trials import Trials

_FIRST_FIT, _GROWTH, _LATER_GROWTH = 64, 1.5, 1.2
_SAMPLE_ROWS = 8_192
_ALL = 2**62


class Reservoir:
    """A fair sample of the trials so far, where a row with a count stands for that many.

    Trials are dealt in turn to the sample's places. The k-th that a place is dealt replaces its row with a chance of
    1/k. Each place knows which k is next to do so, so most trials cost nothing.
    """

    def __init__(self) -> None:
        self.trials = 0
        self._rows = np.zeros((0, 1), np.uint32)  # the visitor, and then the readings
        self._next: Ints = np.zeros(0, np.int64)  # for each place, the number of the trial that it takes next

    def add(self, trials: Trials, most: int) -> int:
        """Takes rows until it has had `most` trials in all, and returns how many rows that was."""
        ends = self.trials + trials.impressions.astype(np.int64).cumsum()
        ends = ends[: 1 + np.searchsorted(ends, most)]
        self.trials, keys = int(ends[-1]), 0 if trials.readings is None else trials.readings.shape[1]
        more = min(self.trials, _SAMPLE_ROWS) - len(self._next), max(0, 1 + keys - self._rows.shape[1])
        if any(more):
            self._next = np.concatenate([self._next, len(self._next) + np.arange(more[0])])
            self._rows = np.pad(self._rows, ((0, more[0]), (0, more[1])))
        while len(places := np.flatnonzero(self._next < self.trials)):
            taken = self._next[places]
            rows = np.searchsorted(ends, taken, "right")
            self._rows[places] = 0
            if trials.visitor is not None:
                self._rows[places, 0] = trials.visitor[rows]
            if trials.readings is not None:
                self._rows[places, 1 : 1 + keys] = trials.readings[rows]
            turn = np.minimum((taken // _SAMPLE_ROWS + 1) / _uniform(taken), 2.0**48).astype(np.int64)
            self._next[places] = turn * _SAMPLE_ROWS + places
        return len(ends)

    def sample(self) -> ReadingsSample:
        return ReadingsSample(self._rows[:, 1:], self._rows[:, 0], self.trials)

    def state(self) -> dict[str, Packed]:
        return {
            "trials": Packed.of(np.array([self.trials])),
            "rows": Packed.of(self._rows),
            "next": Packed.of(self._next),
        }

    def restore(self, state: dict[str, Packed]) -> None:
        self.trials = int(state["trials"].unpack(np.int64)[0])
        self._rows, self._next = state["rows"].unpack(np.uint32), state["next"].unpack(np.int64)


class Binning:
    """Give it the trials that count, in order."""

    def __init__(self) -> None:
        self._reservoir = Reservoir()
        self._settled: tuple[Column, ...] = ()
        self._with_open: tuple[Column, ...] = ()
        self._settled_trials = self._with_open_trials = 0  # how many each of those was fitted to
        self.spellable: set[int] = set()  # the readings of the texts that may be stored in the clear

    @property
    def wanted(self) -> tuple[Column, ...]:
        return self._with_open if self._with_open_trials > self._settled_trials else self._settled

    def learn(self, trials: Trials, definition: Definition, *, of_table: bool) -> None:
        while len(trials) and definition.catalog.binned_places:
            due = _next_fit(self._settled_trials)
            trials = trials[self._reservoir.add(trials, _ALL if of_table else due) :]
            if self._reservoir.trials >= due:
                self._settled = self._refitted(self._settled, self._reservoir, definition)
                self._settled_trials = self._reservoir.trials

    def add_keys(self, keys: int) -> None:
        """An edit has brought the binned keys up to so many. Earlier trials lack the new ones, so it samples anew."""
        self._reservoir, self._settled_trials = Reservoir(), 0
        if len(self._with_open) < keys:
            self._with_open_trials = 0

    def wants_open(self, count: int) -> bool:
        """Whether to pass so many open trials to `look_ahead`."""
        settled, fitted_to = self._reservoir.trials, max(self._settled_trials, self._with_open_trials)
        if not count:
            return self._with_open_trials > 0
        return count > settled and settled + count >= _next_fit(fitted_to)

    def look_ahead(self, open_trials: Iterable[Trials], count: int, definition: Definition) -> None:
        """Takes those that count, of so many open trials."""
        reservoir = copy.deepcopy(self._reservoir)
        for trials in filter(len, open_trials):
            # They come in order of arrival, which must leave no trace.
            reservoir.add(trials[np.argsort(hash_rows([trials.time_ms, *trials.row_columns()]))], _ALL)
        self._with_open = self._refitted(self.wanted, reservoir, definition) if reservoir.trials else self.wanted
        self._with_open_trials = count and self._reservoir.trials + count

    def afresh(self) -> "Binning":
        """For reading the record again from its start."""
        new = Binning()
        new._with_open, new._with_open_trials = self._with_open, self._with_open_trials
        new.spellable = self.spellable
        return new

    def state(self) -> BinningState | None:
        if not (self._reservoir.trials or self._with_open_trials):
            return None
        settled, with_open = (StoredCatalog.of(Catalog(columns)) for columns in (self._settled, self._with_open))
        fitted_to = self._settled_trials, self._with_open_trials
        return BinningState(self._reservoir.state(), settled, with_open, *fitted_to, sorted(self.spellable))

    def restore(self, state: BinningState | None) -> None:
        if state is not None:
            self._reservoir.restore(state.reservoir)
            self._settled, self._with_open = state.settled.opened().columns, state.with_open.opened().columns
            self._settled_trials, self._with_open_trials = state.settled_trials, state.with_open_trials
            self.spellable = set(state.spellable)

    def _refitted(self, bins: tuple[Column, ...], reservoir: Reservoir, definition: Definition) -> tuple[Column, ...]:
        catalog, sample = definition.catalog, reservoir.sample()
        bins = fitted(catalog.with_bins(bins), sample, catalog.room_for_bins(definition.experiment)).bins
        in_use = {edge for column in (*bins, *self._settled, *self._with_open) for edge in column.edges}
        self.spellable = (self.spellable | safe_to_spell(bins, sample)) & in_use
        return bins


def _next_fit(trials: int) -> int:
    return max(_FIRST_FIT, int(trials * (_GROWTH if trials < _SAMPLE_ROWS else _LATER_GROWTH)))


def _uniform(numbers: Ints) -> Floats:
    """Above 0 and at most 1, and unrelated for numbers that differ."""
    return ((hash_rows([numbers, numbers, numbers]) >> np.uint64(11)) + 1) / 2.0**53
