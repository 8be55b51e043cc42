"""Tells which new impressions opened a trial, and finds the trials in which a reload showed another layout."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stream.arrays import Array, Flags, Hashes, Ints
from stream.jit import kernel
from stream.join.aliases import People
from stream.join.rows import CONVERTED, MIXED, OPEN, OUTSIDE, Rows, lane_of, time_of
from stream.join.timing import EXPERIMENT, WINDOW, Lanes


class Arrivals(NamedTuple):
    """For each impression of a batch."""

    late: Flags
    opened: Flags  # it is a trial, as far as the events so far can tell
    mixed: Flags  # it is the first to show another layout than its trial


def arrivals(late: Flags, table: Rows, lanes: Lanes, is_slot: Flags, people_of: Callable[[Hashes], People]) -> Arrivals:
    """Call it once those that were not late have been appended and matched. `is_slot` is by experiment and column."""
    count = len(late) - int(np.count_nonzero(late))
    first = table.size - count
    states = table.rows["state"][first : table.size].copy()
    is_trial, mixed = (states == OPEN) | (states == CONVERTED), np.zeros(count, np.bool_)

    def compare(reloads: Ints, keys: Hashes) -> Flags:
        tables = table.rows, table.sides.codes, lanes.rules, is_slot
        return _mark_mixed(reloads, keys, table.chains(keys), *tables, first, mixed)

    if not is_trial.all():
        reloads = first + np.flatnonzero(~is_trial)
        found = compare(reloads, table.rows["key"][reloads])
        if not found.all():  # their trials are under another id of the same person
            keys = table.rows["key"][reloads[~found]]
            source, others = people_of(keys).others(keys)
            compare(reloads[~found][source], others)
    if count == len(late):
        return Arrivals(late, is_trial, mixed)
    spread = np.zeros((2, len(late)), np.bool_)
    spread[:, ~late] = is_trial, mixed
    return Arrivals(late, *spread)


@kernel
def _mark_mixed(
    reloads: Ints,
    keys: Hashes,
    chains: Ints,
    rows: Array,
    codes: Array,
    rules: Ints,
    is_slot: Flags,
    first: int,
    mixed: Flags,
) -> Flags:
    """Looks for each reload's trial under its key, and returns whether it found it. `mixed` starts at row `first`."""
    found = np.zeros(len(reloads), np.bool_)
    for index, reload in enumerate(reloads):
        stamp, at = rows[reload]["stamp"], chains[index]
        experiment = rules[lane_of(stamp), EXPERIMENT]
        while at >= 0:
            row = rows[at]
            lane, age_ms = lane_of(row["stamp"]), time_of(stamp) - time_of(row["stamp"])
            is_trial = row["key"] == keys[index] and OPEN <= row["state"] <= CONVERTED and lane < OUTSIDE
            if is_trial and rules[lane, EXPERIMENT] == experiment and 0 <= age_ms <= rules[lane, WINDOW]:
                found[index] = True
                for column in range(min(codes.shape[1], is_slot.shape[1])):
                    differs = is_slot[experiment, column] and codes[at, column] != codes[reload, column]
                    if differs and not row["flags"] & MIXED:
                        row["flags"] |= MIXED
                        mixed[reload - first] = True
                break
            at = row["link"]
    return found
