"""Follows an experiment's settled trials, in order of time, for stretches in which conversions stopped.

A run is a stretch of trials with no quick conversion: one within the median delay, or ten minutes if that is longer.
Slow ones do not end it, because a trial that is shown during a stop can still convert once the stop is over.
"""

from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Floats, Ints
from stream.jit import kernel
from stream.records.trials import Trials

_CHANCE = 1e-10  # that a run at a steady rate is taken for a stop
_MEMORY = 64  # the rate is that of about this many conversions
_LEAST_RUN_MS = 600_000
# A run that has slow conversions is a stop only if it is this many quick delays long, and has under this share of the
# usual conversions. Orders that are dated when a batch is processed make runs that fail one test or the other.
_QUICK_DELAYS, _SLOW_SHARE = 3, 0.6

# The tracker's numbers, which are in one array so that the kernel can change them.
_LAST_MS = 0  # the latest trial's time
_START_MS = 1  # when the present run began, or 0 if the latest trial ended one
_QUIET, _SLOW = 2, 3  # the trials in it that did not convert, and those that did
_STATUS = 4
_GAPS, _GAP_TRIALS, _GAP_SLOW = 5, 6, 7  # decaying sums: the gaps between quick conversions, and what was in them
_CONVERTED_MS = 8  # the time of the latest trial that ended a run, or 0
_DELAYS, _SIZE = 9, 9 + 35  # from here on, the conversions whose delay in milliseconds has each number of bits

ORDINARY, STOPPED, LATE = range(3)  # a run's status


class LongRun(NamedTuple):
    """A run that has lasted for at least a window or ten minutes."""

    start_ms: int
    end_ms: int | None  # None while it lasts
    status: int
    is_first: bool  # nothing had converted before it


class Runs:
    def __init__(self, numbers: list[float], visitors: bytes) -> None:
        self._tracker = np.array(numbers or [0.0] * _SIZE)
        self._visitors = np.frombuffer(visitors or bytes(256), np.uint32).copy()

    def follow(self, trials: Trials, window_ms: int) -> list[LongRun]:
        """The runs that these trials end, and then the one that they leave going on."""
        tracker, least_ms = self._tracker, min(window_ms, _LEAST_RUN_MS)
        visitors = np.zeros(len(trials), np.uint32) if trials.visitor is None else trials.visitor
        delay_ms = np.where(trials.has_goal_event, 0 if trials.delay_ms is None else trials.delay_ms, -1)
        ended = np.empty((np.count_nonzero(delay_ms >= 0), 4), np.int64)
        count = _follow(trials.time_ms, delay_ms, visitors, tracker, self._visitors, least_ms, ended)
        runs = [LongRun(start, end, status, bool(first)) for start, end, status, first in ended[:count].tolist()]
        if tracker[_START_MS] and tracker[_LAST_MS] - tracker[_START_MS] >= least_ms:
            runs.append(LongRun(int(tracker[_START_MS]), None, int(tracker[_STATUS]), not tracker[_CONVERTED_MS]))
        return runs

    def mark_present_run(self, status: int) -> None:
        self._tracker[_STATUS] = status

    def start_afresh(self) -> None:
        """Forgets the present run and the rate before it."""
        self._tracker[_START_MS:_CONVERTED_MS] = 0

    def forget_present_run(self) -> None:
        if self._tracker[_STATUS] != LATE:
            self._tracker[_START_MS : _STATUS + 1] = 0

    def state(self) -> tuple[list[float], bytes]:
        return self._tracker.tolist(), self._visitors.tobytes()


@kernel
def _follow(
    time_ms: Ints, delay_ms: Ints, visitors: Array, tracker: Floats, recent: Array, least_ms: int, ended: Ints
) -> int:
    """A delay of -1 is no conversion. Fills `ended` as `LongRun`s, and returns how many."""
    count, longest = 0, _longest_gap(tracker)
    quick_ms = _quick_ms(tracker, least_ms)
    for index in range(len(time_ms)):
        time, visitor = time_ms[index], visitors[index]
        if time < tracker[_LAST_MS]:  # it had a longer window than those that settled before it
            continue
        if delay_ms[index] >= 0:
            tracker[_DELAYS + int(np.log2(2 * delay_ms[index] + 1))] += 1
            quick_ms = _quick_ms(tracker, least_ms)
        if 0 <= delay_ms[index] <= quick_ms:
            if tracker[_START_MS] and tracker[_LAST_MS] - tracker[_START_MS] >= least_ms:
                ended[count, 0], ended[count, 1] = tracker[_START_MS], time
                ended[count, 2], ended[count, 3] = tracker[_STATUS], tracker[_CONVERTED_MS] == 0
                count += 1
            if tracker[_CONVERTED_MS] and tracker[_STATUS] != LATE:
                weight = min(longest / (tracker[_QUIET] + 1), 1)  # so that one stop does not wreck the rate
                for field in range(_GAPS, _GAP_SLOW + 1):  # assigning to a slice takes numba 2 s more to compile
                    tracker[field] *= 1 - 1 / _MEMORY
                tracker[_GAPS] += 1
                tracker[_GAP_TRIALS] += weight * (tracker[_QUIET] + 1)
                tracker[_GAP_SLOW] += weight * tracker[_SLOW]
                longest = _longest_gap(tracker)
            tracker[_START_MS] = tracker[_QUIET] = tracker[_SLOW] = tracker[_STATUS] = 0
            tracker[_CONVERTED_MS] = time
        elif time > tracker[_CONVERTED_MS]:
            tracker[_START_MS] = tracker[_START_MS] or time
            place = (visitor >> 1) % len(recent)
            if visitor == 0 or recent[place] != visitor:  # a monitor that reloads all night is no evidence
                recent[place] = visitor
                tracker[_QUIET if delay_ms[index] < 0 else _SLOW] += 1
            if tracker[_STATUS] == ORDINARY and tracker[_QUIET] > longest:
                lasted = time - tracker[_START_MS] >= (_QUICK_DELAYS * quick_ms if tracker[_SLOW] else least_ms)
                tracker[_STATUS] = STOPPED if lasted and _slow_ones_are_few(tracker) else ORDINARY
        tracker[_LAST_MS] = time
    return count


@kernel
def _quick_ms(tracker: Floats, least_ms: int) -> int:
    """The longest delay that is quick."""
    total, quick, bits = tracker[_DELAYS:].sum(), tracker[_DELAYS], 0
    while 2 * quick < total or 1 << bits < least_ms:
        bits += 1
        quick += tracker[_DELAYS + bits]
    return 1 << bits


@kernel
def _slow_ones_are_few(tracker: Floats) -> bool:
    """Whether the run has too few conversions to be ordinary. The last test is Chernoff's bound on the chance."""
    slow, usual = tracker[_SLOW], tracker[_QUIET] * (tracker[_GAPS] + tracker[_GAP_SLOW]) / tracker[_GAP_TRIALS]
    return bool(
        slow == 0 or (slow < _SLOW_SHARE * usual and slow - usual - slow * np.log(slow / usual) < np.log(_CHANCE))
    )


@kernel
def _longest_gap(tracker: Floats) -> float:
    """After k gaps with T trials in all, the next is longer than n with chance (1 + n / T)^-k. This solves for n."""
    return float(tracker[_GAP_TRIALS] * (_CHANCE ** (-1 / tracker[_GAPS]) - 1)) if tracker[_GAPS] else np.inf
