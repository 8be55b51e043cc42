"""How much time the trials cover, and how fast they come."""

import numpy as np

from stream.analysis.tallies import Tallies
from stream.arrays import Floats
from stream.experiment.durations import DAY_MS
from stream.grouping import sums
from stream.records.trials import PERIOD_MS

_QUIET = 0.02  # of the average day's traffic from then on
_RECENT_MS = 7 * DAY_MS


def covered_ms(tallies: Tallies) -> int | None:
    """From the first dated trial to the last, less the days with next to no traffic. None if no trial is dated.

    So a few test events a week before the launch do not count as a week of data.
    """
    if tallies.span_ms is None or not (tallies.rows.period > 0).any():
        return None
    (first, last), (traffic, each_ms) = tallies.span_ms, _backwards(tallies)
    traffic = traffic[traffic > 0]
    busy = traffic > _QUIET * np.cumsum(traffic) / np.arange(1, len(traffic) + 1)
    return min(last - first + _row_ms(tallies), int(busy.sum()) * each_ms)


def daily_impressions(tallies: Tallies) -> float | None:
    """Over the last week, or as much of it as there is."""
    if not (covered := covered_ms(tallies)):
        return None
    traffic, each_ms = _backwards(tallies)
    count = max(1, _RECENT_MS // each_ms)
    return float(traffic[:count].sum() * DAY_MS / min(covered, count * each_ms))


def _backwards(tallies: Tallies) -> tuple[Floats, int]:
    """The impressions of each day, from the last, or of each row's time if that is longer; and that length."""
    rows, each_ms = tallies.rows, max(DAY_MS, _row_ms(tallies))
    period, impressions = rows.period[rows.period > 0], rows.impressions[rows.period > 0]
    return sums((period.max() - period) // each_ms, impressions), each_ms


def _row_ms(tallies: Tallies) -> int:
    """How long a row lasts: 0 for single trials. A table of hours, days or weeks has only the times when they start."""
    assert tallies.span_ms is not None
    if np.any(np.array(tallies.span_ms) % PERIOD_MS):
        return 0
    gaps = np.diff(np.unique(tallies.rows.period[tallies.rows.period > 0]))
    return int(gaps.min()) if len(gaps) else PERIOD_MS
