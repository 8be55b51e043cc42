"""One slot or context key of a catalog: its names, and the code that a value gets.

A key of the kind "number" or "text" lists no values. Its names are those of its bins, which `bins.py` fits to trials.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Literal, TypeAlias

import msgspec
import numpy as np

from stream.arrays import Codes, Readings
from stream.experiment.readings import (
    as_number,
    context_text,
    hash_text,
    number_readings,
    number_text,
    numbers_of,
    text_reading,
    within_bounds,
)

Kind: TypeAlias = Literal["listed", "number", "text"]

OTHER, MISSING = "(other)", "(missing)"  # the bins for rare texts, and for no usable value

_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


class Column(msgspec.Struct, frozen=True, dict=True):
    """A binned key has one bin more than it has edges, and then `MISSING` if its value is often lacking.

    A number's edges are the readings at which its second and later ranges start. A text's edges are the readings of
    its common values, which come before `OTHER`.
    """

    name: str
    is_slot: bool  # otherwise a context key
    values: tuple[str, ...]
    required: bool  # a slot that every revision has had: an impression must give it
    kind: Kind = "listed"
    edges: tuple[int, ...] = ()

    @classmethod
    def with_bins(cls, name: str, kind: Kind, edges: Sequence[int] = (), *, missing: bool = False) -> "Column":
        """Texts are called by their hashes until the column is `spelled`."""
        if kind == "number":
            values = [range_text(low, high) for low, high in pairwise([0, *edges, 0])]
        else:
            values = [*map(hash_text, edges), OTHER]
        return cls(name, False, (*values, *[MISSING] * missing), False, kind, tuple(edges))

    @property
    def is_binned(self) -> bool:
        return self.kind != "listed"

    @cached_property
    def codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.values, 1)}

    @cached_property
    def missing_code(self) -> int:
        """0 unless it has a bin for that."""
        return len(self.values) if self.is_binned and len(self.values) > len(self.edges) + 1 else 0

    @property
    def spellings(self) -> dict[int, str]:
        """The common texts whose spelling it has, by their readings."""
        named = zip(self.edges, self.values, strict=False) if self.kind == "text" else ()
        return {reading: text for reading, text in named if text != hash_text(reading)}

    def spelled(self, spellings: Mapping[int, str]) -> "Column":
        """With these names for its common texts."""
        if self.kind != "text":
            return self
        names = (spellings.get(reading, name) for reading, name in zip(self.edges, self.values, strict=False))
        # In capitals it is the same text, but is not taken for the bin.
        own = [name.upper() if name in (OTHER, MISSING) else name for name in names]
        return msgspec.structs.replace(self, values=(*own, *self.values[len(own) :]))

    def code_of(self, value: object) -> int:
        """The code of its bin, or of the name that it matches; otherwise 0. A variant must be spelled exactly.

        A listed context value that is not spelled as any name still matches if just one name fits it: text apart from
        case and outer spaces, and a number by its value.
        """
        if self.kind == "number":
            given = as_number(value)
            return self.missing_code if math.isnan(given) else 1 + bisect_right(self._least_numbers, given)
        if self.kind == "text":
            return self._text_codes.get(text_reading(value), len(self.edges) + 1)
        text = value if type(value) is str else context_text(value)
        if text is None:
            return 0
        if (code := self.codes.get(text, 0)) or self.is_slot:
            return code
        number = None if isinstance(value, str) else _number(text)
        return self._loose_codes.get(text.strip().casefold() if number is None else number, 0)

    def readings_of(self, values: Sequence[object]) -> Readings:
        """For a binned key."""
        if self.kind == "number":
            return number_readings(values)
        return np.fromiter(map(text_reading, values), np.uint32, len(values))

    def bins_of(self, readings: Readings) -> Codes:
        """For a binned key: the codes that `code_of` gives the values with these readings."""
        starts, codes = self._steps
        return codes.take(np.searchsorted(starts, readings, "right"))

    def bounds_of(self, first: int, last: int) -> tuple[int, ...]:
        """For a binned key: the readings that have these codes or those between, as `within_bounds` takes them."""
        starts, codes = self._steps
        inside = (first <= codes) & (codes <= last)
        return tuple(np.r_[0, starts][np.diff(inside, prepend=False)].tolist())

    def bins_within(self, bounds: Sequence[int]) -> list[int]:
        """For a binned key: the codes of the bins that have any of these readings."""
        starts = np.r_[0, self._steps[0], bounds].astype(np.uint32)
        return sorted(set(self.bins_of(starts[within_bounds(starts, bounds)]).tolist()) - {0})

    @cached_property
    def _steps(self) -> tuple[Readings, Codes]:
        """The readings at which the code changes; and the code before the first of them, and from each on."""
        if self.kind == "number":
            starts, codes = [1, *self.edges], [*range(1, len(self.edges) + 2)]
        else:
            starts = sorted({1, *self.edges, *(edge + 1 for edge in self.edges)} - {1 << 32})
            codes = [self._text_codes.get(start, len(self.edges) + 1) for start in starts]
        return np.array(starts, np.uint32), np.array([self.missing_code, *codes], np.uint16)

    @cached_property
    def _text_codes(self) -> dict[int, int]:
        return {0: self.missing_code} | {reading: code for code, reading in enumerate(self.edges, 1)}

    @cached_property
    def _least_numbers(self) -> list[float]:
        """For each edge, the least double-precision number whose reading is not below it."""
        edges = numbers_of(self.edges)
        with np.errstate(over="ignore"):  # below the lowest number
            halfway = (np.nextafter(edges, np.float32(-np.inf)).astype(np.float64) + edges) / 2
        rounds_up = halfway.astype(np.float32) == edges
        return [*np.where(rounds_up, halfway, np.nextafter(halfway, np.inf)).tolist()]

    @cached_property
    def _loose_codes(self) -> dict[str | float, int]:
        codes: dict[str | float, int] = {}
        for name, code in self.codes.items():
            for form in (name.strip().casefold(), _number(name)):
                if form is not None:
                    codes[form] = 0 if form in codes else code
        return codes


def range_text(low: int, high: int) -> str:
    """Names the numbers from the reading `low` up to just under `high`. 0 leaves that end open."""
    if low and high:
        return f"{number_text(low)} to under {number_text(high)}"
    return f"{number_text(low)} or more" if low else f"under {number_text(high)}" if high else "any number"


def _number(text: str) -> float | None:
    """Only plain decimals count: a name such as "007" or "1e3" is a label."""
    if not _DECIMAL.fullmatch(text):
        return None
    return float(text) if "." in text else int(text)
