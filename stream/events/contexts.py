"""Turns the contexts of a batch of impressions into codes and readings, for all experiments in one pass.

Whole contexts seldom repeat, but the values of each key do. So each key has a cache of its own, and numbers need none.
"""

from collections.abc import Mapping
from functools import reduce
from itertools import compress, repeat
from operator import iadd, is_not
from typing import Any

import numpy as np
from msgspec.structs import astuple

from stream.arrays import Codes, Flags, Ints, Readings
from stream.events.dropped import fault_of, gaps_of
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.readings import as_text, number_readings, text_reading

_CACHED, _LEAST_CACHED = 65_536, 2_048  # values: shared out among a group's text keys, and at least for each key
_LONGEST_CACHED = 100  # characters
_look_up = (
    dict.__getitem__
)  # calls `__missing__` as indexing does, but without first searching the subclass for a method


class KeyCache(dict[object, int]):
    """Gives a listed value's code and a text's reading, and 0 if the key cannot use the value.

    It also knows how recent texts were spelled, in case one turns out to be common. That is never stored.
    """

    def __init__(self, column: Column) -> None:
        self.column, self.room = column, _LEAST_CACHED
        self._recent: dict[int, str] = {}
        self._earlier: dict[int, str] = {}

    def spelling(self, reading: int) -> str | None:
        text = self._recent.get(reading) or self._earlier.get(reading)
        return text if text and text.isprintable() else None

    def __missing__(self, value: object) -> int:
        # Other values go with their type, since a dict takes 1, 1.0 and true for the same.
        key = value if value is None or type(value) is str else (type(value), value)
        if key is not value and key in self:
            return self[key]
        if len(self) >= self.room:
            self.clear()
            self._earlier, self._recent = self._recent, {}
        is_text = self.column.kind == "text"
        word = text_reading(value) if is_text else self.column.code_of(value)
        if type(value) is not str or len(value) <= _LONGEST_CACHED:
            self[key] = word
            if is_text:
                self._recent.setdefault(word, as_text(value))
        return word


class Keys:
    """One experiment's context keys. `declared` are those that it has today."""

    def __init__(self, catalog: Catalog, declared: Mapping[str, object]) -> None:
        self.catalog, self.declared = catalog, declared
        self.caches = {name: KeyCache(c) for name, c in catalog.context_columns.items() if c.kind != "number"}


class ContextReader:
    """For one set of experiments, by number. Its tables go by that number and a column of the codes."""

    def __init__(self, experiments: Mapping[int, Keys], width: int) -> None:
        count = max(experiments, default=0) + 1
        self._caches = [list[KeyCache]() for _ in range(count)]
        self._is_key, self._is_number, self._is_binned, self._declared = np.zeros((4, count, width), np.bool_)
        for number, keys in experiments.items():
            self._caches[number] = list(keys.caches.values())
            for at, column in enumerate(keys.catalog.columns):
                self._is_key[number, at], self._declared[number, at] = not column.is_slot, column.name in keys.declared
                self._is_number[number, at], self._is_binned[number, at] = column.kind == "number", column.is_binned
        texts = [cache for caches in self._caches for cache in caches if cache.column.kind == "text"]
        for cache in texts:
            cache.room = max(_CACHED // len(texts), _LEAST_CACHED)
        self._is_retired = self._is_key & ~self._declared  # sites may go on sending a key that was removed
        binned_keys = self._is_binned.sum(axis=1)
        self._has_reading = np.arange(binned_keys.max()) < binned_keys[:, None]

    def read(self, contexts: list[Any], numbers: Ints, codes: Codes) -> Readings | None:
        """Adds to `codes`, from Structs that have a field for each key of their experiment's catalog, or None."""
        if not self._is_key.any():
            return None
        given = np.frombuffer(bytes(map(is_not, contexts, repeat(None))), np.bool_)
        numbers = numbers * given  # no experiment has the number 0
        values: list[Any] = reduce(iadd, map(astuple, compress(contexts, given.tobytes())), [])
        caches: list[KeyCache] = reduce(iadd, map(self._caches.__getitem__, numbers.tolist()), [])
        # A mask takes the cells of a table row by row, which is the order of `values`.
        is_key = self._is_key.take(numbers, axis=0)
        if not self._has_reading.size:
            codes[is_key] = np.fromiter(map(_look_up, caches, values), np.uint16, len(values))
            codes[self._is_retired.take(numbers, axis=0)] = 0
            return None
        words, is_number = np.zeros(codes.shape, np.uint32), self._is_number.take(numbers, axis=0)
        numeric = is_number[is_key]
        words[is_number] = number_readings(list(compress(values, numeric.tobytes())))
        others = compress(values, (~numeric).tobytes())
        words[is_key ^ is_number] = np.fromiter(map(_look_up, caches, others), np.uint32, len(caches))
        words[self._is_retired.take(numbers, axis=0)] = 0
        readings, is_binned = np.zeros((len(codes), self._has_reading.shape[1]), np.uint32), self._is_binned[numbers]
        readings[self._has_reading[numbers]] = words[is_binned]
        codes += np.where(is_binned, words != 0, words).astype(np.uint16)
        return readings

    def lacking(self, codes: Codes, numbers: Ints) -> Flags:
        """Which rows have no usable value for a key that their experiment declares."""
        lacking = np.zeros(len(codes), np.bool_)
        for column in np.flatnonzero(self._declared.any(axis=0)):
            lacking |= (codes[:, column] == 0) & self._declared[:, column].take(numbers)
        return lacking

    def gaps(self, contexts: list[Any], numbers: Ints, codes: Codes) -> Codes:
        """For rows that are `lacking` and have a context: a hash of what is wrong with it (see `dropped`)."""
        is_key = self._is_key.take(numbers, axis=0)
        wrong = (codes == 0) & self._declared.take(numbers, axis=0)
        values: list[Any] = reduce(iadd, map(astuple, contexts), [])
        faults = np.zeros(codes.shape, np.uint32)
        faults[wrong] = list(map(fault_of, np.nonzero(wrong)[1].tolist(), compress(values, wrong[is_key].tobytes())))
        return gaps_of(faults.T)
