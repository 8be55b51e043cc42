"""Decides, among the rows of one key, which impressions are trials and which trials converted.

The answer depends only on which rows there are, so arrival order cannot matter. For each experiment, in order
of time: an impression within the window of the last trial is a copy, and any other opens a trial. A trial takes
the conversions from grace before it to the window after it, except those that the trial before could take.
"""

import math

import numpy as np

from stream.arrays import Array, Hashes, Ints
from stream.jit import kernel
from stream.join.rows import (
    CONVERTED,
    COPY,
    ECHO,
    GONE,
    LATE,
    MATCHED,
    NEVER,
    NUMBER,
    OPEN,
    SETTLED,
    SHARED,
    WAITING,
    Rows,
    distinct,
)

DELAY_STEPS = 65_534
NO_DELAY = 65_535
_MANY_CONVERSIONS = 64  # for one key; beyond this, those that could never decide an outcome are dropped
_KEYS_AT_ONCE = 100_000


def match(table: Rows, keys: Hashes, spans: Ints, watermark_ms: int, fresh: int, census: Ints) -> None:
    """`spans[experiment]` is its window and grace; entry 0 has the least of each. Rows from `fresh` on are new."""
    keys = distinct(keys)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        found = table.with_keys(keys[start : start + _KEYS_AT_ONCE])
        rows = table.rows[found]
        # Copies with the same time may differ: which one is the trial must not depend on which came first.
        mixers = np.arange(1, table.codes.shape[1] + 1) ** 9 | 1
        content = table.codes[found] @ mixers * 4 + (rows["flags"] & 3) + (rows["visitor"].astype(np.int64) << 31)
        order = np.lexsort((content, rows["stamp"], rows["key"]))
        _match(table.rows, found[order], spans, watermark_ms, fresh, census, np.empty((len(spans), 2), np.int64))


@kernel
def _match(rows: Array, order: Ints, spans: Ints, watermark_ms: int, fresh: int, census: Ints, last: Ints) -> None:
    conversions = np.empty(len(order), np.int64)
    verdicts = np.empty(len(order), np.int64)
    start = 0
    while start < len(order):
        end, count = start, 0
        while end < len(order) and rows[order[end]]["key"] == rows[order[start]]["key"]:
            row = rows[order[end]]
            row["flags"] |= SHARED
            last[row["stamp"] & NUMBER, 0] = -NEVER
            if row["state"] >= WAITING:
                conversions[count], verdicts[count] = order[end], WAITING
                count += 1
            end += 1
        for place in range(start, end):
            if rows[order[place]]["state"] < WAITING:
                _judge(rows, order[place], conversions[:count], verdicts, spans, last, watermark_ms, census)
        _mark_conversions(rows, conversions[:count], verdicts, spans[0, 0], fresh, census)
        start = end


@kernel
def _judge(
    rows: Array, at: int, conversions: Ints, verdicts: Ints, spans: Ints, last: Ints, watermark_ms: int, census: Ints
) -> None:
    """Gives one impression its state. `last[experiment]` is where the window of the trial before it ended."""
    row = rows[at]
    time, number, settled = row["stamp"] >> 16, row["stamp"] & NUMBER, row["state"] == SETTLED
    window, grace = spans[number, 0], spans[number, 1]
    if time <= last[number, 0]:
        # A copy is kept only while an earlier impression could still come and make it a trial of its own.
        state = GONE if settled or time + grace <= watermark_ms else COPY
    else:
        state = SETTLED if settled else OPEN
        row["delay"] = NO_DELAY
        for index in range(_first_from(rows, conversions, max(time - grace, last[number, 0] + 1)), len(conversions)):
            stamp = rows[conversions[index]]["stamp"]
            if stamp >> 16 > time + window:
                break
            if stamp & NUMBER != 0 and stamp & NUMBER != number:
                continue
            verdicts[index] = LATE if settled and verdicts[index] != MATCHED else MATCHED
            if state == OPEN:
                state = CONVERTED
                row["delay"] = round(DELAY_STEPS * math.sqrt(max(0, (stamp >> 16) - time) / window))
        last[number, 0] = time + window
    census[number, row["state"]] -= 1
    census[number, state] += 1
    row["state"] = state


@kernel
def _first_from(rows: Array, conversions: Ints, time_ms: int) -> int:
    low, high = 0, len(conversions)
    while low < high:
        middle = (low + high) // 2
        if rows[conversions[middle]]["stamp"] >> 16 < time_ms:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _mark_conversions(rows: Array, conversions: Ints, verdicts: Ints, window: int, fresh: int, census: Ints) -> None:
    kept = 0
    for index in range(len(conversions)):
        row = rows[conversions[index]]
        counted = not row["flags"] & ECHO
        # Only one that finds its trial settled as it arrives is late; others were in time for it.
        state = MATCHED if verdicts[index] == LATE and conversions[index] < fresh else verdicts[index]
        if row["state"] != LATE:
            census[0, row["state"]] -= counted
            census[0, state] += counted
            row["state"] = state
        if len(conversions) > _MANY_CONVERSIONS and 0 < index < len(conversions) - 1:
            # Between two others at most a window apart: a trial that takes it takes one of them too.
            before, after = rows[conversions[kept]]["stamp"], rows[conversions[index + 1]]["stamp"]
            alike = before & NUMBER == row["stamp"] & NUMBER == after & NUMBER
            if alike and (after >> 16) - (before >> 16) <= window:
                census[0, WAITING] -= counted and row["state"] == WAITING
                row["state"] = GONE
                continue
        kept = index
