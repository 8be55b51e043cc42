"""The latest trials, open or settled, and their conversions against those that the model expects by now."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.arrays import Floats, Ints, Singles
from stream.experiment.features import Features
from stream.grouping import group_rows
from stream.join.open_trials import OpenTrials
from stream.learn.delays import DelayModel
from stream.learn.subjects import Subjects
from stream.records.posterior import normal_cdf, scores
from stream.records.trials import Trials

_SAMPLE_BYTES = 600_000  # at the most, since a sample may have to be stored
_ROW_BYTES = 24  # without its codes and readings


class TrialSample:
    """Every trial that it is given, or when those are too many, one in every 2, 4, 8, ... whatever their outcomes."""

    def __init__(self, parts: list[Trials] | None = None, stride: int = 1, given: int = 0) -> None:
        self.parts, self.stride, self.given = parts or [], stride, given
        self._rows = sum(map(len, self.parts))

    def add(self, trials: Trials, from_ms: int) -> None:
        rows = np.flatnonzero(trials.time_ms >= from_ms)
        width = sum(column[:1].nbytes for column in (trials.codes, trials.readings) if column is not None)
        while self._rows + len(rows) // self.stride > _SAMPLE_BYTES // (_ROW_BYTES + width):
            self.parts = [Trials.concatenated(self.parts)[::2]] if self.parts else []
            self.stride, self._rows = 2 * self.stride, (self._rows + 1) // 2
        kept, self.given = rows[-self.given % self.stride :: self.stride], self.given + len(rows)
        if len(kept):
            unused = ("snapshot", "propensity", "metric_delay_ms", "value", "metrics", "observed")
            self.parts.append(replace(trials, **dict.fromkeys(unused))[kept])
            self._rows += len(kept)


class OpenSample(NamedTuple):
    parts: list[Trials]
    total: int  # how many open trials they stand for

    @classmethod
    def of(cls, open_trials: OpenTrials, from_ms: int) -> "OpenSample":
        sample, (total, chunks) = TrialSample(), open_trials.since(from_ms, most=_SAMPLE_BYTES // _ROW_BYTES)
        for trials in chunks:
            sample.add(trials, from_ms)
        return cls(sample.parts, total)


class Judged(NamedTuple):
    """Trials in order of time."""

    time_ms: Ints
    subjects: Ints  # see `Subjects.of_trials`
    rates: Floats  # as the model has them, with no fall
    arrived: Floats  # the share of its conversions that have had time to come
    expected: Floats  # conversions by now, given the known falls of its subjects, but not the page's
    converted: Floats

    @classmethod
    def of(
        cls,
        trials: Trials,
        subjects: Subjects,
        features: Features,
        weights: Singles,
        delays: DelayModel,
        until_ms: int,
    ) -> "Judged":
        """`weights` are the rate's."""
        codes = features.catalog.binned(trials.codes, trials.readings)
        alike, numbers = group_rows(codes=codes), subjects.of_trials(trials, codes)
        rates = normal_cdf(scores(weights, features.active(codes[alike.first])))[alike.of_row]
        arrived, converted = delays.told(trials, until_ms)
        expected = rates * arrived * subjects.ratios[numbers].prod(axis=1)
        return cls(trials.time_ms, numbers, rates, arrived, expected, converted.astype(np.float64))

    def rows(self, rows: slice) -> "Judged":
        return Judged._make(column[rows] for column in self)

    def only(self, subjects: Ints) -> "Judged":
        """The same trials, but only those that have one of these subjects count."""
        has = np.isin(self.subjects, subjects).any(axis=1)
        return self._replace(rates=self.rates * has, expected=self.expected * has, converted=self.converted * has)

    def shares(self, count: int) -> Floats:
        """For each of so many subjects, its share of the conversions that these trials would bring with no fall."""
        totals = np.bincount(self.subjects.ravel(), np.repeat(self.rates, self.subjects.shape[1]), count)
        shares: Floats = totals / max(self.rates.sum(), 1e-12)
        return shares
