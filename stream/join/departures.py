"""From the join's rows to trials."""

import numpy as np

from stream.arrays import Array, Flags, Ints
from stream.join.rows import ARM, DELAY_STEPS, NO_DELAY, Rows, lane_of, time_of
from stream.join.timing import METRICS, VALUED, WINDOW, Lanes
from stream.records.trials import Trials


def trials_at(table: Rows, places: Ints, lanes: Lanes, lane: int) -> Trials:
    """From rows of one experiment, of which this is a lane."""
    rules = lanes.rules
    rows, (codes, decisions, values, readings) = table.rows.take(places), table.sides.at(places)

    def in_ms(delays: Array, happened: Flags) -> Ints:
        delay_ms, where = np.zeros(delays.shape, np.int64), np.nonzero(happened)
        delay_ms[where] = np.rint((delays[where] / DELAY_STEPS) ** 2 * rules[lane_of(rows["stamp"][where[0]]), WINDOW])
        return delay_ms

    converted, metrics = rows["delay"] != NO_DELAY, rules[lane, METRICS] - 1
    others = table.metric_delays.take(places, axis=0)[:, :metrics] if metrics else None
    return Trials(
        time_ms=time_of(rows["stamp"]),
        arm=rows["flags"] & ARM,
        codes=codes.astype(np.uint16),
        impressions=np.ones(len(rows), np.int64),
        conversions=converted.astype(np.int64),
        visitor=rows["visitor"].copy(),
        delay_ms=in_ms(rows["delay"], converted),
        snapshot=decisions[:, 0].copy() if decisions.shape[1] > 0 else None,
        propensity=decisions[:, 1].copy().view(np.float32) if decisions.shape[1] > 1 else None,
        metric_delay_ms=None if others is None else in_ms(others - 1, others > 0),
        value=values[:, 0].copy() if rules[lane, VALUED] else None,
        metrics=None if others is None else (others > 0) @ (1 << np.arange(metrics, dtype=np.uint32)),
        readings=readings if readings.shape[1] else None,
    )
