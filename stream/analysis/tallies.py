"""What the analysis keeps of any number of trials: their sums, and every visit of a sample of the visitors."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.analysis.decision_ages import DecisionAges
from stream.experiment.columns import Column
from stream.records.trials import Trials

MAX_VISITS = 400_000
_UNMERGED_ROWS = 2_000_000  # beyond this, the pages that are held are summed
_HASHES = 2**32


class Tallies(NamedTuple):
    rows: Trials  # summed by hour, arm, layout, context and age of the decision, as `Trials.merged` does
    visits: Trials  # not summed. Of a visitor it has all the trials or none; it has no trial without a visitor.
    sampled: float  # the share of visitors who are in `visits`
    span_ms: tuple[int, int] | None  # the times of the first and the last dated trial
    labels: tuple[str, ...] = ()  # the names of periods -1, -2, ..., if that is known to be their order in time
    texts: tuple[Column, ...] = ()  # as for a `Table`

    @classmethod
    def of(cls, pages: Iterable[Trials], columns: int) -> "Tallies":
        """Holds one page at a time. The result does not depend on how the trials are cut into pages."""
        tallier = Tallier(columns)
        for page in pages:
            tallier.add(page)
        return tallier.tallies()


class Tallier:
    """Sums trials as they come. More may be added after `tallies` has been called."""

    def __init__(self, columns: int) -> None:
        self._parts, self._rows, self._most = [Trials.empty(columns)], 0, _UNMERGED_ROWS
        self._sample = VisitorSample(columns)
        self._ages = DecisionAges()
        self._span_ms: tuple[int, int] | None = None

    def add(self, page: Trials) -> None:
        if len(dated := page.time_ms[page.time_ms > 0]):
            times = [int(dated.min()), int(dated.max()), *(self._span_ms or ())]
            self._span_ms = min(times), max(times)
        if (ages := self._ages.of(page)) is not None:
            page = replace(page, decision_age=ages)
        self._sample.add(page)
        self._parts.append(page.by_period())
        self._rows += len(self._parts[-1])
        if self._rows > self._most:
            self._parts = [Trials.concatenated(self._parts)]  # frees the pages before the sums need memory
            self._parts = [self._parts.pop().compacted()]
            self._rows = len(self._parts[0])
            self._most = max(self._most, 2 * self._rows)

    def tallies(self) -> Tallies:
        self._parts = [Trials.concatenated(self._parts)]
        self._parts = [Trials.merged(self._parts)]
        self._rows = len(self._parts[0])
        return Tallies(self._parts[0], self._sample.visits(), self._sample.share, self._span_ms)


class VisitorSample:
    """The trials of the visitors whose hash is below a limit. It is halved whenever there are too many of those."""

    def __init__(self, columns: int) -> None:
        self._parts, self._rows, self._limit = [Trials.empty(columns)], 0, _HASHES

    @property
    def share(self) -> float:
        return self._limit / _HASHES

    def add(self, trials: Trials) -> None:
        if trials.visitor is not None:
            self._parts.append(self._below_limit(trials))
            self._rows += len(self._parts[-1])
            while self._rows > MAX_VISITS:
                self._limit //= 2
                self._parts = [self._below_limit(self.visits())]
                self._rows = len(self._parts[0])

    def visits(self) -> Trials:
        self._parts = [Trials.concatenated(self._parts)]
        return self._parts[0]

    def _below_limit(self, trials: Trials) -> Trials:
        assert trials.visitor is not None
        return trials[np.flatnonzero((trials.visitor > 0) & (trials.visitor <= self._limit - 1))]
