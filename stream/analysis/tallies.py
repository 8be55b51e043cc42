"""What the analysis keeps of any number of trials: their sums, and every visit of a sample of the visitors."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stream.records.trials import Trials

MAX_VISITS = 400_000
_UNMERGED_ROWS = 1_000_000


class Tallies(NamedTuple):
    rows: Trials  # summed by hour, arm, layout and context, as `Trials.merged` does
    visits: Trials  # not summed. Of a visitor it has all the trials or none; it has no trial without a visitor.
    sampled: float  # the share of visitors who are in `visits`
    span_ms: tuple[int, int] | None  # the times of the first and the last dated trial
    labels: tuple[str, ...] = ()  # the names of periods -1, -2, ..., if that is known to be their order in time

    @classmethod
    def of(cls, pages: Iterable[Trials], columns: int) -> "Tallies":
        """Holds one page at a time. The result does not depend on how the trials are cut into pages."""
        parts, rows, most = [Trials.empty(columns)], 0, _UNMERGED_ROWS
        visits, kept, limit = [Trials.empty(columns)], 0, 2**32
        times: list[int] = []
        for page in pages:
            if len(dated := page.time_ms[page.time_ms > 0]):
                times = [min(*times, dated.min(), dated.max()), max(*times, dated.min(), dated.max())]
            parts.append(page.by_period())
            if (rows := rows + len(parts[-1])) > most:
                parts = [Trials.concatenated(parts).compacted()]
                rows, most = len(parts[0]), max(most, 2 * len(parts[0]))
            if page.visitor is not None:
                visits.append(_below(page, limit))
                kept += len(visits[-1])
                while kept > MAX_VISITS:
                    limit //= 2
                    visits = [_below(Trials.concatenated(visits), limit)]
                    kept = len(visits[0])
        span_ms = (int(times[0]), int(times[1])) if times else None
        return cls(Trials.merged(parts), Trials.concatenated(visits), limit / 2**32, span_ms)


def _below(trials: Trials, limit: int) -> Trials:
    """The trials of the visitors whose hash is below the limit, which are a fair sample of them."""
    assert trials.visitor is not None
    return trials[np.flatnonzero((trials.visitor > 0) & (trials.visitor <= limit - 1))]
