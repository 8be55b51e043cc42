"""Decides, among the rows of one key, which impressions are trials and which trials converted.

The answer depends only on which rows there are, so arrival order cannot matter. For each experiment, in order
of time: an impression within the window of the last trial is a copy, and any other opens a trial. A trial takes
the conversions from the clock skew before it to the window after it, except those that the trial before could take.

`census[lane, state]` counts the rows in each state, with all conversions under lane 0. The join moves its counts of
MATCHED and LATE conversions into its running totals after each call, so those two hold only what the call changed.
"""

import math

import numpy as np

from stream.arrays import Array, Hashes, Ints
from stream.hashing import hash_rows
from stream.jit import kernel
from stream.join.rows import (
    ARM,
    CONVERTED,
    COPY,
    DELAY_STEPS,
    GONE,
    LATE,
    MATCHED,
    NEVER,
    NO_DELAY,
    OPEN,
    SECOND_KEY,
    SETTLED,
    SHARED,
    WAITING,
    Rows,
    distinct,
    lane_of,
    time_of,
)
from stream.join.timing import EXPERIMENT, GRACE, SKEW, WINDOW

_MANY_CONVERSIONS = 64  # for one key; beyond this, those that could never decide an outcome are dropped
_KEYS_AT_ONCE = 100_000


def match(table: Rows, keys: Hashes, rules: Ints, watermark_ms: int, first_new: int, census: Ints) -> None:
    """Gives every row of these keys its state. The rows from `first_new` on have just arrived."""
    keys = distinct(keys)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        found = table.with_keys(keys[start : start + _KEYS_AT_ONCE])
        rows = table.rows[found]
        # Copies with the same time may differ: which one is the trial must not depend on which came first.
        sides = (side[found] @ _odd_numbers(side.shape[1]) for side in (table.codes, table.decisions))
        content = hash_rows([*sides, rows["flags"] & ARM, rows["visitor"]])
        order = np.lexsort((content, rows["stamp"], rows["key"]))
        _match(table.rows, found[order], rules, watermark_ms, first_new, census, np.empty(len(rules), np.int64))


def _odd_numbers(count: int) -> Ints:
    """Weights for summing a row into one number, which columns of zeros added later do not change."""
    return np.arange(1, count + 1) ** 9 | 1


@kernel
def _match(rows: Array, order: Ints, rules: Ints, watermark_ms: int, first_new: int, census: Ints, ends: Ints) -> None:
    conversions = np.empty(len(order), np.int64)
    verdicts = np.empty(len(order), np.int64)
    start = 0
    while start < len(order):
        end, count = start, 0
        while end < len(order) and rows[order[end]]["key"] == rows[order[start]]["key"]:
            row = rows[order[end]]
            row["flags"] |= SHARED
            if row["state"] >= WAITING:
                conversions[count], verdicts[count] = order[end], WAITING
                count += 1
            else:
                ends[rules[lane_of(row["stamp"]), EXPERIMENT]] = -NEVER
            end += 1
        for place in range(start, end):
            if rows[order[place]]["state"] < WAITING:
                _judge(rows, order[place], conversions[:count], verdicts, rules, ends, watermark_ms, census)
        _mark_conversions(rows, conversions[:count], verdicts, rules[0, WINDOW], first_new, census)
        start = end


@kernel
def _judge(
    rows: Array, at: int, conversions: Ints, verdicts: Ints, rules: Ints, ends: Ints, watermark_ms: int, census: Ints
) -> None:
    """Gives one impression its state. `ends[experiment]` is where the window of the trial before it ended."""
    row = rows[at]
    time, lane, settled = time_of(row["stamp"]), lane_of(row["stamp"]), row["state"] == SETTLED
    window, experiment = rules[lane, WINDOW], rules[lane, EXPERIMENT]
    if time <= ends[experiment]:
        # A copy is kept only while an earlier impression could still come and make it a trial of its own.
        state = GONE if settled or time + rules[lane, GRACE] <= watermark_ms else COPY
    else:
        state = SETTLED if settled else OPEN
        row["delay"] = NO_DELAY
        earliest = max(time - rules[lane, SKEW], ends[experiment] + 1)
        for index in range(_first_from(rows, conversions, earliest), len(conversions)):
            stamp = rows[conversions[index]]["stamp"]
            if time_of(stamp) > time + window:
                break
            if lane_of(stamp) != 0 and lane_of(stamp) != experiment:
                continue
            verdicts[index] = LATE if settled and verdicts[index] != MATCHED else MATCHED
            if state == OPEN:
                state = CONVERTED
                row["delay"] = round(DELAY_STEPS * math.sqrt(max(0, time_of(stamp) - time) / window))
        ends[experiment] = time + window
    census[lane, row["state"]] -= 1
    census[lane, state] += 1
    row["state"] = state


@kernel
def _first_from(rows: Array, conversions: Ints, time_ms: int) -> int:
    low, high = 0, len(conversions)
    while low < high:
        middle = (low + high) // 2
        if time_of(rows[conversions[middle]]["stamp"]) < time_ms:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _mark_conversions(
    rows: Array, conversions: Ints, verdicts: Ints, least_window: int, first_new: int, census: Ints
) -> None:
    kept = 0
    for index in range(len(conversions)):
        row = rows[conversions[index]]
        counted = not row["flags"] & SECOND_KEY
        # Only one that finds its trial settled as it arrives is late; others were in time for it.
        state = MATCHED if verdicts[index] == LATE and conversions[index] < first_new else verdicts[index]
        if row["state"] != LATE:
            census[0, row["state"]] -= counted
            census[0, state] += counted
            row["state"] = state
        if len(conversions) > _MANY_CONVERSIONS and 0 < index < len(conversions) - 1:
            # Between two others at most a window apart: a trial that takes it takes one of them too.
            before, after = rows[conversions[kept]]["stamp"], rows[conversions[index + 1]]["stamp"]
            alike = lane_of(before) == lane_of(row["stamp"]) == lane_of(after)
            if alike and time_of(after) - time_of(before) <= least_window:
                census[0, WAITING] -= counted and row["state"] == WAITING
                row["state"] = GONE
                continue
        kept = index
