"""Cuts an experiment's tallies into numbered pages for a compacted topic.

The last page is written again and again until it is full, or its hour has passed and it has a fair number of rows.
So what compaction leaves grows with the cells seen in each hour, not with the traffic or the number of commits.
"""

from collections.abc import Iterator

import msgspec
import numpy as np

from stream.join.trials import UNCONVERTED, Joined
from stream.records.trials import PERIOD_MS, Trials

_FEW_ROWS = 500


class LedgerState(msgspec.Struct):
    pages: int = 0
    labels: int = 0  # undated periods that tables have taken


class Ledger:
    def __init__(self, state: LedgerState | None = None) -> None:
        state = state or LedgerState()
        self.pages, self._labels = state.pages, state.labels
        self._last: Trials | None = None
        self._new: list[Trials] = []

    def add_table(self, table: Trials) -> None:
        """One table's "week 1" is not another's, so each gets undated periods of its own."""
        period = np.where(table.period > 0, table.period, table.period - self._labels)
        self._labels = max(self._labels, 1 - int(period.min(initial=1)))
        self._new.append(msgspec.structs.replace(table, time_ms=period))

    def add_trials(self, trials: Joined) -> None:
        converted = (trials.delay_ms != UNCONVERTED).astype(np.int64)
        period = trials.time_ms // PERIOD_MS * PERIOD_MS
        arm = trials.arm.astype(np.int64)
        self._new.append(Trials(period, arm, trials.codes, np.ones_like(converted), converted))

    def drain(self) -> Iterator[tuple[int, Trials]]:
        """The pages that changed, by number."""
        if not self._new:
            return
        new, self._new = Trials.merged(self._new), []
        last = self._last
        if last is not None and (len(last) < _FEW_ROWS or new.period.max(initial=0) <= last.period.max()):
            new, self.pages = Trials.merged([last, new]), self.pages - 1
        for page in new.pages():
            self._last, self.pages = page, self.pages + 1
            yield self.pages - 1, page

    def state(self) -> LedgerState:
        """Call `drain` first. A ledger made from this starts a new page."""
        return LedgerState(self.pages, self._labels)
