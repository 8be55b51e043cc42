"""Decides, among the rows of one key, which impressions are trials and which trials converted.

The answer depends only on which rows there are, so arrival order cannot matter. For each experiment, in order
of time: an impression within the window of the last trial is a copy, and any other opens a trial. A trial takes
the conversions from the clock skew before it to the window after it, except those that the trial before could take.
Of conversions that are copies of each other, only the earliest counts.

`census[lane, state]` counts the rows in each state, with all conversions under lane 0. The join moves its counts of
MATCHED and LATE conversions into its running totals after each call, so those two hold only what the call changed.
"""

import math
from typing import TypeAlias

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
    NO_VALUE,
    OPEN,
    REFUND,
    SECOND_KEY,
    SETTLED,
    SHARED,
    WAITING,
    Rows,
    distinct,
    lane_of,
    time_of,
)
from stream.join.timing import EXPERIMENT, GRACE, METRICS, SKEW, VALUED, WINDOW, Lanes

_MANY_CONVERSIONS = 64  # for one key; beyond this, those that could never decide an outcome are dropped
MAX_CONVERSIONS = 10_000  # for one key and metric at a time; beyond this, the latest are dropped whatever they are
_KEYS_AT_ONCE = 100_000

_Tables: TypeAlias = tuple[
    Ints, Array, Ints
]  # the lanes' rules, heeds and hold. numba drops writes to a tuple's arrays


def match(table: Rows, keys: Hashes, lanes: Lanes, watermark_ms: int, first_new: int, census: Ints) -> None:
    """Gives every row of these keys its state, and each trial its outcomes. Rows from `first_new` on are new."""
    keys = distinct(keys)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        found = table.with_keys(keys[start : start + _KEYS_AT_ONCE])
        rows, (codes, decisions, values) = table.rows[found], table.sides.at(found)
        # Copies with the same time may differ: which one counts must not depend on which came first.
        shown = rows["state"] < WAITING
        sums = codes @ _odd_numbers(codes.shape[1]), decisions @ _odd_numbers(decisions.shape[1])
        amounts = values.sum(axis=1).view(np.int64) * (rows["flags"] & NO_VALUE == 0)
        content = hash_rows([np.where(shown, sums[0], amounts), sums[1] * shown, rows["flags"] & ARM, rows["visitor"]])
        order = found[np.lexsort((content, rows["stamp"], rows["key"]))]
        tables, outcomes = (lanes.rules, lanes.heeds, lanes.hold), (table.sides.values, table.metric_delays)
        _match(table.rows, *outcomes, order, tables, watermark_ms, first_new, census)


def _odd_numbers(count: int) -> Ints:
    """Weights for summing a row into one number, which columns of zeros added later do not change."""
    return np.arange(1, count + 1) ** 9 | 1


@kernel
def _match(
    rows: Array,
    values: Array,
    metric_delays: Array,
    order: Ints,
    tables: _Tables,
    watermark_ms: int,
    first_new: int,
    census: Ints,
) -> None:
    rules, _, hold = tables
    ends = np.empty(len(rules), np.int64)
    # For each of a key's conversions: its row, its new state, and the one before it that it is a copy of, or -1.
    scratch = np.empty((3, len(order)), np.int64)
    conversions, verdicts, originals = scratch[0], scratch[1], scratch[2]
    start = 0
    while start < len(order):
        end, count = start, 0
        while end < len(order) and rows[order[end]]["key"] == rows[order[start]]["key"]:
            row = rows[order[end]]
            row["flags"] |= SHARED
            if row["state"] >= WAITING:
                conversions[count], verdicts[count], originals[count] = order[end], WAITING, -1
                count += 1
            else:
                ends[rules[lane_of(row["stamp"]), EXPERIMENT]] = -NEVER
            end += 1
        own = conversions[:count]
        if count > 1:
            _find_copies(rows, own, verdicts, originals, hold)
        for place in range(start, end):
            if rows[order[place]]["state"] < WAITING:
                _judge(
                    rows,
                    values,
                    metric_delays,
                    order[place],
                    own,
                    verdicts,
                    originals,
                    tables,
                    ends,
                    watermark_ms,
                    census,
                )
        _mark_conversions(rows, own, verdicts, rules[0, WINDOW], first_new, census)
        start = end


@kernel
def _find_copies(rows: Array, conversions: Ints, verdicts: Ints, originals: Ints, hold: Ints) -> None:
    """A copy's verdict is COPY, unless it may convert an experiment that its original does not name."""
    identities = np.empty(len(conversions), np.int64)
    for index in range(len(conversions)):
        identities[index] = np.int64(rows[conversions[index]]["visitor"]) * len(conversions) + index
    identities.sort()
    latest = -1  # of the ones with this identity that count
    for place in range(len(identities)):
        identity, index = divmod(identities[place], len(conversions))
        if place == 0 or identity == 0 or identity != identities[place - 1] // len(conversions):
            latest = -1
        stamp, earlier = rows[conversions[index]]["stamp"], latest
        if latest >= 0 and time_of(stamp) - time_of(rows[conversions[latest]]["stamp"]) > hold[lane_of(stamp), WAITING]:
            earlier = latest = -1  # too long ago to be sure of still being here
        while earlier >= 0 and not _is_for(rows[conversions[earlier]]["stamp"], lane_of(stamp)):
            earlier = originals[earlier]
        if earlier >= 0:
            verdicts[index] = COPY
        else:
            originals[index], latest = latest, index


@kernel
def _is_for(stamp: int, experiment: int) -> bool:
    return lane_of(stamp) == 0 or lane_of(stamp) == experiment


@kernel
def _judge(
    rows: Array,
    values: Array,
    metric_delays: Array,
    at: int,
    conversions: Ints,
    verdicts: Ints,
    originals: Ints,
    tables: _Tables,
    ends: Ints,
    watermark_ms: int,
    census: Ints,
) -> None:
    """Gives one impression its state. `ends[experiment]` is where the window of the trial before it ended."""
    rules, heeds, _ = tables
    row = rows[at]
    time, lane, settled = time_of(row["stamp"]), lane_of(row["stamp"]), row["state"] == SETTLED
    window, experiment = rules[lane, WINDOW], rules[lane, EXPERIMENT]
    if time <= ends[experiment]:
        # A copy is kept only while an earlier impression could still come and make it a trial of its own.
        state = GONE if settled or time + rules[lane, GRACE] <= watermark_ms else COPY
    else:
        state = SETTLED if settled else OPEN
        row["delay"], total = NO_DELAY, 0.0
        for column in range(metric_delays.shape[1]):
            metric_delays[at, column] = 0
        earliest = max(time - rules[lane, SKEW], ends[experiment] + 1)
        for index in range(_first_from(rows, conversions, earliest), len(conversions)):
            conversion, earlier = rows[conversions[index]], originals[index]
            if time_of(conversion["stamp"]) > time + window:
                break
            while earlier >= 0 and not _is_for(rows[conversions[earlier]]["stamp"], experiment):
                earlier = originals[earlier]
            # An original from before this trial may expire while the trial is open, so it must never matter here.
            taken = earlier >= 0 and time_of(rows[conversions[earlier]]["stamp"]) >= earliest
            if verdicts[index] == COPY or taken or not _is_for(conversion["stamp"], experiment):
                continue
            delay = round(DELAY_STEPS * math.sqrt(max(0, time_of(conversion["stamp"]) - time) / window))
            for metric in range(rules[lane, METRICS]):  # the goal is the first
                needs_value = metric == 0 and rules[lane, VALUED]
                if heeds[lane, metric] != conversion["delay"] or (needs_value and conversion["flags"] & NO_VALUE):
                    continue
                verdicts[index] = LATE if settled and verdicts[index] != MATCHED else MATCHED
                if needs_value:
                    total += values[conversions[index], 0]
                if conversion["flags"] & REFUND and conversion["delay"] == heeds[lane, 0]:
                    continue
                if metric == 0 and state == OPEN:
                    state, row["delay"] = CONVERTED, delay
                elif metric > 0 and metric_delays[at, metric - 1] == 0:
                    metric_delays[at, metric - 1] = delay + 1
        if values.shape[1]:
            values[at, 0] = total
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
    by_metric = np.zeros(NO_DELAY + 1, np.int32) if len(conversions) > MAX_CONVERSIONS else None
    for index in range(len(conversions)):
        row = rows[conversions[index]]
        counted = not row["flags"] & SECOND_KEY
        # Only one that finds its trial settled as it arrives is late; others were in time for it.
        state = MATCHED if verdicts[index] == LATE and conversions[index] < first_new else verdicts[index]
        if row["state"] != LATE:
            census[0, row["state"]] -= counted
            census[0, state] += counted
            row["state"] = state
        too_many = by_metric is not None and by_metric[row["delay"]] >= MAX_CONVERSIONS
        if state == COPY:
            row["state"] = GONE
        elif too_many or _adds_nothing(rows, conversions, kept, index, least_window):
            census[0, WAITING] -= counted and row["state"] == WAITING
            row["state"] = GONE
        else:
            kept = index
            if by_metric is not None:
                by_metric[row["delay"]] += 1


@kernel
def _adds_nothing(rows: Array, conversions: Ints, kept: int, index: int, least_window: int) -> bool:
    """Whether it lies between two like it that are at most a window apart: a trial that takes it takes one of them."""
    if len(conversions) <= _MANY_CONVERSIONS or not 0 < index < len(conversions) - 1:
        return False
    row, before, after = rows[conversions[index]], rows[conversions[kept]], rows[conversions[index + 1]]
    for other in (before, after):
        if other["visitor"] or other["delay"] != row["delay"] or lane_of(other["stamp"]) != lane_of(row["stamp"]):
            return False
    return bool(row["visitor"] == 0 and time_of(after["stamp"]) - time_of(before["stamp"]) <= least_window)
