"""From a caller's contexts to rows of the catalog's codes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from stream.arrays import Codes
from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column

Context: TypeAlias = Mapping[str, object]

_NOT_A_MAPPING = 'context: give values by key, such as {"device": "mobile"}'


ContextKey: TypeAlias = tuple[int, str, Column, Callable[[str], int | None]]


class Contexts:
    """A missing or undeclared value has code 0, which adds no weight, unless its key has a bin for it.

    A key that is no longer `declared` is always missing, as it is in new trials, which could not correct its weights.
    """

    def __init__(self, catalog: Catalog, declared: Collection[str]) -> None:
        self.keys: list[ContextKey] = [
            (place, column.name, column, _exact_codes(column))
            for place, column in enumerate(catalog.columns)
            if column.name in declared
        ]
        self.none: Codes = np.array([[column.missing_code for column in catalog.columns]], np.uint16)

    def many(self, contexts: Sequence[Context | None]) -> Codes:
        rows = self.none.repeat(len(contexts), axis=0)
        for place, key, column, exact in self.keys:
            try:
                values = [each.get(key) if each else None for each in contexts]
            except AttributeError:
                raise InputError(_NOT_A_MAPPING) from None
            if column.kind == "number":
                rows[:, place] = column.bins_of(column.readings_of(values))
            else:
                rows[:, place] = [(type(value) is str and exact(value)) or column.code_of(value) for value in values]
        return rows

    def write(self, context: Context, codes: memoryview) -> None:
        """Into a copy of `none`, or a row that it wrote before."""
        try:
            for place, key, column, exact in self.keys:
                value = context.get(key)
                codes[place] = (type(value) is str and exact(value)) or column.code_of(value)
        except AttributeError:
            raise InputError(_NOT_A_MAPPING) from None


def _exact_codes(column: Column) -> Callable[[str], int | None]:
    """Gives the code of a text that is spelled just as the column has it. Most are, and it is quick."""
    return {name: column.code_of(name) for name in (() if column.kind == "number" else column.values)}.get


# Snapshots arrive every second, and their names seldom change.
contexts_of = lru_cache(maxsize=1024)(Contexts)
