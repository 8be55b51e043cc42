"""The learner's counts for the health checks, by period, so that a span can be found and then left out."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from stream.arrays import Array, Flags, Floats, Ints
from stream.experiment.spans import Span

BUCKETS = 64


@dataclass(slots=True)
class PeriodCounts:
    """Each array has a row for each period."""

    start_ms: Ints

    # Impressions, as they arrive
    impressions: Floats  # those that were in time
    opened: Floats  # those that opened a trial
    late_impressions: Floats
    rejected_impressions: Floats
    mixed: Floats  # trials in which a reload showed another layout
    missing: Floats  # for each column of the catalog, impressions that lack its context value

    # A sample of the impressions that opened a trial
    sampled: Floats  # for each of BUCKETS groups of visitors
    anonymous: Floats  # those that name no visitor
    arms: Floats  # the four counts of `ArmCounts`
    excess: Floats  # as in `Replays`, with a column for the holdout and then one for each variant
    variance: Floats
    mismatches: Floats  # seen, and by chance

    # Settled trials, as in `SettledCounts`
    trials: Floats
    converted: Floats
    earned: Floats
    variant_trials: Floats
    variant_earned: Floats

    # The goal's conversions that reached no trial
    unmatched: Floats
    late_conversions: Floats
    rejected_conversions: Floats

    # What may explain the unmatched ones
    unnamed: Floats  # those of them that name no experiment
    foreign: Floats  # impressions of experiments that the group does not have

    @classmethod
    def zeros(cls, start_ms: Ints, variants: int, columns: int) -> "PeriodCounts":
        widths = {"missing": columns, "sampled": BUCKETS, "arms": 4, "mismatches": 2}
        widths |= dict.fromkeys(("excess", "variance"), 1 + variants)
        widths |= dict.fromkeys(("variant_trials", "variant_earned"), variants)
        shapes = {name: (len(start_ms), widths[name]) if name in widths else len(start_ms) for name in COUNTS}
        return cls(start_ms, **{name: np.zeros(shape) for name, shape in shapes.items()})

    def regrouped(self, step_ms: int, more_ms: Ints, variants: int, columns: int) -> "PeriodCounts":
        """In periods of this length, among them those of `more_ms`, and with room for new variants and columns."""
        own_ms = self.start_ms // step_ms * step_ms
        new = PeriodCounts.zeros(np.union1d(own_ms, more_ms // step_ms * step_ms), variants, columns)
        kept_ms, firsts = np.unique(own_ms, return_index=True)
        rows = new.start_ms.searchsorted(kept_ms)
        for name in COUNTS if len(rows) else ():
            old, counts = getattr(self, name), getattr(new, name)
            (counts if old.ndim == 1 else counts[:, : old.shape[1]])[rows] = np.add.reduceat(old, firsts)
        return new

    def touching(self, spans: Sequence[Span], step_ms: int) -> Flags:
        starts, ends = np.array(spans, np.int64).reshape(-1, 2).T[:, :, None]
        touched: Array = np.any((starts < self.start_ms + step_ms) & (self.start_ms < ends), axis=0)
        return touched

    def __getitem__(self, rows: Flags) -> "PeriodCounts":
        return PeriodCounts(self.start_ms[rows], **{name: getattr(self, name)[rows] for name in COUNTS})

    @property
    def repeats(self) -> float:
        """The factor by which returning visitors raise the variance of a count.

        A visitor always falls in the same bucket, so it is the factor by which they raise that of the buckets' counts.
        """
        counts = self.sampled.sum(axis=0)
        return max(1.0, float(counts.var(ddof=1) / counts.mean())) if counts.any() else 1.0


COUNTS = tuple(field.name for field in fields(PeriodCounts))[1:]
