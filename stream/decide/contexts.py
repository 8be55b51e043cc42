"""From a caller's contexts to rows of the catalog's codes."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from stream.arrays import Codes
from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column

Context: TypeAlias = Mapping[str, object]

_REMEMBERED = 512
_NOT_A_MAPPING = 'context: give values by key, such as {"device": "mobile"}'


class Contexts:
    """A missing or undeclared value has code 0, which adds no weight, unless its key has a bin for it.

    A key that is no longer `declared` is always missing, as it is in new trials, which could not correct its weights.
    """

    def __init__(self, catalog: Catalog, declared: Collection[str]) -> None:
        self.keys: list[tuple[int, str, Column]] = [
            (place, column.name, column) for place, column in enumerate(catalog.columns) if column.name in declared
        ]
        self._missing = [column.missing_code for column in catalog.columns]
        self._rows: dict[tuple[int, ...], Codes] = {}
        self.none = self.many([None])

    def many(self, contexts: Sequence[Context | None]) -> Codes:
        rows = np.tile(np.array(self._missing, np.uint16), (len(contexts), 1))
        for place, key, column in self.keys:
            try:
                values = [each.get(key) if each else None for each in contexts]
            except AttributeError:
                raise InputError(_NOT_A_MAPPING) from None
            if column.is_binned:
                rows[:, place] = column.bins_of(column.readings_of(values))
            else:
                exact = column.codes.get
                rows[:, place] = [(type(value) is str and exact(value)) or column.code_of(value) for value in values]
        return rows

    def one(self, context: Context) -> Codes:
        """Do not change the row. It is reused, since making an array takes as long as searching a small page."""
        codes = self._missing.copy()
        try:
            for place, key, column in self.keys:
                codes[place] = column.code_of(context.get(key))
        except AttributeError:
            raise InputError(_NOT_A_MAPPING) from None
        row = self._rows.get(given := tuple(codes))
        if row is None:
            row = np.array([codes], np.uint16)
            if len(self._rows) < _REMEMBERED:
                self._rows[given] = row
        return row
