"""Structs made for one experiment, so that msgspec checks names and turns them into codes as it parses.

Codes are read as characters, which join into the bytes of an array far quicker than integers would.
"""

from enum import Enum
from functools import lru_cache
from typing import Any, Literal, Self

import msgspec

from stream.events.wire import Id, Impression, Time, Visitor
from stream.experiment.catalog import Catalog, Column, context_text
from stream.experiment.file import Experiment


class _Variant(str, Enum):  # noqa: UP042 (its text is not its value)
    """Spelled as its name on the wire, and the character of its code once read."""

    def __new__(cls, name: str, code: int) -> Self:
        member = str.__new__(cls, chr(code))
        member._value_ = name
        return member


class Schema:
    def __init__(self, experiment: Experiment, catalog: Catalog) -> None:
        self.experiment = experiment
        self.catalog = catalog
        self.slots = [index for index, column in enumerate(catalog.columns) if column.is_slot]
        self.context = [index for index, column in enumerate(catalog.columns) if not column.is_slot]
        self._keys = [catalog.columns[index] for index in self.context]
        self._layout = _struct([catalog.columns[index] for index in self.slots])
        self._context = _struct(self._keys)
        self.context_codes = lru_cache(maxsize=4096, typed=True)(self._context_codes)
        self.row: Any = msgspec.defstruct(
            "Row",
            [
                ("id", Id),
                ("time", Time),
                ("layout", self._layout),
                ("visitor", Visitor, None),
                ("context", self._context | None, None),
                ("arm", Literal["bandit", "holdout"] | None, None),
            ],
            tag_field="experiment",
            # Under a tag that no experiment can have, every record goes through `row_of`.
            tag=experiment.name if all(map(_fits_a_struct, catalog.columns)) else f"/{experiment.name}",
            gc=False,
        )

    def row_of(self, event: Impression) -> Any:
        """The row for a checked event whose spelling the quick Struct does not take."""
        codes, given = self.catalog.encode(event.layout).tolist(), event.context or {}
        slots = self._layout(**{f"c{place}": chr(codes[index]) for place, index in enumerate(self.slots)})
        context = self._context(**{f"c{n}": context_text(given.get(key.name)) for n, key in enumerate(self._keys)})
        return self.row(event.id, event.time, slots, event.visitor, context, event.arm)

    def _context_codes(self, *values: object) -> str:
        """From the fields of a row's context; none if it has no context."""
        codes = self.catalog.encode({}, {key.name: value for key, value in zip(self._keys, values, strict=False)})
        return "".join(map(chr, codes[self.context].tolist()))


def foreign_row(name: str) -> Any:
    """As much of another experiment's impression as shows how far its partition has come."""
    return msgspec.defstruct("Foreign", [("time", Time)], tag_field="experiment", tag=name, gc=False)


def _fits_a_struct(column: Column) -> bool:
    return not {'"', "\\"} & set(column.name)


def _struct(columns: list[Column]) -> Any:
    fields: list[Any] = []
    for place, column in enumerate(columns):
        if column.is_slot:
            members = [(f"v{code}", (name, code)) for code, name in enumerate(column.values, 1)]
            variants = _Variant("Variant", members)  # type: ignore[arg-type]
            fields.append((f"c{place}", variants) if column.required else (f"c{place}", variants, chr(0)))
        else:
            fields.append((f"c{place}", str | int | float | bool | None, None))
    names = {
        f"c{place}": column.name if _fits_a_struct(column) else " " * (place + 1)  # no column's name is blank
        for place, column in enumerate(columns)
    }
    return msgspec.defstruct("Codes", fields, rename=names, kw_only=True, gc=False)
