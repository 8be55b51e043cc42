"""Decides, among the rows of one key, which impressions are trials and which trials converted.

The answer depends only on which rows there are, so arrival order cannot matter. For each experiment, in order
of time: an impression within the window of the last trial is a copy, and any other opens a trial. A trial takes
the conversions from the clock skew before it to the window after it, except those that the trial before could take.
Of conversions that are copies of each other, only the earliest counts.

Impressions that are outside an experiment (off or forced) go through the same steps among themselves, so that their
conversions match something. They are never a trial's copies, and no trial is theirs. A trial takes the conversions that
it would take without them, except for those dated before it that one of them could take, and those in the window of
a forced one. A pause must not take conversions from open trials, or their layouts would look worse than they are.

Keys that aliases link are matched together, as the members of one group. A trial stands for its person: the members
that are joined to its own key by links that hold for it (aliases.py). It takes the impressions and the conversions of
all of them. Rows keep their own keys, so a link that comes or goes needs only another match.

`census[lane, state]` counts the rows in each state, with all conversions under lane 0. The join moves its counts of
conversions other than WAITING into its running totals after each call, so those hold only what the call changed.
"""

import math
from typing import TypeAlias

import numpy as np

from stream.arrays import Array, Flags, Hashes, Ints
from stream.hashing import hash_rows
from stream.jit import kernel
from stream.join.aliases import People
from stream.join.orders import PastOrders, recall
from stream.join.remembered import oldest_in_force_ms
from stream.join.rows import (
    ARM,
    CONVERTED,
    COPY,
    DELAY_STEPS,
    FORCED,
    GONE,
    LATE,
    MATCHED,
    NEVER,
    NO_DELAY,
    NO_VALUE,
    OPEN,
    REFUND,
    REPEATED,
    SECOND_KEY,
    SETTLED,
    SHARED,
    WAITING,
    Rows,
    is_outside,
    lane_of,
    stamp_of,
    time_of,
)
from stream.join.timing import EXPERIMENT, GRACE, METRICS, SKEW, VALUED, WINDOW, Lanes

_MANY_CONVERSIONS = 64  # for one key; beyond this, those that could never decide an outcome are dropped
MAX_CONVERSIONS = 10_000  # for one key and metric at a time; beyond this, the latest are dropped whatever they are

# The lanes' rules, heeds and hold. Arrays that are written go by themselves, since numba can drop writes to a tuple's.
_Tables: TypeAlias = tuple[Ints, Array, Ints]


def match(
    table: Rows, people: People, orders: Array, lanes: Lanes, watermark_ms: int, first_new: int, census: Ints
) -> None:
    """Gives every row of these people its state, and each trial its outcomes. Rows from `first_new` on are new.

    `orders` are the people's past orders.
    """
    found = np.sort(table.with_keys(people.keys))  # so that of two equal rows, the one that came first stays
    rows, (codes, decisions, values, readings) = table.rows.take(found), table.sides.at(found)
    # Copies with the same time may differ: which one counts must not depend on which came first.
    shown = rows["state"] < WAITING
    sums = [side @ _odd_numbers(side.shape[1]) for side in (codes, decisions, readings)]
    sums[1] += sums[2] << 20
    amounts = values.sum(axis=1).view(np.int64) * (rows["flags"] & NO_VALUE == 0)
    content = hash_rows([np.where(shown, sums[0], amounts), sums[1] * shown, rows["flags"] & ARM, rows["visitor"]])
    # Within a group come its conversions, and then each experiment's impressions: those outside it (odd), and the rest.
    numbers = lanes.rules[:, EXPERIMENT][lane_of(rows["stamp"])]
    kinds = ((2 * numbers - is_outside(rows["stamp"])) * shown).astype(np.uint16)
    groups, members = people.of(rows["key"])
    ties = (content, members) if len(people.links) else (content,)
    order = np.lexsort((*ties, rows["stamp"], kinds, groups))
    order_groups, order_members = people.of(orders["key"])
    past = np.lexsort((orders["identity"], order_members, orders["experiment"], orders["time_ms"], order_groups))
    _match(
        table.rows,
        table.sides.values,
        table.metric_delays,
        (groups[order], found[order], members[order], kinds[order]),
        (people.link_group, people.links),
        (order_groups[past], orders.take(past), order_members[past]),
        int(people.member.max(initial=0)) + 1,
        (lanes.rules, lanes.heeds, lanes.hold),
        watermark_ms,
        first_new,
        census,
    )


def _odd_numbers(count: int) -> Ints:
    """Weights for summing a row into one number, which columns of zeros added later do not change."""
    return np.arange(1, count + 1) ** 9 | 1


@kernel
def _match(
    rows: Array,
    values: Array,
    metric_delays: Array,
    sorted_rows: tuple[Hashes, Ints, Ints, Array],
    sorted_links: tuple[Hashes, Ints],
    sorted_orders: tuple[Hashes, Array, Ints],
    most_members: int,
    tables: _Tables,
    watermark_ms: int,
    first_new: int,
    census: Ints,
) -> None:
    """Each `sorted_` table begins with the group of each of its rows."""
    (rules, _, hold), (groups, places, members, kinds) = tables, sorted_rows
    # For each conversion: its new state, and the one before it in its group that has its identity, or -1.
    all_verdicts, all_originals = np.full(len(places), WAITING), np.full(len(places), -1)
    ends, spare_until = np.empty(most_members, np.int64), np.empty(most_members, np.int64)
    person = np.empty(most_members, np.bool_)
    start = first_link = first_order = 0
    while start < len(places):
        group = groups[start]
        (_, end), first_shown = _span_of(groups, group, start), start
        first_link, end_link = _span_of(sorted_links[0], group, first_link)
        first_order, end_order = _span_of(sorted_orders[0], group, first_order)
        for index in range(start, end):
            rows[places[index]]["flags"] |= SHARED
            first_shown += kinds[index] == 0
        conversions, verdicts = places[start:first_shown], all_verdicts[start:first_shown]
        originals = all_originals[start:first_shown]
        if len(conversions) > 1:
            _find_copies(rows, conversions, verdicts, originals, hold)

        # For each member, in the experiment at hand, `ends` has where the window of its last trial ended. Until
        # `spare_until`, a further impression of it could not become a trial even if a link were cut.
        size, first_of_kind = min(most_members, end_link - first_link + 1), first_shown
        first_outside = first_shown  # from here to `first_of_kind` are the impressions outside the experiment at hand
        for index in range(first_shown, end):
            if index == first_shown or kinds[index] != kinds[index - 1]:
                follows_outside = kinds[index] % 2 == 0 and kinds[first_of_kind] == kinds[index] - 1
                first_outside, first_of_kind = first_of_kind if follows_outside else index, index
                for other in range(size):
                    ends[other] = spare_until[other] = -NEVER
            at, member = places[index], members[index]
            row = rows[at]
            time, lane, before = time_of(row["stamp"]), lane_of(row["stamp"]), row["state"]
            if time <= ends[member]:
                # A copy is kept only while an earlier impression, or a cut link, could still make it a trial.
                is_spare = time <= spare_until[member] and time + rules[lane, GRACE] <= watermark_ms
                row["state"] = GONE if before == SETTLED or is_spare else COPY
                if time > spare_until[member]:
                    spare_until[member] = _next_end(rows, places[first_of_kind:index], rules, time)
            else:
                window_end = spare_until[member] = time + rules[lane, WINDOW]
                _open(rows, values, metric_delays, at)
                _find_person(person[:size], member, sorted_links[1][first_link:end_link], time, window_end)
                if len(conversions):
                    candidates = conversions, members[start:first_shown], originals
                    past = sorted_orders[1][first_order:end_order], sorted_orders[2][first_order:end_order]
                    outside = places[first_outside:first_of_kind], members[first_outside:first_of_kind]
                    _convert(rows, values, metric_delays, at, outside, candidates, verdicts, past, person, ends, tables)
                for other in range(size):
                    ends[other] = max(ends[other], window_end) if person[other] else ends[other]
            census[lane, before] -= 1
            census[lane, row["state"]] += 1

        if len(conversions):
            _mark_conversions(rows, conversions, verdicts, rules[0, WINDOW], first_new, census)
        start = end


@kernel
def _open(rows: Array, values: Array, metric_delays: Array, at: int) -> None:
    """Makes an impression a trial with no outcomes yet. One that has settled stays so."""
    row = rows[at]
    row["state"], row["delay"] = SETTLED if row["state"] == SETTLED else OPEN, NO_DELAY
    for column in range(metric_delays.shape[1]):
        metric_delays[at, column] = 0
    for column in range(values.shape[1]):
        values[at, column] = 0.0


@kernel
def _span_of(groups: Hashes, group: np.uint64, first: int) -> tuple[int, int]:
    """Where this group's rows lie, which is not before `first`."""
    while first < len(groups) and groups[first] < group:
        first += 1
    end = first
    while end < len(groups) and groups[end] == group:
        end += 1
    return first, end


@kernel
def _next_end(rows: Array, impressions: Ints, rules: Ints, time_ms: int) -> int:
    """The first end of a window from this time on, among the trials of these impressions."""
    first_ms = NEVER
    for at in impressions:
        end_ms = time_of(rows[at]["stamp"]) + rules[lane_of(rows[at]["stamp"]), WINDOW]
        if rows[at]["state"] != GONE and rows[at]["state"] != COPY and end_ms >= time_ms:
            first_ms = min(first_ms, end_ms)
    return first_ms


@kernel
def _is_outsiders(
    rows: Array, outside: tuple[Ints, Ints], person: Flags, rules: Ints, at_ms: int, trial_ms: int
) -> bool:
    """Whether a conversion is kept from a trial. `outside` has the off and forced impressions, and their members."""
    places, members = outside
    for index in range(len(places)):
        row = rows[places[index]]
        if person[members[index]] and row["state"] != GONE and row["state"] != COPY:
            start_ms, lane = time_of(row["stamp"]), lane_of(row["stamp"])
            in_window = start_ms - rules[lane, SKEW] <= at_ms <= start_ms + rules[lane, WINDOW]
            if in_window and (row["flags"] & FORCED or max(start_ms, at_ms) < trial_ms):
                return True
    return False


@kernel
def _find_person(person: Flags, member: int, links: Ints, time_ms: int, end_ms: int) -> None:
    """Marks this member, and all that are joined to it by links that hold for a trial with this window."""
    for other in range(len(person)):
        person[other] = other == member
    oldest_ms, grown = oldest_in_force_ms(time_ms), True
    while grown:
        grown = False
        for link in range(len(links)):
            one, other, dated_ms, from_ms, cut_ms = links[link]
            if person[one] != person[other] and dated_ms >= oldest_ms and from_ms <= end_ms < cut_ms:
                person[one] = person[other] = grown = True


@kernel
def _find_copies(rows: Array, conversions: Ints, verdicts: Ints, originals: Ints, hold: Ints) -> None:
    """The verdict is COPY for one that no trial could take in place of its original.

    Any other goes on a chain of its identity, through `originals`. It has another key than the earlier ones, or may
    convert an experiment that they do not name.
    """
    identities = np.empty(len(conversions), np.int64)
    for index in range(len(conversions)):
        identities[index] = np.int64(rows[conversions[index]]["visitor"]) * len(conversions) + index
    identities.sort()
    latest = -1  # on this identity's chain
    for place in range(len(identities)):
        identity, index = divmod(identities[place], len(conversions))
        if place == 0 or identity == 0 or identity != identities[place - 1] // len(conversions):
            latest = -1
        row, earlier = rows[conversions[index]], latest
        lane = lane_of(row["stamp"])
        while earlier >= 0 and verdicts[index] != COPY:
            other = rows[conversions[earlier]]
            if time_of(row["stamp"]) - time_of(other["stamp"]) > hold[lane, WAITING]:
                break  # too long ago to be sure of still being here
            if other["key"] == row["key"] and _is_for(other["stamp"], lane):
                verdicts[index] = COPY
            earlier = originals[earlier]
        if verdicts[index] != COPY:
            originals[index], latest = latest, index


@kernel
def _is_for(stamp: int, experiment: int) -> bool:
    return lane_of(stamp) == 0 or lane_of(stamp) == experiment


@kernel
def _convert(
    rows: Array,
    values: Array,
    metric_delays: Array,
    at: int,
    outside: tuple[Ints, Ints],
    candidates: tuple[Ints, Ints, Ints],
    verdicts: Ints,
    past: PastOrders,
    person: Flags,
    ends: Ints,
    tables: _Tables,
) -> None:
    """Gives one trial its outcomes, from its group's conversions with their members and their `originals`."""
    (rules, heeds, _), (conversions, members, originals) = tables, candidates
    row = rows[at]
    time, lane, settled = time_of(row["stamp"]), lane_of(row["stamp"]), row["state"] == SETTLED
    window, experiment, earliest = rules[lane, WINDOW], rules[lane, EXPERIMENT], time - rules[lane, SKEW]

    def is_own(member: int, stamp: int) -> bool:
        fits = person[member] and time_of(stamp) >= max(earliest, ends[member] + 1) and _is_for(stamp, experiment)
        return fits and not (len(outside[0]) and _is_outsiders(rows, outside, person, rules, time_of(stamp), time))

    for index in range(_first_from(rows, conversions, earliest), len(conversions)):
        conversion, earlier = rows[conversions[index]], originals[index]
        if time_of(conversion["stamp"]) > time + window:
            break
        if verdicts[index] == COPY or not is_own(members[index], conversion["stamp"]):
            continue
        # An original from before this trial may expire while the trial is open, so only `past` may speak of those.
        while earlier >= 0 and not is_own(members[earlier], rows[conversions[earlier]]["stamp"]):
            earlier = originals[earlier]
        # Once the trial has settled, even an original from within it may have expired.
        repeated, refunded = earlier >= 0 or (settled and conversion["state"] == REPEATED), -1
        if len(past[0]) and conversion["visitor"] and not repeated:
            repeated, refunded = recall(past, person, conversion, experiment, time + window)
        if refunded >= 0 and not is_own(past[1][refunded], stamp_of(past[0][refunded]["time_ms"], 0)):
            continue
        delay = round(DELAY_STEPS * math.sqrt(max(0, time_of(conversion["stamp"]) - time) / window))
        for metric in range(rules[lane, METRICS]):  # the goal is the first
            needs_value = metric == 0 and rules[lane, VALUED]
            if heeds[lane, metric] != conversion["delay"] or (needs_value and conversion["flags"] & NO_VALUE):
                continue
            if repeated:
                verdicts[index] = REPEATED if verdicts[index] == WAITING else verdicts[index]
                break
            verdicts[index] = LATE if settled and verdicts[index] != MATCHED else MATCHED
            if needs_value:
                values[at, 0] += values[conversions[index], 0]
            if conversion["flags"] & REFUND and conversion["delay"] == heeds[lane, 0]:
                continue
            if metric == 0 and row["state"] == OPEN:
                row["state"], row["delay"] = CONVERTED, delay
            elif metric > 0 and metric_delays[at, metric - 1] == 0:
                metric_delays[at, metric - 1] = delay + 1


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
        if other["visitor"] or other["key"] != row["key"] or other["delay"] != row["delay"]:
            return False
        if lane_of(other["stamp"]) != lane_of(row["stamp"]):
            return False
    return bool(row["visitor"] == 0 and time_of(after["stamp"]) - time_of(before["stamp"]) <= least_window)
