"""Every name that an experiment has ever had, and its number.

A layout with its context is a row of codes, one for each column. Code 0 is "absent"; code k is the column's
k-th name. Edits only append columns and names, so a row coded long ago keeps its meaning once it is padded
with zeros. Which names are served today is the experiment's business.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import msgspec
import numpy as np

from stream.arrays import Codes
from stream.errors import InputError
from stream.experiment.file import MAX_DEFINITION_BYTES, Experiment, check_size
from stream.experiment.goal import Goal

_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")

MAX_METRICS_EVER = 32


class Column(msgspec.Struct, frozen=True, dict=True):
    name: str
    is_slot: bool  # otherwise a context key
    values: tuple[str, ...]
    required: bool  # a slot that every revision has had: an impression must give it

    @cached_property
    def codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.values, 1)}

    def code_of(self, value: object) -> int:
        """0 unless the value matches a name. A variant must be spelled exactly.

        A context value that is not spelled as any name still matches if just one name fits it: text apart from
        case and outer spaces, and a number by its value.
        """
        text = value if type(value) is str else context_text(value)
        if text is None:
            return 0
        if (code := self.codes.get(text, 0)) or self.is_slot:
            return code
        number = None if isinstance(value, str) else _number(text)
        return self._loose_codes.get(text.strip().casefold() if number is None else number, 0)

    @cached_property
    def _loose_codes(self) -> dict[str | float, int]:
        codes: dict[str | float, int] = {}
        for name, code in self.codes.items():
            for form in (name.strip().casefold(), _number(name)):
                if form is not None:
                    codes[form] = 0 if form in codes else code
        return codes


class Catalog(msgspec.Struct, frozen=True, dict=True):
    columns: tuple[Column, ...] = ()
    metrics: tuple[str, ...] = ()  # every signal and guardrail so far; a trial has a bit for each, in this order
    # The latest revision's, which say what columns a table has. They are stored with the experiment, not here.
    goal: Goal = Goal()
    guardrails: tuple[str, ...] = ()

    @classmethod
    def of(cls, experiment: Experiment) -> "Catalog":
        return cls().extended(experiment)

    def extended(self, experiment: Experiment) -> "Catalog":
        """This catalog with the names of a new revision. Raises InputError if they do not fit."""
        declared = {**experiment.slots, **experiment.context}
        columns = []
        for old in self.columns:
            if old.name in declared and old.is_slot != (old.name in experiment.slots):
                raise InputError(f"{old.name!r} cannot change between slot and context key; use a new name")
            values = tuple(dict.fromkeys([*old.values, *declared.pop(old.name, [])]))
            columns.append(Column(old.name, old.is_slot, values, old.required and old.name in experiment.slots))
        for name, names in declared.items():
            is_slot = name in experiment.slots
            columns.append(Column(name, is_slot, tuple(names), is_slot and not self.columns))
        catalog = Catalog(tuple(columns), tuple(dict.fromkeys([*self.metrics, *experiment.other_metrics])))
        if len(catalog.metrics) > MAX_METRICS_EVER:
            raise InputError(
                f"goal: an experiment may have {MAX_METRICS_EVER} signals and guardrails, retired ones included"
            )
        if self.columns:
            catalog._check_room(experiment)
        return catalog.with_goal_of(experiment)

    def with_goal_of(self, experiment: Experiment) -> "Catalog":
        return Catalog(self.columns, self.metrics, experiment.goal, tuple(experiment.guardrails))

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many names each column has. Since names are only appended, this identifies a revision's catalog."""
        return tuple(len(column.values) for column in self.columns)

    def as_of(self, sizes: Sequence[int]) -> "Catalog":
        """With the columns as they were when they had these sizes."""
        columns = zip(self.columns, sizes, strict=False)
        cut = tuple(Column(c.name, c.is_slot, c.values[:size], c.required) for c, size in columns)
        return Catalog(cut, self.metrics, self.goal, self.guardrails)

    @cached_property
    def context_columns(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns if not column.is_slot}

    def continues(self, earlier: "Catalog") -> bool:
        """Whether rows coded with `earlier` mean the same here."""
        if self.metrics[: len(earlier.metrics)] != earlier.metrics:
            return False
        return len(earlier.columns) <= len(self.columns) and all(
            (now.name, now.values[: len(then.values)]) == (then.name, then.values)
            for now, then in zip(self.columns, earlier.columns, strict=False)
        )

    def encode(self, layout: Mapping[str, object], context: Mapping[str, object] | None = None) -> Codes:
        """One row. Names that the catalog lacks are absent."""
        codes = [
            column.code_of((layout if column.is_slot else context or {}).get(column.name)) for column in self.columns
        ]
        return np.array(codes, np.uint16)

    def decode(self, codes: Sequence[int]) -> tuple[dict[str, str], dict[str, str]]:
        """The layout and the context of one row. Raises InputError if it is not a row of this catalog."""
        if len(codes) != len(self.columns) or not all(0 <= c <= n for c, n in zip(codes, self.sizes, strict=True)):
            raise InputError("a row of codes does not fit its names")
        named = [(column, column.values[code - 1]) for column, code in zip(self.columns, codes, strict=True) if code]
        return {c.name: name for c, name in named if c.is_slot}, {c.name: name for c, name in named if not c.is_slot}

    def padded(self, codes: Codes) -> Codes:
        """Rows from an earlier revision, or from a table shared with wider experiments, at this width."""
        missing = len(self.columns) - codes.shape[1]
        return (
            np.pad(codes, ((0, 0), (0, missing)))
            if missing > 0
            else np.ascontiguousarray(codes[:, : len(self.columns)])
        )

    def _check_room(self, experiment: Experiment) -> None:
        slots = [column.values for column in self.columns if column.is_slot]
        context = [column.values for column in self.columns if not column.is_slot]
        try:
            check_size(slots, context, experiment)
            if len(msgspec.msgpack.encode(self)) > MAX_DEFINITION_BYTES:
                raise InputError(f"slots: names take over {MAX_DEFINITION_BYTES:,} bytes")
        except InputError as error:
            raise InputError(f"{error} (retired names count too; a new experiment has none)") from None


def context_text(value: object) -> str | None:
    """A value as the experiment file spells it: JSON's true is "true", and 3 is "3"."""
    if isinstance(value, str):
        return value
    return str(value).lower() if isinstance(value, int | float | np.number | np.bool_) else None


def _number(text: str) -> float | None:
    """Only plain decimals count: a name such as "007" or "1e3" is a label."""
    if not _DECIMAL.fullmatch(text):
        return None
    return float(text) if "." in text else int(text)
