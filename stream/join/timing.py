"""Each experiment's window, grace, clock skew and metrics, as the tables that the join's kernels read.

A window can be changed for trials from some time on. So rows do not name their experiment but a lane, which is one
experiment with one length of window. An experiment's number is that of its first lane. Each lane has a twin with
the same rules, for impressions that are off or forced.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Flags, Hashes, Ints
from stream.errors import InputError
from stream.events.arrays import metric_hashes
from stream.experiment.catalog import MAX_METRICS_EVER
from stream.experiment.goal import NO_METRIC
from stream.join.rows import COPY, MAX_LANE, NEVER, NO_DELAY, OPEN, OUTSIDE, SETTLED, STATES, WAITING, lane_of, time_of
from stream.records.checkpoint import JoinState, Timing, Window

WINDOW, GRACE, SKEW, EXPERIMENT, VALUED, METRICS = range(6)  # the columns of `Lanes.rules`
UNHEEDED = 0  # in place of a metric's code


class Rules(NamedTuple):
    """What the join needs to know of an experiment."""

    window_ms: int
    grace_ms: int
    skew_ms: int
    metrics: list[str | None]  # the goal's, then one for each bit of a trial's `metrics`; None for a retired one
    valued: bool


def with_twins(lanes: list[int]) -> list[int]:
    return lanes + [lane | OUTSIDE for lane in lanes]


class Lanes:
    """Call `refresh` after changing the timings, and before using the tables."""

    def __init__(self, state: JoinState) -> None:
        self._state = state
        self.rules = np.zeros((MAX_LANE + 1, METRICS + 1), np.int64)  # row 0 has the least of each
        self.heeds = np.zeros((MAX_LANE + 1, 1 + MAX_METRICS_EVER), np.uint16)  # the codes of a lane's `Rules.metrics`
        self.hold = np.full((MAX_LANE + 1, STATES), -NEVER)  # by state, for how long after its time a row is kept
        self.remember = np.full(MAX_LANE + 1, -NEVER)  # the same for a settled trial whose key no other row has had
        self.in_use: list[int] = []
        self.closed_ms = 0  # the latest of any experiment's
        self.longest_grace_ms = 0
        self.next_retirement_ms = NEVER
        self._first_ms = np.zeros(MAX_LANE + 1, np.int64)  # the earliest time of an impression that can still be open
        self._revised: list[int] = []  # experiments whose impressions are not all in their first lane

    def of(self, number: int) -> list[int]:
        return [window.lane for window in self._state.timings[number].windows]

    def numbers(self, lanes: int) -> Ints:
        """The experiment of each of the first so many lanes, or 0 if it is not in use."""
        numbers = np.zeros(lanes, np.int64)
        numbers[self.in_use] = self.rules[self.in_use, EXPERIMENT]
        return numbers

    def start(self, rules: Rules) -> int:
        number = self._new_lane()
        windows = [Window(number, 0, rules.window_ms)]
        self._state.timings[number] = Timing(windows, rules.grace_ms, rules.skew_ms, 0, rules.metrics, rules.valued)
        return number

    def change(self, number: int, rules: Rules, from_ms: int) -> None:
        state, timing, window_ms = self._state, self._state.timings[number], rules.window_ms
        if window_ms != timing.windows[-1].window_ms:
            from_ms = max(from_ms, timing.windows[-1].from_ms)
            timing.windows.append(Window(self._new_lane(), from_ms, window_ms, max(from_ms, state.latest_ms)))
        timing.closed_ms = max(timing.closed_ms, state.watermark_ms - timing.grace_ms)
        timing.grace_ms, timing.skew_ms, timing.metrics = rules.grace_ms, rules.skew_ms, rules.metrics

    def refresh(self) -> None:
        timings = self._state.timings
        before = with_twins(self.in_use)
        self.hold[before, :WAITING] = self.remember[before] = -NEVER
        self.next_retirement_ms = min(map(self._retire_windows, timings.values()), default=NEVER)
        self.in_use = [window.lane for timing in timings.values() for window in timing.windows]
        self._revised = [number for number in timings if self.of(number) != [number]]
        self.closed_ms = max((timing.closed_ms for timing in timings.values()), default=0)
        self.longest_grace_ms = max((timing.grace_ms for timing in timings.values()), default=0)
        # A conversion waits for as long as an impression that it could convert might still be accepted.
        waits = {n: max(w.window_ms for w in t.windows) + t.grace_ms + t.skew_ms for n, t in timings.items()}
        self.hold[:, WAITING:] = longest_wait = max(waits.values(), default=0)
        codes = self._metric_codes()
        for number, timing in timings.items():
            self.hold[number, WAITING:] = waits[number]
            for window in timing.windows:
                lane, window_ms = window.lane, window.window_ms
                self.rules[lane] = (
                    window_ms,
                    timing.grace_ms,
                    timing.skew_ms,
                    number,
                    timing.valued,
                    len(timing.metrics),
                )
                self.heeds[lane, : len(timing.metrics)] = [
                    UNHEEDED if metric is None else codes[metric] for metric in timing.metrics
                ]
                self.hold[lane, OPEN : COPY + 1] = window_ms + timing.grace_ms
                self.hold[lane, SETTLED] = window_ms + longest_wait
                self.remember[lane] = 2 * (window_ms + timing.grace_ms)
                self._first_ms[lane] = max(timing.closed_ms - window_ms, window.from_ms)
        twins = [lane | OUTSIDE for lane in self.in_use]
        for table in (self.rules, self.heeds, self.hold, self.remember, self._first_ms):
            table[twins] = table[self.in_use]
        self.rules[0] = self.rules[self.in_use].min(axis=0) if timings else 0

    def for_impressions(self, numbers: Array | int, time_ms: Ints) -> Array | int:
        """The lane of each, by its experiment and its time."""
        lanes = numbers
        for number in np.intersect1d(self._revised, numbers).tolist() if self._revised else ():
            starts = [window.from_ms for window in self._state.timings[number].windows[1:]]
            lanes = np.where(
                numbers == number, np.take(self.of(number), np.searchsorted(starts, time_ms, "right")), lanes
            )
        return lanes

    def for_conversions(self, metrics: Hashes | None) -> Array | int:
        """The code of each one's metric."""
        if metrics is None:
            return NO_DELAY
        places = np.searchsorted(self._hashes, metrics).clip(max=len(self._hashes) - 1)
        return np.where(self._hashes[places] == metrics, self._codes[places], UNHEEDED)

    def open_from_ms(self, number: int) -> int:
        """The time of the earliest trial that can still be open under an experiment's present window."""
        timing = self._state.timings[number]
        return self._state.watermark_ms - timing.windows[-1].window_ms - timing.grace_ms

    def earliest_open_ms(self, lanes: list[int]) -> int:
        return self._state.watermark_ms - int(self.hold[lanes, OPEN].max())

    def until_ms(self, rows: Array) -> Ints:
        """The watermark beyond which each row is no longer kept."""
        stamps = rows["stamp"]
        until: Ints = time_of(stamps) + self.hold.take(lane_of(stamps) * STATES + rows["state"])
        return until

    def current(self, rows: Array) -> Flags:
        """Which rows are still to be kept."""
        current = self.until_ms(rows) >= self._state.watermark_ms
        if self.closed_ms or self._revised:
            stamps = rows["stamp"]
            current &= (rows["state"] >= SETTLED) | (time_of(stamps) >= self._first_ms[lane_of(stamps)])
        return current

    def longest_hold_ms(self) -> int:
        """For how long after its time anything is remembered."""
        return 2 * int(self.hold[0, WAITING])

    def _metric_codes(self) -> dict[str, int]:
        """Codes go round as lanes do. That of no metric is NO_DELAY, which the rows of 0.1.0 have in its place."""
        state = self._state
        names = dict.fromkeys(name for timing in state.timings.values() for name in timing.metrics if name)
        state.metric_codes = {name: code for name, code in state.metric_codes.items() if name in names}
        taken = set(state.metric_codes.values())
        free = (
            code for code in chain(range(state.last_metric_code + 1, NO_DELAY), range(1, NO_DELAY)) if code not in taken
        )
        for name in names:
            if name not in state.metric_codes:
                state.metric_codes[name] = state.last_metric_code = next(free)
        codes = {NO_METRIC: NO_DELAY, **state.metric_codes}
        order = np.argsort(hashes := metric_hashes(list(codes)))
        self._hashes, self._codes = hashes[order], np.array(list(codes.values()))[order]
        return codes

    def _retire_windows(self, timing: Timing) -> int:
        """Drops earlier windows once their trials are forgotten. Returns the watermark at which the next will be."""
        while len(timing.windows) > 1:
            old, new = timing.windows[:2]
            forgotten_ms = new.last_old_ms + 2 * (old.window_ms + timing.grace_ms)
            if forgotten_ms >= self._state.watermark_ms:
                return forgotten_ms
            del timing.windows[0]
        return NEVER

    def _new_lane(self) -> int:
        """Lanes go round, so that the journal's rows of a dropped experiment are long gone before one returns."""
        state = self._state
        taken = {window.lane for timing in state.timings.values() for window in timing.windows} | state.timings.keys()
        for lane in chain(range(state.last_lane + 1, OUTSIDE), range(1, OUTSIDE)):
            if lane not in taken:
                state.last_lane = lane
                return lane
        raise InputError(f"window: a group has room for {OUTSIDE - 1:,} at a time; wait until earlier ones have passed")
