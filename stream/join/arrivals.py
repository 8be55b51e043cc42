"""From a batch of events to the join's rows."""

import numpy as np

from stream.arrays import Array, Floats, Hashes
from stream.events.arrays import Conversions, Impressions
from stream.hashing import hash_rows
from stream.join.rows import NO_VALUE, OPEN, REFUND, SECOND_KEY, WAITING, Sides, lane_of, new_rows, stamp_of, time_of
from stream.join.timing import Lanes
from stream.records.visitors import ORDER


def impression_rows(batch: Impressions, lanes: Lanes) -> tuple[Array, Sides]:
    rows = new_rows(batch.key, stamp_of(batch.time_ms, lanes.for_impressions(batch.experiment, batch.time_ms)), OPEN)
    rows["visitor"], rows["flags"] = batch.visitor, batch.arm
    sides = Sides.none(len(rows))._replace(codes=batch.codes, decisions=_decision_words(batch))
    return rows, sides if batch.readings is None else sides._replace(readings=batch.readings)


def conversion_rows(batch: Conversions, lanes: Lanes, *, keep_values: bool) -> tuple[Array, Sides, Array]:
    """Also returns the rows to remember of those that are orders (see orders.py)."""
    rows, sides = new_rows(batch.key, stamp_of(batch.time_ms, batch.experiment), WAITING), Sides.none(len(batch.key))
    value = np.full(len(rows), np.nan) if batch.value is None else np.asarray(batch.value, np.float64) + 0.0
    has_value, orders = ~np.isnan(value), np.zeros(0, ORDER)
    rows["delay"] = lanes.for_conversions(batch.metric)
    rows["flags"] = batch.second_key * SECOND_KEY + (value < 0) * REFUND + ~(has_value & keep_values) * NO_VALUE
    if batch.id is not None or batch.value is not None:
        # With no id, copies are equal in time and value.
        id = np.zeros(len(rows), np.uint64) if batch.id is None else batch.id
        own = np.where(id != 0, id, hash_rows([batch.time_ms, value.view(np.uint64)]))
        rows["visitor"] = np.where((id != 0) | has_value, _identity(own, rows["delay"], value), 0)
        if batch.order is not None and len(places := np.flatnonzero(batch.order & (rows["visitor"] != 0))):
            orders = _order_rows(rows.take(places), own[places])
    return rows, sides._replace(values=np.nan_to_num(value)[:, None]) if keep_values else sides, orders


def _identity(id: Hashes, metric: Array, value: Floats) -> Hashes:
    """32 bits that copies share, never 0. A refund's amount is in it, since partial refunds often share an id."""
    hashes = hash_rows([id, metric, ~np.isnan(value), np.fmin(value, 0).view(np.uint64)])
    return hashes >> np.uint64(32) | np.uint64(1)


def _order_rows(rows: Array, id: Hashes) -> Array:
    orders = np.empty(len(rows), ORDER)
    orders["key"], orders["time_ms"], orders["experiment"] = rows["key"], time_of(rows["stamp"]), lane_of(rows["stamp"])
    orders["identity"], orders["order"] = rows["visitor"], _identity(id, rows["delay"], np.zeros(len(rows)))
    orders["metric"], orders["refund"] = rows["delay"], rows["flags"] & REFUND != 0
    return orders


def _decision_words(batch: Impressions) -> Array:
    """The snapshot's number and the propensity's bits, as far as the batch has them."""
    words = np.zeros(
        (len(batch.key), 2 if batch.propensity is not None else int(batch.snapshot is not None)), np.uint32
    )
    if batch.snapshot is not None:
        words[:, 0] = batch.snapshot
    if batch.propensity is not None:
        words[:, 1] = batch.propensity.astype(np.float32).view(np.uint32)
    return words
