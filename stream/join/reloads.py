"""Tells which new impressions opened a trial, and finds the trials in which a reload showed another layout."""

from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Flags, Ints
from stream.join.rows import CONVERTED, MIXED, OPEN, Rows, distinct, lane_of, time_of
from stream.join.timing import EXPERIMENT, WINDOW, Lanes


class Arrivals(NamedTuple):
    """For each impression of a batch."""

    late: Flags
    opened: Flags  # it is a trial, as far as the impressions so far can tell
    mixed: Flags  # it is the first to show another layout than its trial


def arrivals(late: Flags, table: Rows, lanes: Lanes, is_slot: Flags) -> Arrivals:
    """Call it once those that were not late have been appended and matched. `is_slot` is by experiment and column."""
    count = len(late) - int(np.count_nonzero(late))
    first = table.size - count
    is_trial = _is_trial(table.rows["state"][first : table.size])
    if count == len(late) and is_trial.all():
        return Arrivals(late, is_trial, np.zeros_like(late))
    opened, mixed = np.zeros((2, len(late)), np.bool_)
    on_time, reloads = np.flatnonzero(~late), np.flatnonzero(~is_trial)
    opened[on_time] = is_trial
    mixed[on_time[_mark_mixed(first + reloads, table, lanes, is_slot) - first]] = True
    return Arrivals(late, opened, mixed)


def _is_trial(states: Array) -> Flags:
    is_trial: Flags = (states == OPEN) | (states == CONVERTED)
    return is_trial


def _mark_mixed(reloads: Ints, table: Rows, lanes: Lanes, is_slot: Flags) -> Ints:
    """Marks the trials whose layout differs from one of these reloads', and returns one reload for each."""
    rows, codes = table.rows, table.sides.codes
    trials = table.with_keys(distinct(rows["key"][reloads]))
    trials = trials[_is_trial(rows["state"][trials]) & (rows["flags"][trials] & MIXED == 0)]
    if not len(trials):
        return reloads[:0]
    own, theirs = (_identities(rows, places, lanes) for places in (reloads, trials))
    order = np.argsort(theirs)
    trial = trials[order[theirs[order].searchsorted(own).clip(max=len(trials) - 1)]]
    lane, age_ms = lane_of(rows["stamp"][trial]), time_of(rows["stamp"][reloads]) - time_of(rows["stamp"][trial])
    belongs = (_identities(rows, trial, lanes) == own) & (age_ms >= 0) & (age_ms <= lanes.rules[lane, WINDOW])
    width = min(codes.shape[1], is_slot.shape[1])
    differs = (codes[reloads, :width] != codes[trial, :width]) & is_slot[lanes.rules[lane, EXPERIMENT], :width]
    found = np.flatnonzero(belongs & differs.any(axis=1))
    marked, one_each = np.unique(trial[found], return_index=True)
    rows["flags"][marked] |= MIXED
    return reloads[found[one_each]]


def _identities(rows: Array, places: Ints, lanes: Lanes) -> Array:
    """One number for each key and experiment. Keys are well mixed, so a sum will do."""
    identities: Array = rows["key"][places] + lanes.rules[lane_of(rows["stamp"][places]), EXPERIMENT].astype(np.uint64)
    return identities
