"""Joins impressions with conversions, for any number of experiments at once, and hands on trials.

W is an experiment's window, G its grace and S its clock skew.

1. An impression is one trial. Copies of its key dated within W of the earliest belong to that trial.
2. Its conversions are those with its key and a time from S before it to W after it, both ends included. It converted
   if one is of the goal's metric and is no refund. Its value is the sum of the goal's. Copies of one count once.
3. It settles when the watermark is beyond its time + W + G, whether it converted or not.
4. Trials settle in order of their window's end and their key, so arrival order and batch size leave no trace.
5. An impression that arrives after it would have settled is late.
6. When too many conversions are kept only in case an impression still comes for them, the oldest are forgotten. An
   impression that one of those could have converted is then late too. Trials that are already open lose nothing.
7. Keys that aliases make one person count as one key (aliases.py).
8. Under visitor attribution, a copy or a refund of an earlier trial's order counts for no later trial (orders.py).
9. An impression that is off or forced is no trial, and no copy of one. It only explains conversions (matching.py).
   A conversion in the window of a forced one converts no trial.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Literal

import numpy as np

from stream.arrays import Array, Flags, Hashes, Ints
from stream.events.arrays import Aliases, Conversions, Impressions
from stream.experiment.arm import Outside
from stream.join.arrivals import conversion_rows, impression_rows
from stream.join.departures import trials_at
from stream.join.journal import Journal
from stream.join.open_trials import OpenIndex
from stream.join.reloads import Arrivals, arrivals
from stream.join.restore import needed_until_ms, restore
from stream.join.rows import (
    CONVERTED,
    FORCED,
    GONE,
    NO_DELAY,
    OPEN,
    OUTSIDE,
    REFUND,
    SECOND_KEY,
    SETTLED,
    SHARED,
    WAITING,
    Sides,
    is_outside,
    lane_of,
    new_rows,
    stamp_of,
    time_of,
)
from stream.join.settled import until_ms
from stream.join.store import JoinStore
from stream.join.stragglers import Stragglers
from stream.join.timing import EXPERIMENT, GRACE, METRICS, SKEW, UNHEEDED, VALUED, WINDOW, Rules, with_twins
from stream.records.checkpoint import JoinState
from stream.records.journal import WAS_CONVERTED, Entry
from stream.records.trials import Trials
from stream.records.visitors import VisitorEntry

_UNMATCHED_SAMPLE = 50_000  # of those that expire at once, summed over the experiments that look at them


class Join:
    def __init__(self, state: JoinState, journal: Journal | None = None) -> None:
        self._state, self._journal = state, journal
        self._store = store = JoinStore(state, self._note_visitors)
        self._lanes, self._table, self._census = store.lanes, store.table, store.census
        self._unmatched: list[tuple[Array, float]] = []
        self._retimed = True

    def start(self, rules: Rules) -> int:
        """Adds an experiment, and returns the number by which events are to name it."""
        self._retimed = True
        return self._lanes.start(rules)

    def drop(self, number: int) -> None:
        """Removes an experiment with its open trials."""
        self._census[with_twins(self._lanes.of(number))] = 0
        del self._state.timings[number]
        self._retimed = True

    def retime(self, number: int, rules: Rules, from_ms: int) -> None:
        """The window holds for impressions dated from `from_ms` on; the rest holds for open trials too.

        Call `advance` next: a shorter grace may have closed some windows.
        """
        state, timing = self._state, self._state.timings[number]
        before = timing.windows[-1].window_ms, timing.grace_ms, timing.skew_ms
        raised = any(new > old for new, old in zip(rules[:3], before, strict=True))
        rematch = (rules.skew_ms, rules.metrics) != (timing.skew_ms, timing.metrics)
        self._lanes.change(number, rules, from_ms)
        self._retimed = True
        self._refresh()
        if raised:
            state.keep_journal_until_ms = state.latest_ms + self._lanes.longest_hold_ms()
        if rematch:
            rows = self._table.rows[: self._table.size]
            self._store.match(rows["key"][rows["flags"] & SHARED != 0])

    def add_impressions(self, batch: Impressions, is_slot: Flags) -> Arrivals:
        """`is_slot` says, by experiment and column, which codes are the layout."""
        self._refresh()
        rows, sides = impression_rows(batch, self._lanes)
        late = ~self._lanes.current(rows)
        if self._state.forgotten_ms:
            late |= batch.time_ms - self._lanes.rules[lane_of(rows["stamp"]), SKEW] < self._state.forgotten_ms
        on_time = np.flatnonzero(~late)
        self._add(*((rows[on_time], sides.at(on_time)) if late.any() else (rows, sides)))
        return arrivals(late, self._table, self._lanes, is_slot, self._store.people)

    def add_outsiders(self, batch: Impressions) -> None:
        """Takes impressions that are off or forced."""
        self._refresh()
        lanes = self._lanes.for_impressions(batch.experiment, batch.time_ms) | OUTSIDE
        rows = new_rows(batch.key, stamp_of(batch.time_ms, lanes), OPEN)
        rows["flags"] = np.where(np.equal(batch.arm, Outside.FORCED), FORCED, 0)
        rows = rows[self._lanes.current(rows)]
        self._add(rows, Sides.none(len(rows)))

    def add_conversions(self, batch: Conversions) -> Stragglers:
        self._refresh()
        rows, sides, orders = conversion_rows(batch, self._lanes, keep_values=self._table.sides.values.shape[1] > 0)
        counted, current = rows["flags"] & SECOND_KEY == 0, self._lanes.current(rows)
        self._state.conversions += int(counted.sum())
        self._state.late_conversions += int((counted & ~current).sum())
        straggling = rows[self._straggling(rows)]
        stragglers = Stragglers(
            straggling, self._store.people(straggling["key"]), self._table, self._store.settled, self._lanes
        )
        if len(orders):
            self._store.orders.add(orders)
            if not current.all():  # one that is too late for any trial still explains its copies and refunds
                self._store.match(rows["key"][~current])
        wanted = np.flatnonzero(current & (rows["delay"] != UNHEEDED))
        self._add(rows[wanted], sides.at(wanted))
        if self._store.spare.count_is_due(len(rows)):
            self._store.discard(self._store.spare.excess(int(self._census[1:, OPEN : CONVERTED + 1].sum())))
        return stragglers

    def remember_orders(self, batch: Conversions) -> None:
        """For orders that count for no trial, but that explain their copies and refunds."""
        self._refresh()
        orders = conversion_rows(batch, self._lanes, keep_values=False)[2]
        self._store.orders.add(orders)
        self._store.match(orders["key"])

    def add_aliases(self, batch: Aliases) -> None:
        self._refresh()
        open_from_ms = self._state.watermark_ms - self._lanes.longest_grace_ms
        self._store.match(self._store.links.add(batch, open_from_ms))

    def advance(self, watermark_ms: int) -> Iterator[tuple[int, Trials]]:
        """Yields an experiment's number with its next settled trials, in order."""
        self._refresh()
        state = self._state
        watermark_ms = max(watermark_ms, state.watermark_ms)
        self._store.match(self._store.links.decide(watermark_ms - int(self._lanes.rules[0, GRACE])))
        while True:
            state.watermark_ms = max(state.watermark_ms, self._table.next_stop(watermark_ms, 256))
            trials, unmatched = self._table.expire(state.watermark_ms, self._census)
            if len(unmatched):
                sample = unmatched[:: 1 + len(unmatched) * len(state.timings) // _UNMATCHED_SAMPLE]
                self._unmatched.append((self._table.rows.take(sample), len(unmatched) / len(sample)))
            yield from self._settle(trials)
            self._store.settled.expire(state.watermark_ms, self._lanes.remember)
            if state.watermark_ms == watermark_ms:
                break
        for remembered in (self._store.links, self._store.orders):
            remembered.expire(self._store.needed_from_ms)
        if watermark_ms > self._lanes.next_retirement_ms:  # an earlier window is done with, so conversions wait less
            self._retimed = True
            yield from self.advance(watermark_ms)

    def take_unmatched(self) -> Iterator[tuple[int, Ints, Flags, float]]:
        """A sample of the conversions that have expired unmatched since the last call, and how many each stands for.

        Yields an experiment's number with the times of those that are of its goal, and which name no experiment.
        """
        parts, self._unmatched = self._unmatched, []
        for rows, weight in parts:
            named, kept = lane_of(rows["stamp"]), rows["flags"] & REFUND == 0
            for number in self._state.timings:
                of_goal = rows["delay"] == self._lanes.heeds[self._lanes.of(number)[-1], 0]
                if (own := kept & of_goal & ((named == 0) | (named == number))).any():
                    yield number, time_of(rows["stamp"][own]), named[own] == 0, weight

    @property
    def waiting(self) -> int:
        return int(self._census[0, WAITING])

    @property
    def remembered(self) -> dict[str, int]:
        """How many rows each table of the visitors has."""
        return {"aliases": self._store.links.size, "orders": self._store.orders.size}

    def open(self, number: int) -> tuple[int, int]:
        """How many of an experiment's trials are open, and how many of those have converted."""
        unconverted = converted = 0
        for lane in self._lanes.of(number):
            unconverted, converted = unconverted + self._census[lane, OPEN], converted + self._census[lane, CONVERTED]
        return int(unconverted + converted), int(converted)

    def open_index(self) -> OpenIndex:
        """For reading open trials. It costs nothing until it is used."""
        self._refresh()
        return OpenIndex(self._table, self._lanes, self._census[:, OPEN : CONVERTED + 1])

    def journal_needs(self) -> tuple[int, int]:
        """Bounds on the watermark until which anything journalled so far is needed, whatever it said at the time."""
        self._refresh()
        longest_ms = self._state.latest_ms + self._lanes.longest_hold_ms()
        return min(self._state.keep_journal_until_ms, longest_ms), longest_ms

    def restore(
        self, entries: Callable[[], Iterable[Entry]], visitors: Iterable[VisitorEntry], open_trials: int
    ) -> None:
        """Fills a new join, which was given an earlier one's state, from that one's two journals.

        `open_trials` is about how many that one had.
        """
        self._refresh()
        self._table.rebuild(open_trials + open_trials // 16)  # growing by steps would take most of the time
        restore(self._store, entries, visitors)

    def _refresh(self) -> None:
        """Brings the tables up to date, once however many experiments have changed."""
        if self._retimed:
            self._retimed = False
            self._lanes.refresh()
            rules = self._lanes.rules[self._lanes.in_use]
            self._table.make_room_for_outcomes(int(rules[:, METRICS].max(initial=1)) - 1, bool(rules[:, VALUED].any()))
            self._table.rebuild()

    def _add(self, rows: Array, sides: Sides) -> None:
        if not len(rows):
            return
        self._state.latest_ms = max(self._state.latest_ms, int(time_of(rows["stamp"].max())))
        straggling = self._straggling(rows)
        shared = []
        if straggling.any():
            shared.append(
                self._keep_settled(*self._store.settled.find(self._store.people(rows["key"][straggling]).keys))
            )
        shared.append(self._store.append(rows, sides))
        self._store.match(np.concatenate(shared), new_rows=len(rows))
        self._note(self._table.size - len(rows))

    def _straggling(self, rows: Array) -> Flags:
        """Only an event that missed its grace can belong to a trial that has settled."""
        closed_ms = max(self._state.watermark_ms - self._lanes.rules[0, GRACE], self._lanes.closed_ms)
        return time_of(rows["stamp"]) < closed_ms

    def _note_visitors(self, field: Literal["links", "orders"], rows: Array) -> None:
        if self._journal is not None:
            self._journal.note_visitors(field, rows)

    def _keep_settled(self, keys: Hashes, stamps: Ints, flags: Array | int = 0) -> Hashes:
        """Puts settled trials in the table, where the other rows of their keys can meet them."""
        rows = new_rows(keys, stamps, SETTLED)
        rows["flags"] = flags
        rows = rows[self._lanes.current(rows)]
        shared = self._table.append(rows)
        self._note(self._table.size - len(rows))
        return shared

    def _note(self, first: int) -> None:
        """Journals the table's rows from this one on."""
        table = self._table
        if self._journal is not None and first < table.size:
            places = first + np.flatnonzero(table.rows["state"][first : table.size] != GONE)
            rows = table.rows.take(places)
            self._journal.note_rows(
                rows, table.sides.at(places), int(needed_until_ms(self._lanes, rows).max(initial=0))
            )

    def _settle(self, places: Ints) -> Iterator[tuple[int, Trials]]:
        if not len(places):
            return
        table, rules = self._table, self._lanes.rules
        stamps = table.rows["stamp"][places]
        lanes = lane_of(stamps)
        numbers = rules[:, EXPERIMENT].take(lanes).astype(np.uint16)
        order = np.argsort(table.rows["key"][places])
        for column in (time_of(stamps) + rules[:, WINDOW].take(lanes), numbers):
            order = order[np.argsort(column[order], kind="stable")]
        places, numbers, lanes = places[order], numbers[order], lanes[order]
        # All are read before any is remembered, since that adds rows to the table and so may move them.
        rows = table.rows.take(places)
        if (outside := is_outside(lanes)).any():
            places, numbers, lanes = places[~outside], numbers[~outside], lanes[~outside]
        runs = pairwise([*np.flatnonzero(np.diff(numbers, prepend=np.uint16(0))).tolist(), len(places)])
        settled = [
            (int(numbers[start]), trials_at(table, places[start:end], self._lanes, lanes[start])) for start, end in runs
        ]
        self._remember(rows)
        yield from settled

    def _remember(self, rows: Array) -> None:
        """Keeps trials that have just settled for a while, so that a straggling copy is not learned again."""
        keys, stamps, shared = rows["key"], rows["stamp"], rows["flags"] & SHARED != 0
        flags = np.where(rows["delay"][shared] != NO_DELAY, WAS_CONVERTED, 0)
        flags |= rows["flags"][shared] & FORCED * is_outside(stamps[shared])
        self._keep_settled(keys[shared], stamps[shared], flags)
        keys, stamps = keys[~shared], stamps[~shared]
        self._store.settled.add(keys, stamps, self._lanes.remember)
        if self._journal is not None:
            self._journal.note_settled(keys, stamps, int(until_ms(stamps, self._lanes.remember).max(initial=0)))
