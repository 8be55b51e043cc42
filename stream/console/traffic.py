"""Sums of trials over time, in periods that grow with the experiment, so that their number stays small."""

import numpy as np

from stream.analysis.result import Timeline
from stream.analysis.timeline import sums_by_point, timeline_of
from stream.arrays import Floats
from stream.experiment.catalog import Catalog
from stream.experiment.spans import Span, parse_time
from stream.records.trials import Trials, period_text

MAX_PERIODS = 72
# Each divides the next, so sums can always be added up into longer periods.
_STEPS_MS = [
    *(seconds * 1_000 for seconds in (2, 10, 30)),
    *(minutes * 60_000 for minutes in (1, 5, 15, 30)),
    *(hours * 3_600_000 for hours in (1, 3, 6, 12)),
    *(days * 86_400_000 for days in (1, 7, 28, 364, 36_400)),
]


class TrafficTimeline:
    """The result does not depend on how the trials are cut into pages."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._step_ms = _STEPS_MS[0]
        self._sums: dict[int, Floats] = {}  # by the start of the period

    def add(self, trials: Trials) -> None:
        if not len(trials):
            return
        times = [int(trials.time_ms.min()), int(trials.time_ms.max()), *self._sums]
        first_ms, last_ms = min(times), max(times)
        step_ms = next(s for s in _STEPS_MS if s >= self._step_ms and last_ms // s - first_ms // s < MAX_PERIODS)
        periods, point = np.unique(trials.time_ms // step_ms, return_inverse=True)
        new = sums_by_point(self._catalog, trials, point, len(periods))
        sums: dict[int, Floats] = {}
        for time_ms, column in [*self._sums.items(), *zip((periods * step_ms).tolist(), new.T, strict=True)]:
            start_ms = time_ms // step_ms * step_ms
            sums[start_ms] = sums[start_ms] + column if start_ms in sums else column
        self._step_ms, self._sums = step_ms, sums

    def timeline(self) -> Timeline | None:
        """Quiet periods are included. None until there are two periods."""
        if len(self._sums) < 2:
            return None
        starts = range(min(self._sums), max(self._sums) + 1, self._step_ms)
        nothing = np.zeros_like(self._sums[starts[0]])
        sums = np.stack([self._sums.get(start_ms, nothing) for start_ms in starts], axis=1)
        names = list(map(period_text, starts))
        return timeline_of(self._catalog, sums, names, dated=True, with_value=self._catalog.goal.value)


def impressions_within(timeline: Timeline, span: Span) -> float:
    """Of a timeline that `TrafficTimeline` made. A period that is partly in the span counts in proportion."""
    first_ms, second_ms = (parse_time(period, "period") for period in timeline.periods[:2])
    edges_ms = first_ms + (second_ms - first_ms) * np.arange(len(timeline.periods) + 1)
    before, until_end = np.interp(span, edges_ms, np.cumsum([0, *timeline.impressions]))
    return float(until_end - before)
