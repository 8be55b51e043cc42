"""Every name that an experiment has ever had, and its number.

A layout with its context is a row of codes, one for each column. Code 0 is "absent"; code k is the column's
k-th name. Edits only append columns and names, so a row coded long ago keeps its meaning once it is padded
with zeros. Which names are served today is the experiment's business.

A "number" or "text" key is the exception, since its bins change as trials come. A trial stores its reading, beside
a code that says only whether it has one. A snapshot's catalog has the bins of the time, and `binned` applies them.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import msgspec
import numpy as np
from msgspec.structs import replace

from stream.arrays import Codes, Readings
from stream.errors import InputError
from stream.experiment.columns import Column, Kind
from stream.experiment.file import MAX_DEFINITION_BYTES, Experiment
from stream.experiment.goal import Goal
from stream.experiment.model_size import LEAST_BINS, ModelSize

MAX_METRICS_EVER = 32
MOST_BINS = 2_048  # of all keys together, so that their names fit in a snapshot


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
        declared: dict[str, Sequence[str]] = {**experiment.slots, **experiment.context}
        columns = []
        for old in self.columns:
            if old.name in declared and old.is_slot != (old.name in experiment.slots):
                raise InputError(f"{old.name!r} cannot change between slot and context key; use a new name")
            if old.name in declared and (kind := _kind_of(declared[old.name])) != old.kind:
                raise InputError(f"context.{old.name}: cannot change from {old.kind} to {kind} values; use a new name")
            names = declared.pop(old.name, [])
            values = old.values if old.is_binned else tuple(dict.fromkeys([*old.values, *names]))
            columns.append(replace(old, values=values, required=old.required and old.name in experiment.slots))
        for name, names in declared.items():
            if (kind := _kind_of(names)) != "listed":
                columns.append(Column.with_bins(name, kind))
            else:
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
        """How many names each column has. Names are only appended, so with no bins this identifies a revision."""
        return tuple(len(column.values) for column in self.columns)

    def as_of(self, sizes: Sequence[int]) -> "Catalog":
        """With the columns as they were when they had these sizes."""
        columns = zip(self.columns, sizes, strict=False)
        cut = tuple(c if c.is_binned else replace(c, values=c.values[:size]) for c, size in columns)
        return replace(self, columns=cut)

    @cached_property
    def binned_places(self) -> list[int]:
        """The columns of its "number" and "text" keys. A trial has a reading for each, in this order."""
        return [place for place, column in enumerate(self.columns) if column.is_binned]

    @property
    def bins(self) -> tuple[Column, ...]:
        return tuple(self.columns[place] for place in self.binned_places)

    def with_bins(self, columns: Iterable[Column]) -> "Catalog":
        """With the bins of these columns. Its other binned keys get just one, as in a definition's catalog."""
        if not self.binned_places:
            return self
        given = {(column.name, column.kind): column for column in columns}
        own = (
            given.get((c.name, c.kind)) or Column.with_bins(c.name, c.kind) if c.is_binned else c for c in self.columns
        )
        return replace(self, columns=tuple(own))

    def binned(self, codes: Codes, readings: Readings | None) -> Codes:
        """Stored rows of any revision, as rows of this catalog with its bins."""
        codes = self.padded(codes)
        if self.binned_places:
            codes = codes.copy()
            for key, place in enumerate(self.binned_places):
                if readings is not None and key < readings.shape[1]:
                    codes[:, place] = self.columns[place].bins_of(readings[:, key])
                else:
                    codes[:, place] = self.columns[place].missing_code
        return codes

    def room_for_bins(self, experiment: Experiment) -> int:
        """How many bins each binned key may have, for the model to fit in a snapshot."""
        keys = max(len(self.binned_places), 1)
        return min(LEAST_BINS + self._model_size(experiment).spare_values() // keys, MOST_BINS // keys)

    @cached_property
    def context_columns(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns if not column.is_slot}

    def continues(self, earlier: "Catalog") -> bool:
        """Whether rows coded with `earlier` mean the same here."""
        if self.metrics[: len(earlier.metrics)] != earlier.metrics:
            return False
        return len(earlier.columns) <= len(self.columns) and all(
            (now.name, now.kind) == (then.name, then.kind)
            and (now.is_binned or now.values[: len(then.values)] == then.values)
            for now, then in zip(self.columns, earlier.columns, strict=False)
        )

    def encode(self, layout: Mapping[str, object], context: Mapping[str, object] | None = None) -> Codes:
        """One row. Names that the catalog lacks are absent, and with no `context` at all so is every key."""
        given = ((column, layout if column.is_slot else context) for column in self.columns)
        codes = [0 if values is None else column.code_of(values.get(column.name)) for column, values in given]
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
        if missing > 0:
            return np.pad(codes, ((0, 0), (0, missing)))
        return np.ascontiguousarray(codes[:, : len(self.columns)])

    def _model_size(self, experiment: Experiment) -> ModelSize:
        """With retired names, and with the fewest bins."""
        values = sum(LEAST_BINS if c.is_binned else len(c.values) for c in self.context_columns.values())
        slots = [len(column.values) for column in self.columns if column.is_slot]
        return ModelSize(slots, values, experiment.model.interactions, experiment.goal)

    def _check_room(self, experiment: Experiment) -> None:
        try:
            self._model_size(experiment).check()
            names = [(c.name, c.is_slot, c.values, c.required) for c in self.with_bins(()).columns]
            if len(msgspec.msgpack.encode([names, self.metrics])) > MAX_DEFINITION_BYTES:
                raise InputError(f"slots: names take over {MAX_DEFINITION_BYTES:,} bytes")
        except InputError as error:
            raise InputError(f"{error} (retired names count too; a new experiment has none)") from None


def _kind_of(declared: Sequence[str]) -> Kind:
    return "number" if declared == "number" else "text" if declared == "text" else "listed"
