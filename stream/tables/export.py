"""`export`: trials summed by hour as CSV, or one row for each trial as CSV or Parquet."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import BinaryIO, Literal

import numpy as np

from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.records.trials import Trials
from stream.tables.export_columns import ExportColumn, sum_columns, trial_columns, with_known_delays
from stream.tables.export_csv import write_csv

_BATCH_CELLS = 3_000_000  # rows times columns


def check_format(format: str) -> None:
    """Raises InputError unless `write_trials` can write it. Call it before opening a file or reading any trials."""
    if format not in ("csv", "parquet"):
        raise InputError(f"{format!r} is not a format; use 'csv' or 'parquet'")
    if format == "parquet" and find_spec("pyarrow") is None:
        raise InputError("Parquet needs pyarrow; install it with: pip install 'mvt-stream[parquet]'")


def write_trials(
    file: BinaryIO, catalog: Catalog, pieces: Iterable[Trials], format: Literal["csv", "parquet"] = "csv"
) -> None:
    """Writes the rows of all pieces in order, in bounded memory. The file may be a pipe, and is left open.

    Give single trials and rows with a count in separate pieces, so that the latter are not taken to have a delay.
    """
    check_format(format)
    batches = _trial_batches(catalog, pieces)
    if format == "csv":
        write_csv(file, batches)
    else:
        from stream.tables.parquet import write_parquet

        write_parquet(file, batches)


def write_sums(file: BinaryIO, catalog: Catalog, parts: Iterable[Trials]) -> None:
    """Writes CSV that `read_table` turns back into these sums. Each part is sorted by period."""
    write_csv(file, _sum_batches(catalog, parts))


def _sum_batches(catalog: Catalog, parts: Iterable[Trials]) -> Iterator[list[ExportColumn]]:
    """The last is empty, so that there is a header even with no trials."""
    empty = sum_columns(catalog, Trials.empty(len(catalog.columns)))
    size = _BATCH_CELLS // len(empty)
    for sums in parts:
        order = np.lexsort((*sums.row_columns()[::-1], sums.arm, np.abs(sums.period)))
        for start in range(0, len(order), size):
            yield sum_columns(catalog, sums[order[start : start + size]])
    yield empty


def _trial_batches(catalog: Catalog, pieces: Iterable[Trials]) -> Iterator[list[ExportColumn]]:
    """Batches of one size, whatever the sizes of the pieces. The last is shorter, and may be empty."""
    empty = with_known_delays(Trials.empty(len(catalog.columns)))
    size = _BATCH_CELLS // len(trial_columns(catalog, empty))
    held, room = [empty], size
    for piece in pieces:
        while len(piece):
            held.append(with_known_delays(piece[:room]))
            piece, room = piece[room:], room - len(held[-1])
            if not room:
                yield trial_columns(catalog, Trials.concatenated(held))
                held, room = [empty], size
    yield trial_columns(catalog, Trials.concatenated(held))
