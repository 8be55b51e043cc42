"""Keeps what was worked out from the open trials until enough has happened to change it.

Reading a million open trials again for the sake of a hundred new ones tells nothing. Waiting for a fixed share of news
makes the cost of a snapshot depend on the traffic since the last one, and not on the length of the window.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from stream.records.counts import Counts

T = TypeVar("T")

FEW_OPEN = 20_000  # so few are read for every snapshot
_SHARE = 1 / 64  # of the open trials, of their conversions or of their time


class Moment(NamedTuple):
    counts: Counts
    watermark_ms: int
    window_ms: int


class Reused(Generic[T]):
    def __init__(self) -> None:
        self._kept: tuple[T, object, Moment] | None = None
        self._served: object = None
        self._first_ms = self._first_trials = 0  # when that last changed

    def get(self, work_out: Callable[[], T], now: Moment, basis: object, served: object = None) -> T:
        """`basis` has all that the result depends on, beside the trials and `served`.

        `served` changes when visitors are shown something new, such as another variant. The trials that follow matter
        however many came before, so news is then measured against those alone.
        """
        if served != self._served:
            if self._kept is not None:
                self._first_ms, self._first_trials = now.watermark_ms, now.counts.trials
            self._served, self._kept = served, None
        if self._kept is None or basis != self._kept[1] or self._is_outdated(self._kept[2], now):
            self._kept = work_out(), basis, now
        return self._kept[0]

    def _is_outdated(self, then: Moment, now: Moment) -> bool:
        old, new = then.counts, now.counts
        opened = new.trials - old.trials
        settled = opened - (new.open - old.open)
        conversions = new.converted + new.open_converted - old.converted - old.open_converted
        return (
            max(opened, settled) >= _SHARE * min(new.open - FEW_OPEN, new.trials - self._first_trials)
            or abs(conversions) > _SHARE * new.open_converted
            or now.watermark_ms - then.watermark_ms > _SHARE * min(now.window_ms, now.watermark_ms - self._first_ms)
        )
