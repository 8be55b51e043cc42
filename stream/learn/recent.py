"""The latest trials, open or settled, and their conversions against those that the model expects by now."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.arrays import Codes, Flags, Floats, Ints, Singles
from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.file import spell
from stream.experiment.spans import MAX_TIME_MS
from stream.grouping import group_rows
from stream.join.open_trials import OpenTrials
from stream.learn.delays import DelayModel
from stream.records.posterior import normal_cdf, scores
from stream.records.reactions import BrokenSpan, Fall
from stream.records.trials import Trials

PAGE = 0  # the subject that every trial has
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


def open_sample(open_trials: OpenTrials, from_ms: int) -> list[Trials]:
    sample = TrialSample()
    for trials in open_trials.since(from_ms, most=_SAMPLE_BYTES // _ROW_BYTES):
        sample.add(trials, from_ms)
    return sample.parts


class Subjects:
    """Numbers whatever can have a fall: the page, and then each code of each of the catalog's columns.

    A slot's code 0 is no variant. So its number is free for one variant that is demoted in a single context.
    """

    def __init__(self, catalog: Catalog, falls: Sequence[Fall]) -> None:
        self._columns = catalog.columns
        self._places = {column.name: place for place, column in enumerate(catalog.columns)}
        sizes = [len(column.values) + 1 for column in catalog.columns]
        self.firsts: Ints = np.cumsum([1, *sizes])[:-1]  # each column's code 0
        self.count = 1 + sum(sizes)
        self.is_context: Flags = np.repeat([False, *(not column.is_slot for column in catalog.columns)], [1, *sizes])
        self.is_context[self.firsts] = False
        self._confined = [fall for fall in falls if fall.context and self.of_fall(fall) is not None]
        self.ratios: Floats = np.ones(self.count)  # of their known falls
        for fall in falls:
            if (number := self.of_fall(fall)) is not None:
                self.ratios[number] = fall.ratio

    def of_fall(self, fall: Fall) -> int | None:
        number = self.number(fall.name, fall.value)
        if number is None or not fall.context:
            return number
        return None if self.number(*fall.context) is None else int(self.firsts[self._places[fall.name]])

    def of_trials(self, codes: Codes) -> Ints:
        """One for each column."""
        numbers: Ints = np.add(codes, self.firsts, order="C")
        for fall in self._confined:
            assert fall.context is not None
            variants, values = numbers[:, self._places[fall.name]], numbers[:, self._places[fall.context[0]]]
            inside = (variants == self.number(fall.name, fall.value)) & (values == self.number(*fall.context))
            variants[inside] = self.firsts[self._places[fall.name]]
        return numbers

    def span_of(self, fall: Fall) -> BrokenSpan | None:
        """The trials of a variant's or a context's fall. None for the bin of rare texts, which is no one range."""
        numbers = self.number(fall.name, fall.value), fall.context and self.number(*fall.context)
        codes = tuple(self.place(number) for number in numbers if number)
        place, code = codes[0]
        if not (column := self._columns[place]).is_binned:
            return BrokenSpan(fall.subject, codes, fall.start_ms, MAX_TIME_MS)
        # Codes change with the bins, and readings do not.
        if code == column.missing_code:
            least = most = 0
        elif column.kind == "number":
            least, most = (1, *column.edges)[code - 1], (*column.edges, 1 << 32)[code - 1] - 1
        elif code <= len(column.edges):
            least = most = column.edges[code - 1]
        else:
            return None
        key = sum(each.is_binned for each in self._columns[:place])
        return BrokenSpan(fall.subject, (), fall.start_ms, MAX_TIME_MS, (key, least, most))

    def can_confine(self, slot: str, key: str) -> bool:
        """Bins are fitted anew now and then, so a demotion cannot be kept to one of them."""
        return not self._columns[self._places[key]].is_binned and all(fall.name != slot for fall in self._confined)

    def number(self, name: str, value: str) -> int | None:
        """None if the catalog has no such value, as when its bins have changed."""
        if not name:
            return PAGE
        place = self._places.get(name)
        code = None if place is None else self._columns[place].codes.get(value)
        return None if place is None or code is None else int(self.firsts[place]) + code

    def place(self, number: int) -> tuple[int, int]:
        """Its column and code."""
        place = int(self.firsts.searchsorted(number, "right")) - 1
        return place, number - int(self.firsts[place])

    def names(self, number: int) -> tuple[str, str]:
        place, code = self.place(number)
        return self._columns[place].name, self._columns[place].values[code - 1]

    def spelled(self, number: int) -> str:
        return spell(dict([self.names(number)]))


class Judged(NamedTuple):
    """Trials in order of time."""

    time_ms: Ints
    subjects: Ints  # one for each column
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
        alike, numbers = group_rows(codes=trials.codes), subjects.of_trials(trials.codes)
        rates = normal_cdf(scores(weights, features.active(trials.codes[alike.first])))[alike.of_row]
        arrived, converted = delays.told(trials, until_ms)
        expected = rates * arrived * subjects.ratios[numbers[alike.first]].prod(axis=1)[alike.of_row]
        return cls(trials.time_ms, numbers, rates, arrived, expected, converted.astype(np.float64))

    def rows(self, rows: slice) -> "Judged":
        return Judged._make(column[rows] for column in self)

    def only(self, subject: int) -> "Judged":
        """The same trials, but only those that have this subject count."""
        has = (self.subjects == subject).any(axis=1)
        return self._replace(rates=self.rates * has, expected=self.expected * has, converted=self.converted * has)

    def shares(self, count: int) -> Floats:
        """For each of so many subjects, its share of the conversions that these trials would bring with no fall."""
        totals = np.bincount(self.subjects.ravel(), np.repeat(self.rates, self.subjects.shape[1]), count)
        shares: Floats = totals / max(self.rates.sum(), 1e-12)
        return shares
