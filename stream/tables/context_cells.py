"""The cells of "number" and "text" keys: what they mean, and how an export writes them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from stream.arrays import Array, Floats, Ints, Readings
from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.experiment.columns import Column
from stream.experiment.readings import hash_text, numbers_of
from stream.records.trials import Trials
from stream.tables.amounts import Amounts
from stream.tables.fields import fold, name_cell, shown

# As in an event, true is 1, and what is not finite is missing.
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(("?", ".", "inf", "-inf", "infinity", "-infinity"), math.nan)
_BARE = {mark: re.compile(rf"[-+0-9e{mark}\n]*", re.I) for mark in ".,"}
_THREE_DECIMALS = {mark: re.compile(rf"[{mark}][0-9]{{3}}(?![0-9])") for mark in ".,"}  # quick to rule out
_MAYBE_THOUSANDS = re.compile(r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}(?![0-9])", re.M)
# "NA", "none" and "-" are not among them, since sites send those as values.
_NO_TEXT = frozenset(("null", "\\n", "nan", "n/a", "#n/a", "<na>"))


class Numbers:
    """Reads one column's cells. `mark` is as for `Amounts`."""

    def __init__(self, mark: Callable[[], str | None]) -> None:
        self._mark, self._amounts = mark, Amounts(mark, "number", math.inf)

    def read(self, cell: str) -> float:
        """NaN if there is none. Raises InputError unless it can be read in exactly one way."""
        if "%" in cell:
            raise InputError(
                f"{shown(cell)} could be a share or a percentage; write it as the site sends it, with no %"
            )
        return _WORDS[word] if (word := cell.strip().lower()) in _WORDS else self._amounts.read(cell)

    def read_bare(self, cells: list[str]) -> Floats | None:
        """What `read` gives each, many times sooner; or None unless they are all plain numbers or empty."""
        text = "\n".join(cells)
        mark = "," if "," in text else "."
        if not _BARE[mark].fullmatch(text):
            return None
        if _THREE_DECIMALS[mark].search(text) and _MAYBE_THOUSANDS.search(text) and self._mark() != mark:
            return None
        plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
        try:
            return np.array([cell or "nan" for cell in plain], np.float64)
        except ValueError:
            return None


def text_of(cell: str) -> str:
    """What a CSV cell holds: "" for no value."""
    cell = cell.strip()
    if cell.startswith("'#"):  # the hashes of an export, which are many
        return cell[1:]
    if cell.startswith("'") and text_cell(cell[1:]) == cell:
        return cell[1:]
    return "" if cell.lower() in _NO_TEXT else cell


def text_cell(text: str) -> str:
    """The CSV cell that `text_of` turns back into this text, and that a spreadsheet keeps as text."""
    return f"'{text}" if text.lower() in _NO_TEXT else name_cell(text)


def is_doubtful(cell: str) -> bool:
    return fold(cell) == "na"


def readings_by_column(catalog: Catalog, trials: Trials) -> Mapping[int, Readings]:
    """For each number or text key, by its place. Trials from before a key was added have none."""
    given = [] if trials.readings is None else list(trials.readings.T)
    given += [np.zeros(len(trials), np.uint32)] * (len(catalog.binned_places) - len(given))
    return dict(zip(catalog.binned_places, given, strict=False))


def named_texts(column: Column, readings: Readings) -> tuple[Ints, Sequence[str]]:
    """Each one's index into a list of names. A text that is not among the column's common ones is named by its hash."""
    distinct, index = np.unique(readings, return_inverse=True)
    known = column.spellings | {0: ""}
    return index, [known[reading] if reading in known else hash_text(reading) for reading in distinct.tolist()]


def number_cells(readings: Readings) -> Array:
    """As bytes, with the fewest digits that give each reading back and that nobody takes for thousands."""
    distinct, index = np.unique(readings, return_inverse=True)
    numbers = numbers_of(distinct)
    cells = numbers.astype("S24")
    dot = np.strings.find(cells, b".")
    like_thousands = (np.strings.str_len(cells) - dot == 4) & (np.abs(numbers) >= 1) & (np.abs(numbers) < 1_000)
    cells = np.where(like_thousands, np.strings.add(cells, b"0"), cells)
    cells = np.where(np.strings.endswith(cells, b".0"), np.strings.rstrip(np.strings.rstrip(cells, b"0"), b"."), cells)
    return np.where(distinct == 0, b"", cells).take(index)
