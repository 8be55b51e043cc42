"""Joins impressions with conversions, for any number of experiments at once. W is a window and G its grace.

1. An impression is one trial. Copies of its key dated within W of the earliest belong to that trial.
2. It converted if a conversion has its key and a time from G before it to W after it, both ends included.
3. It settles when the watermark is beyond its time + W + G, whether it converted or not.
4. Joined settle in order of time and key, so arrival order and batch size leave no trace.
5. An impression that arrives after it would have settled is late.
6. If conversions were lost, every trial that one of them could have converted is left out.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise

import msgspec
import numpy as np

from stream.arrays import Array, Codes, Flags, Hashes, Ints
from stream.events.arrays import Conversions, Impressions
from stream.join.journal import Entry, Journal
from stream.join.matching import DELAY_STEPS, NO_DELAY, match
from stream.join.rows import (
    ARM,
    CONVERTED,
    COPY,
    ECHO,
    GONE,
    LATE,
    MATCHED,
    NEVER,
    NUMBER,
    OPEN,
    ROW,
    SETTLED,
    SHARED,
    WAITING,
    Rows,
)
from stream.join.settled import Settled, until_ms
from stream.join.trials import UNCONVERTED, Joined

MAX_WAITING = 5_000_000  # conversions that have matched nothing yet: about 200 MB
_CHUNK = 250_000  # rows handled at once, so that temporary arrays stay small beside the table


class JoinState(msgspec.Struct):
    """The part of a join that its journal does not hold."""

    watermark_ms: int = 0
    conversions: int = 0
    matched: int = 0
    late_conversions: int = 0
    floods: int = 0  # batches of conversions dropped because too many were waiting
    blind: list[tuple[int, int]] = []  # spans of time from which conversions were lost


class Join:
    def __init__(self, journal: Journal | None = None) -> None:
        self.state = JoinState()
        self._journal = journal
        self._spans = np.zeros((NUMBER + 1, 2), np.int64)
        self._hold = np.full((NUMBER + 1, LATE + 1), -NEVER)
        self._remember = np.full(NUMBER + 1, -NEVER)
        self._census = np.zeros((NUMBER + 1, LATE + 1), np.int64)  # rows by state; conversions under 0
        self._numbers: list[int] = []
        self._table = Rows(self._hold)
        self._settled = Settled()

    @property
    def waiting(self) -> int:
        return int(self._census[0, WAITING])

    @property
    def longest_hold_ms(self) -> int:
        """For how long after its time anything is remembered."""
        return int(self._hold[self._numbers, SETTLED].max(initial=0))

    def open(self, number: int) -> tuple[int, int]:
        """How many of an experiment's trials are open, and how many of those have converted."""
        unconverted, converted = self._census[number, OPEN : CONVERTED + 1].tolist()
        return unconverted + converted, converted

    def configure(self, spans: Mapping[int, tuple[int, int]]) -> None:
        """Sets the experiments: each number's window and grace. The trials of any other are dropped."""
        dropped = list(set(self._numbers) - spans.keys())
        self._numbers = sorted(spans)
        self._hold[dropped, :WAITING] = self._remember[dropped] = -NEVER
        self._census[dropped] = 0
        # A conversion waits for as long as an impression that it could convert might still be accepted.
        wait = max((window + 2 * grace for window, grace in spans.values()), default=0)
        self._hold[:, WAITING:] = wait
        for number, (window, grace) in spans.items():
            self._spans[number] = window, grace
            self._hold[number, OPEN : COPY + 1] = window + grace
            self._hold[number, SETTLED] = window + wait
            self._hold[number, WAITING:] = window + 2 * grace
            self._remember[number] = 2 * (window + grace)
        self._spans[0] = self._spans[self._numbers].min(axis=0) if spans else 0
        self._table.rebuild()

    def add_impressions(self, batch: Impressions) -> Flags:
        """Returns which of them were late."""
        rows = _rows(batch.key, batch.time_ms << 16 | batch.experiment, OPEN)
        rows["visitor"], rows["flags"] = batch.visitor, batch.arm
        late = ~self._current(rows)
        self._add(*((rows[~late], batch.codes[~late]) if late.any() else (rows, batch.codes)))
        return late

    def add_conversions(self, batch: Conversions) -> None:
        rows = _rows(batch.key, batch.time_ms << 16 | batch.experiment, WAITING)
        rows["flags"] = np.where(batch.second_key, ECHO, 0)
        counted, current = rows["flags"] == 0, self._current(rows)
        self.state.conversions += int(counted.sum())
        self.state.late_conversions += int((counted & ~current).sum())
        if self.waiting < MAX_WAITING:
            self._add(rows[current], None)
        elif current.any():
            self.state.floods += 1
            self.lose(int(batch.time_ms[current].min()), int(batch.time_ms[current].max()))

    def lose(self, from_ms: int, to_ms: int) -> None:
        """Conversions dated in this span, ends included, may be missing."""
        merged: list[tuple[int, int]] = []
        for start, end in sorted([*self.state.blind, (from_ms, to_ms)]):
            if merged and start <= merged[-1][1] + self._spans[0, 0]:  # no window fits between them
                start, end = merged[-1][0], max(end, merged.pop()[1])
            merged.append((start, end))
        self.state.blind = merged

    def advance(self, watermark_ms: int) -> Iterator[tuple[int, Joined, int]]:
        """Yields an experiment's number, its next settled trials in order, and how many were left out."""
        watermark_ms = max(watermark_ms, self.state.watermark_ms)
        while True:
            self.state.watermark_ms = max(self.state.watermark_ms, self._table.next_stop(watermark_ms, 256))
            yield from self._settle(self._table.expire(self.state.watermark_ms, self._census))
            self._settled.expire(self.state.watermark_ms, self._remember)
            if self.state.watermark_ms == watermark_ms:
                break
        self.state.blind = [span for span in self.state.blind if span[1] + self._hold[0, WAITING] >= watermark_ms]

    def open_trials(self) -> dict[int, Callable[[], Iterator[Joined]]]:
        """For each experiment, a way to go through its open trials. Void after the next change to the join."""
        counts = self._census[: max(self._numbers, default=0) + 1, OPEN : CONVERTED + 1].sum(axis=1)
        starts = np.concatenate([[0], np.cumsum(counts)])
        found = self._table.open_by_experiment(starts)

        def chunks(number: int) -> Iterator[Joined]:
            for start in range(starts[number], starts[number + 1], _CHUNK):
                places = found[start : min(start + _CHUNK, starts[number + 1])]
                yield self._trials(number, self._table.rows.take(places), self._table.codes.take(places, axis=0))

        return {number: partial(chunks, number) for number in self._numbers}

    def restore(self, state: JoinState, entries: Iterable[Entry]) -> None:
        """Rebuilds a join, configured as it was, from its state and its journal."""
        self.state = state
        shared = [np.zeros(0, np.uint64)]
        for rows, codes, settled in entries:
            settled = settled[until_ms(settled["stamp"], self._remember) >= state.watermark_ms]
            self._settled.add(settled["key"].copy(), settled["stamp"].copy(), self._remember)
            current = np.flatnonzero(self._current(rows))
            rows = rows.take(current)
            rows["state"], rows["delay"] = _AS_ARRIVED[rows["state"]], NO_DELAY
            shared.append(self._append(rows, codes.take(current, axis=0)))
        # Only now: a row's state can depend on one from later in the journal.
        match(self._table, np.concatenate(shared), self._spans, state.watermark_ms, self._table.size, self._census)
        self._census[0, MATCHED] = 0

    def _current(self, rows: Array) -> Flags:
        return self._until_ms(rows) >= self.state.watermark_ms

    def _until_ms(self, rows: Array) -> Ints:
        stamps = rows["stamp"]
        until: Ints = (stamps >> 16) + self._hold.take((stamps & NUMBER) * (LATE + 1) + rows["state"])
        return until

    def _add(self, rows: Array, codes: Codes | None) -> None:
        if not len(rows):
            return
        # Only an event that missed its grace can belong to a trial that has settled.
        straggling = (rows["stamp"] >> 16) + self._spans[0, 1] < self.state.watermark_ms
        shared = [self._keep_settled(*self._settled.find(rows["key"][straggling]))] if straggling.any() else []
        shared.append(self._append(rows, codes))
        table, fresh = self._table, self._table.size - len(rows)
        match(table, np.concatenate(shared), self._spans, self.state.watermark_ms, fresh, self._census)
        self.state.matched += int(self._census[0, MATCHED])
        self.state.late_conversions += int(self._census[0, LATE])
        self._census[0, MATCHED:] = 0
        self._note(fresh)

    def _append(self, rows: Array, codes: Codes | None) -> Hashes:
        trials = np.bincount(rows["stamp"][rows["state"] == OPEN] & NUMBER)
        self._census[: len(trials), OPEN] += trials
        self._census[0, WAITING] += np.count_nonzero((rows["state"] == WAITING) & (rows["flags"] & ECHO == 0))
        return self._table.append(rows, codes)

    def _keep_settled(self, keys: Hashes, stamps: Ints) -> Hashes:
        """Puts settled trials in the table, where the other rows of their keys can meet them."""
        rows = _rows(keys, stamps, SETTLED)
        rows = rows[self._current(rows)]
        shared = self._table.append(rows, None)
        self._note(self._table.size - len(rows))
        return shared

    def _note(self, first: int) -> None:
        if self._journal is not None and first < self._table.size:
            places = first + np.flatnonzero(self._table.rows["state"][first : self._table.size] != GONE)
            rows = self._table.rows.take(places)
            needed_ms = int(self._until_ms(rows).max(initial=0))
            self._journal.note_rows(rows, self._table.codes.take(places, axis=0), needed_ms)

    def _settle(self, places: Ints) -> Iterator[tuple[int, Joined, int]]:
        if not len(places):
            return
        rows = self._table.rows.take(places)
        numbers = (rows["stamp"] & NUMBER).astype(np.uint16)
        order = np.argsort(rows["key"])
        for column in (rows["stamp"], numbers):
            order = order[np.argsort(column[order], kind="stable")]
        rows, numbers, codes = rows.take(order), numbers[order], self._table.codes.take(places[order], axis=0)

        keys, stamps, shared = rows["key"], rows["stamp"], rows["flags"] & SHARED != 0
        self._keep_settled(keys[shared], stamps[shared])
        keys, stamps = keys[~shared], stamps[~shared]
        self._settled.add(keys, stamps, self._remember)
        if self._journal is not None:
            needed_ms = int(until_ms(stamps, self._remember).max(initial=0))
            self._journal.note_settled(keys, stamps, (codes.shape[1], codes.itemsize), needed_ms)

        starts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
        for start, end in pairwise(starts):
            trials = self._trials(int(numbers[start]), rows[start:end], codes[start:end])
            yield int(numbers[start]), trials, end - start - len(trials.time_ms)

    def _trials(self, number: int, rows: Array, codes: Array) -> Joined:
        """The rows whose outcome can be known."""
        window, grace = self._spans[number]
        time_ms = rows["stamp"] >> 16
        delay_ms = np.full(len(rows), UNCONVERTED)
        converted = np.flatnonzero(rows["delay"] != NO_DELAY)
        delay_ms[converted] = np.rint((rows["delay"][converted] / DELAY_STEPS) ** 2 * window)
        trials = Joined(time_ms, codes.astype(np.uint16), delay_ms, rows["visitor"].copy(), rows["flags"] & ARM)
        for start, end in self.state.blind:
            trials = trials.take((trials.time_ms + window < start) | (trials.time_ms - grace > end))
        return trials


_AS_ARRIVED = np.array([GONE, OPEN, OPEN, OPEN, SETTLED, WAITING, WAITING, LATE], np.uint8)


def _rows(keys: Hashes, stamps: Ints, state: int) -> Array:
    rows = np.zeros(len(keys), ROW)
    rows["key"], rows["stamp"], rows["state"], rows["delay"] = keys, stamps, state, NO_DELAY
    return rows
