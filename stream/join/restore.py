"""Fills an empty join from the journals of an earlier one, whose state it was given."""

from collections.abc import Callable, Iterable

import numpy as np

from stream.arrays import Array, Flags, Hashes, Ints
from stream.join.rows import GONE, LATE, NO_DELAY, OPEN, SETTLED, WAITING, Sides, among, lane_of
from stream.join.settled import until_ms
from stream.join.store import JoinStore
from stream.join.timing import Lanes
from stream.records.journal import Entry
from stream.records.visitors import VisitorEntry

_AS_ARRIVED = np.array([GONE, OPEN, OPEN, OPEN, SETTLED, WAITING, WAITING, LATE, WAITING], np.uint8)  # by state


def restore(store: JoinStore, entries: Callable[[], Iterable[Entry]], visitors: Iterable[VisitorEntry]) -> None:
    """`entries` may be called twice."""
    for links, orders in visitors:
        store.links.restore(links)
        store.orders.restore(orders)
    store.links.restored()
    store.orders.restored()

    table, remember = store.table, store.lanes.remember
    shared, skipped = [np.zeros(0, np.uint64)], False
    for entry in entries():
        settled = entry.settled[until_ms(entry.settled["stamp"], remember) >= store.state.watermark_ms]
        store.settled.add(settled["key"].copy(), settled["stamp"].copy(), remember)
        current, old = _needed(store, entry.rows), store.spare.forgettable(entry.rows)
        skipped |= bool((current & old).any())
        shared.append(_append_again(store, entry, current & ~old))
    if skipped:  # of those old enough to have been forgotten, only the ones that open trials have are taken
        rows = table.rows[: table.size]
        open_keys = store.people(rows["key"][rows["state"] < SETTLED]).keys
        for entry in entries():
            wanted = _needed(store, entry.rows) & store.spare.forgettable(entry.rows)
            shared.append(_append_again(store, entry, wanted & among(entry.rows["key"], open_keys)))

    # Only now: a row's state can depend on one from later in the journal.
    store.match(np.concatenate(shared), counted=False)
    rows = table.rows[: table.size]
    expired = np.flatnonzero((rows["state"] >= WAITING) & (rows["visitor"] != 0))
    store.discard(expired[~store.lanes.current(rows[expired])])


def needed_until_ms(lanes: Lanes, rows: Array) -> Ints:
    """By a restore. A conversion is needed after it has expired, to tell that a later one is only its copy."""
    needed_ms = lanes.until_ms(rows)
    places = np.flatnonzero((rows["state"] >= WAITING) & (rows["visitor"] != 0))
    needed_ms[places] += lanes.hold[lane_of(rows["stamp"][places]), WAITING]
    return needed_ms


def _needed(store: JoinStore, rows: Array) -> Flags:
    explains = (rows["state"] >= WAITING) & (needed_until_ms(store.lanes, rows) >= store.state.watermark_ms)
    needed: Flags = store.lanes.current(rows) | explains
    return needed


def _append_again(store: JoinStore, entry: Entry, wanted: Flags) -> Hashes:
    places = np.flatnonzero(wanted)
    rows = entry.rows.take(places)
    rows["state"] = _AS_ARRIVED[rows["state"]]
    rows["delay"][rows["state"] < WAITING] = NO_DELAY
    return store.append(rows, Sides(*entry.sides).at(places))
