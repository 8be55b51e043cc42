"""The cells of "number" and "text" keys: what they mean, and how an export writes them."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from stream.arrays import Array, Floats, Ints, Readings
from stream.errors import InputError
from stream.experiment.bins import LEAST_VISITORS, MOST_TEXTS
from stream.experiment.catalog import MOST_BINS, Catalog
from stream.experiment.columns import Column
from stream.experiment.readings import hash_text, numbers_of, text_reading
from stream.grouping import sums
from stream.records.trials import Trials
from stream.tables.amounts import Amounts
from stream.tables.fields import as_text, fold, shown

_LONGEST_SPELLING = 100  # characters
# As in an event, true is 1, and what is not finite is missing.
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(("?", ".", "inf", "-inf", "infinity", "-infinity"), math.nan)
_BARE = {mark: re.compile(rf"[-+0-9e{mark}\n]*", re.I) for mark in ".,"}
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
        if not _BARE[mark].fullmatch(text) or (_MAYBE_THOUSANDS.search(text) and self._mark() != mark):
            return None
        try:
            return np.array([float(cell.replace(",", ".") or "nan") for cell in cells])
        except ValueError:
            return None


def text_of(cell: str) -> str:
    """What a CSV cell holds: "" for no value."""
    cell = cell.strip()
    if cell.startswith("'") and text_cell(cell[1:]) == cell:
        return cell[1:]
    return "" if cell.lower() in _NO_TEXT else cell


def text_cell(text: str) -> str:
    """The CSV cell that `text_of` turns back into this text, and that a spreadsheet keeps as text."""
    return f"'{text}" if text.lower() in _NO_TEXT else as_text(text)


def is_doubtful(cell: str) -> bool:
    return fold(cell) == "na"


def common_text_columns(
    catalog: Catalog, rows: Trials, texts_of: Callable[[int], Iterable[str]], *, stored: bool
) -> Iterator[Column]:
    """For each text key, its common values with their spellings. `texts_of` reads a column of the catalog again."""
    most = min(MOST_TEXTS, MOST_BINS // max(len(catalog.bins), 1)) if stored else 2 * MOST_TEXTS
    for place, readings in zip(catalog.binned_places, () if rows.readings is None else rows.readings.T, strict=False):
        if (column := catalog.columns[place]).kind == "text":
            distinct, which = np.unique(readings, return_inverse=True)
            counts = sums(which, rows.impressions) * (distinct != 0)
            order = np.argsort(-counts, stable=True)[:most]
            common = distinct[order[counts[order] >= LEAST_VISITORS]].tolist()
            yield Column.with_bins(column.name, "text", common).spelled(_spellings(set(common), texts_of(place)))


def _spellings(wanted: set[int], texts: Iterable[str]) -> dict[int, str]:
    found = {}
    for text in texts if wanted else ():
        if (reading := text_reading(text)) in wanted:
            wanted.remove(reading)
            if len(text := text.strip()) <= _LONGEST_SPELLING and text.isprintable():
                found[reading] = text
            if not wanted:
                break
    return found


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
