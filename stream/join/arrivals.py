"""From a batch of events to the join's rows."""

import numpy as np

from stream.arrays import Array
from stream.events.arrays import Conversions, Impressions
from stream.hashing import hash_rows
from stream.join.rows import NO_VALUE, OPEN, REFUND, SECOND_KEY, WAITING, Sides, new_rows, stamp_of
from stream.join.timing import Lanes


def impression_rows(batch: Impressions, lanes: Lanes) -> tuple[Array, Sides]:
    rows = new_rows(batch.key, stamp_of(batch.time_ms, lanes.for_impressions(batch.experiment, batch.time_ms)), OPEN)
    rows["visitor"], rows["flags"] = batch.visitor, batch.arm
    return rows, Sides.none(len(rows))._replace(codes=batch.codes, decisions=_decision_words(batch))


def conversion_rows(batch: Conversions, lanes: Lanes, *, keep_values: bool) -> tuple[Array, Sides]:
    rows, sides = new_rows(batch.key, stamp_of(batch.time_ms, batch.experiment), WAITING), Sides.none(len(batch.key))
    value = np.full(len(rows), np.nan) if batch.value is None else np.asarray(batch.value, np.float64) + 0.0
    has_value = ~np.isnan(value)
    rows["delay"] = lanes.for_conversions(batch.metric)
    rows["flags"] = batch.second_key * SECOND_KEY + (value < 0) * REFUND + ~(has_value & keep_values) * NO_VALUE
    if batch.id is not None or batch.value is not None:
        # With no id, copies are equal in time and value. An order and its partial refunds often share an id.
        id = np.zeros(len(rows), np.uint64) if batch.id is None else batch.id
        own = np.where(id != 0, id, hash_rows([batch.time_ms, value.view(np.uint64)]))
        identity = hash_rows([own, rows["delay"], has_value, np.fmin(value, 0).view(np.uint64)]) >> np.uint64(
            32
        ) | np.uint64(1)
        rows["visitor"] = np.where((id != 0) | has_value, identity, 0)
    return rows, sides._replace(values=np.nan_to_num(value)[:, None]) if keep_values else sides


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
