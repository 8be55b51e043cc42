"""Turns the contexts of a batch of impressions into codes and readings, a key at a time.

Whole contexts seldom repeat, but the values of each key do. So each key has a cache of its own, and numbers need none.
"""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial, reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import astuple

from stream.arrays import Codes, Readings
from stream.events.dropped import fault_of, gaps_of
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.readings import as_text, number_readings, text_reading

_CACHED = 2_048  # values of each key
_LONGEST_SPELLING = 100


class ReadContexts(NamedTuple):
    """Each has a row for each impression."""

    codes: Codes  # a column for each context key of the catalog
    readings: Readings  # a column for each binned key
    gaps: Codes  # see `dropped`


class ContextReader:
    """For one experiment. `declared` are the keys that it has today."""

    def __init__(self, catalog: Catalog, declared: Collection[str]) -> None:
        self._columns = list(catalog.context_columns.values())
        self._declared = np.array([column.name in declared for column in self._columns], np.bool_)
        self._texts = {column.name: _Texts() for column in self._columns if column.kind == "text"}
        # A listed value's code is in the low 16 bits of what these give, and what is wrong with a value in the high.
        self._cached: list[Callable[[Any], int]] = [
            lru_cache(_CACHED, typed=True)(partial(_code_and_fault, column)) for column in self._columns
        ]

    def read(self, contexts: Sequence[Any]) -> ReadContexts:
        """Takes Structs with a field for each context key of the catalog."""
        keys, rows = len(self._columns), len(contexts)
        flat: list[Any] = reduce(iadd, map(astuple, contexts), [])
        words, readings = np.ones((keys, rows), np.uint32), []
        for at, column in enumerate(self._columns):
            values = flat[at::keys]
            if not column.is_binned:
                words[at] = np.fromiter(map(self._cached[at], values), np.uint32, rows)
                continue
            own = number_readings(values) if column.kind == "number" else self._texts[column.name].read(values)
            readings.append(own)
            if not own.all():
                lacking = np.flatnonzero(own == 0).tolist()
                words[at, lacking] = list(map(self._cached[at], map(values.__getitem__, lacking)))
        codes = words.astype(np.uint16)
        gaps = np.zeros(rows, np.uint16) if codes.all() else gaps_of(words[self._declared] >> 16)
        return ReadContexts(codes.T, np.array(readings, np.uint32).reshape(len(readings), rows).T, gaps)

    def spelling(self, key: str, reading: int) -> str | None:
        """How a text with this reading was spelled, if one has come lately."""
        return self._texts[key].spelling(reading)


class _Texts:
    """One key's recent texts. They are kept only in memory, for as long as one may turn out to be common."""

    def __init__(self) -> None:
        self._recent: dict[int, str] = {}
        self._earlier: dict[int, str] = {}
        self._readings = _Readings(self._recent)

    def read(self, values: list[Any]) -> Readings:
        if len(self._readings) > _CACHED:
            self._earlier, self._recent = self._recent, {}
            self._readings = _Readings(self._recent)
        return np.fromiter(map(self._readings.__getitem__, values), np.uint32, len(values))

    def spelling(self, reading: int) -> str | None:
        text = self._recent.get(reading) or self._earlier.get(reading)
        return text if text and text.isprintable() else None


class _Readings(dict[object, int]):
    def __init__(self, spellings: dict[int, str]) -> None:
        self._spellings = spellings

    def __missing__(self, value: object) -> int:
        text = value.strip() if type(value) is str else as_text(value)
        reading = text_reading(text)
        if len(text) <= _LONGEST_SPELLING:
            self._spellings.setdefault(reading, text)
            if value != 0 and value != 1:  # a dict would take these for false and true
                self[value] = reading
        return reading


def _code_and_fault(column: Column, value: object) -> int:
    return column.code_of(value) or fault_of(column, value) << 16
