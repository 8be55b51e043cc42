"""How much time the trials cover, and how fast they come."""

import numpy as np

from stream.analysis.outcomes import DAY_MS
from stream.analysis.tallies import Tallies
from stream.arrays import Floats
from stream.grouping import sums
from stream.records.trials import PERIOD_MS

_QUIET = 0.02  # of a usual day's traffic
_RECENT_DAYS = 7


def covered_ms(tallies: Tallies) -> int | None:
    """From the first dated trial to the last, less the days with next to no traffic. None if no trial is dated.

    So a few test events a week before the launch do not count as a week of data.
    """
    if tallies.span_ms is None or not len(daily := _by_day(tallies)):
        return None
    first, last = tallies.span_ms
    usual = daily @ daily / daily.sum()  # the traffic on the day of an average trial
    return min(last - first + _row_ms(tallies), int((daily > _QUIET * usual).sum()) * DAY_MS)


def daily_impressions(tallies: Tallies) -> float | None:
    """Over the last week, or as much of it as there is."""
    covered = covered_ms(tallies)
    return float(_by_day(tallies)[:_RECENT_DAYS].sum() / min(covered / DAY_MS, _RECENT_DAYS)) if covered else None


def _by_day(tallies: Tallies) -> Floats:
    """The impressions of each 24 hours, from the last backwards."""
    rows = tallies.rows
    period, impressions = rows.period[rows.period > 0], rows.impressions[rows.period > 0]
    return sums((period.max(initial=0) - period) // DAY_MS, impressions)


def _row_ms(tallies: Tallies) -> int:
    """How long the last row lasts. A table of days or hours has only the times at which they start."""
    assert tallies.span_ms is not None
    return next((size for size in (DAY_MS, PERIOD_MS) if not np.any(np.array(tallies.span_ms) % size)), 0)
