"""Which trials count. The posterior, the report and the export all see the record of trials through this."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np

from stream.arrays import Array, Flags, Floats, Ints
from stream.experiment.readings import within_bounds
from stream.experiment.spans import MAX_TIME_MS, Span, union
from stream.learn.visitor_cap import VisitorCap
from stream.records.checkpoint import LeftOut, Outage
from stream.records.pages import Page
from stream.records.reactions import BrokenSpan
from stream.records.trials import PERIOD_MS, Trials


class Selection:
    """Give it the pages in order: how much of a visitor's weight is left depends on the trials before."""

    def __init__(self, cap: VisitorCap | None = None, left_out: LeftOut | None = None) -> None:
        self.cap, self.left_out = cap or VisitorCap(), left_out or LeftOut()

    def select(self, page: Page, ignored: Sequence[Span], outages: Sequence[Outage]) -> Trials:
        trials, left_out = page.trials, self.left_out
        if page.table:  # a row with a count has only its hour, and is left out if a span touches that
            ignored = [(start // PERIOD_MS * PERIOD_MS, end) for start, end in ignored]
        if ignored and (inside := within(trials.time_ms, ignored)).any():
            left_out.ignored += int(trials.impressions[inside].sum())
            left_out.value = running_sum(left_out.value, None if page.table else trials[inside].value)
            trials = trials[~inside]
        if page.table:
            return trials
        if outages and (inside := within(trials.time_ms, [outage[:2] for outage in outages])).any():
            converted = int(trials.conversions[inside].sum())
            left_out.unknown_converted += converted
            left_out.unknown_unconverted += int(inside.sum()) - converted
            left_out.value = running_sum(left_out.value, trials[inside].value)
            trials = trials[~inside]
        admitted = self.cap.admit(trials)
        left_out.capped += len(trials) - len(admitted)
        return admitted

    def copy(self) -> "Selection":
        return Selection(VisitorCap.restored(self.cap.state()))


class CountedTrials:
    """Give it a record's pages in order. One table's "week 1" is not another's, so each gets its own labels."""

    def __init__(self, ignored: Sequence[Span], outages: Sequence[Outage]) -> None:
        self._selection, self._ignored, self._outages = Selection(), ignored, outages
        self._table, self._first_label, self._next_label = "", 0, 0

    def of(self, page: Page) -> Trials:
        trials = self._selection.select(page, self._ignored, self._outages)
        if not page.table:
            return trials
        if page.table != self._table:
            self._table, self._first_label = page.table, self._next_label
        time_ms = np.where(trials.time_ms > 0, trials.time_ms, trials.time_ms - self._first_label)
        self._next_label = max(self._next_label, 1 - int(time_ms.min(initial=1)))
        return msgspec.structs.replace(trials, time_ms=time_ms)


def counted_trials(pages: Iterable[Page], ignored: Sequence[Span], outages: Sequence[Outage]) -> Iterator[Trials]:
    """The trials of a whole record that count."""
    return (trials for trials in map(CountedTrials(ignored, outages).of, pages) if len(trials))


def without_broken(trials: Trials, spans: Sequence[BrokenSpan]) -> Trials:
    """Single trials, less those that these spans leave out."""
    if not spans:
        return trials
    first_ms, last_ms = trials.time_ms.min(initial=MAX_TIME_MS), trials.time_ms.max(initial=0)
    for span in spans:
        if span.start_ms <= last_ms and first_ms < span.end_ms:
            during = (trials.time_ms >= span.start_ms) & (trials.time_ms < span.end_ms)
            trials = trials[~(during & trials_of(span, trials))]
    return trials


def trials_of(span: BrokenSpan, trials: Trials) -> Flags:
    """Which have its variant and are in its segment, whatever their time."""

    def column(table: Array | None, index: int) -> Array:  # trials from before an edit added it have 0
        return np.zeros(len(trials), np.uint32) if table is None or index >= table.shape[1] else table[:, index]

    inside = np.ones(len(trials), np.bool_)
    for place, code in span.codes:
        inside &= column(trials.codes, place) == code
    if span.readings:
        key, bounds = span.readings
        inside &= within_bounds(column(trials.readings, key), bounds)
    return inside


def within(time_ms: Ints, spans: Iterable[Span]) -> Flags:
    inside: Flags = np.searchsorted(np.ravel(union(spans)), time_ms, "right") % 2 == 1
    return inside


def running_sum(total: float, values: Floats | None) -> float:
    """Adds one value at a time, so that the rounding does not depend on how they came in batches."""
    return total if values is None else float(np.r_[total, values[values != 0]].cumsum()[-1])
