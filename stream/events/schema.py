"""Structs made for one experiment, so that msgspec checks names and turns them into codes as it parses.

Each code is read as one character. Joining those and encoding them as UTF-16 gives the bytes of an array of codes,
which is far quicker than filling the array from Python's integers.
"""

from enum import Enum
from typing import Any, Self

import msgspec

from stream.events.contexts import Keys
from stream.events.dropped import HIDDEN
from stream.events.wire import Id, Impression, Time, Visitor
from stream.experiment.arm import ArmName
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.file import Experiment


class _Variant(str, Enum):  # noqa: UP042 (its text is not its value)
    """msgspec looks a member up by its value, the variant's name. As text, the member is `chr` of its code."""

    def __new__(cls, name: str, code: int) -> Self:
        member = str.__new__(cls, chr(code))
        member._value_ = name
        return member


class Schema:
    """`row` is the Struct for one experiment's impressions. `slots` are places in its catalog."""

    def __init__(self, experiment: Experiment, catalog: Catalog) -> None:
        self.experiment = experiment
        self.catalog = catalog
        self.slots = [index for index, column in enumerate(catalog.columns) if column.is_slot]
        slots = [catalog.columns[index] for index in self.slots]
        self._layout = _struct(slots)
        self._slot_fields = list(zip(self._layout.__struct_fields__, slots, strict=True))
        self._context = _struct(list(catalog.context_columns.values()))
        self.keys = Keys(catalog, experiment.context)
        self.row: Any = msgspec.defstruct(
            "Row",
            [
                ("id", Id),
                ("time", Time),
                ("layout", self._layout),
                ("visitor", Visitor, None),
                ("context", self._context | None, None),
                ("arm", ArmName | None, None),
                ("snapshot", Any, None),
                *([("propensity", Any, None)] if experiment.propensities else []),
            ],
            namespace={} if experiment.propensities else {"propensity": None},
            tag_field="experiment",
            # msgspec allows no quote or backslash in a field's name. If a column has one, the tag is a name that no
            # experiment can have, so that every record fails here and goes through `row_of`.
            tag=experiment.name if all(map(_fits_a_struct, catalog.columns)) else f"/{experiment.name}",
            gc=False,
        )

    def row_of(self, event: Impression) -> Any:
        """The row for a checked event whose spelling the quick Struct does not take."""
        layout = self._layout(
            **{field: chr(slot.code_of(event.layout.get(slot.name))) for field, slot in self._slot_fields}
        )
        context = None
        if event.context is not None:
            columns = self.catalog.context_columns.values()
            context = self._context(*[_plain(event.context.get(column.name), column) for column in columns])
        row = self.row(event.id, event.time, layout, event.visitor, context, event.arm, event.snapshot)
        if self.experiment.propensities:
            row.propensity = event.propensity
        return row


def _plain(value: object, column: Column) -> object:
    """A list or a table becomes a value that the key cannot use."""
    if isinstance(value, list | dict):
        return None if column.kind == "text" else HIDDEN
    return value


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
    # A required slot may follow one that is not, which msgspec allows only of keyword arguments.
    by_keyword = any(column.is_slot for column in columns)
    return msgspec.defstruct("Codes", fields, rename=names, kw_only=by_keyword, gc=False)
