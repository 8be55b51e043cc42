"""Says when something happened, and how to leave that time out."""

from collections.abc import Sequence
from typing import NamedTuple

from stream.arrays import Ints
from stream.experiment.spans import format_span, format_time


class Periods(NamedTuple):
    """In order of time. Those of a table that are not dates run -1, -2, ..., and 0 is a table with no periods."""

    start_ms: Ints
    end_ms: Ints  # of one that is not a date: the last period that it includes
    experiment: str | None = None  # None for a table, to which no command applies
    labels: Sequence[str] = ()

    def when(self, run: slice) -> str:
        start_ms, end_ms = int(self.start_ms[run][0]), int(self.end_ms[run][-1])
        if start_ms > 0:
            return format_span(start_ms, end_ms)
        if not start_ms:
            return "in the rows with no period"
        first, last = (repr(self.labels[-p - 1]) if self.labels else f"period {-p}" for p in (start_ms, end_ms))
        return f"in {first}" if first == last else f"from {first} to {last}"

    def remedy(self, run: slice) -> str:
        """The span reaches a period further each way, since a fault seldom begins or ends on a period's edge."""
        if self.experiment is None:
            return "export the table again, or leave those rows out"
        start_ms = int(self.start_ms[max(run.start - 1, 0)])
        ended = run.stop < len(self.end_ms) - 1
        end = format_time(int(self.end_ms[run.stop])) if ended else "TIME_OF_THE_FIX"
        ignore = f"run `mvt-stream ignore {self.experiment} --from {format_time(start_ms)} --to {end}`"
        return ignore if ended or run.start > 1 else f"{ignore}, or `mvt-stream reset {self.experiment}`"
