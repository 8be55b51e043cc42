"""`export --trials`: one row for each trial, as CSV or Parquet."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import BinaryIO, Literal

from stream.errors import InputError
from stream.experiment.catalog import Catalog
from stream.records.trials import Trials
from stream.tables.export_columns import ExportColumn, export_columns, with_known_delays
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
    batches = _batches(catalog, pieces)
    if format == "csv":
        write_csv(file, batches)
    else:
        from stream.tables.parquet import write_parquet

        write_parquet(file, batches)


def _batches(catalog: Catalog, pieces: Iterable[Trials]) -> Iterator[list[ExportColumn]]:
    """Batches of one size, whatever the sizes of the pieces. The last is shorter, and may be empty."""
    empty = with_known_delays(Trials.empty(len(catalog.columns)))
    size = _BATCH_CELLS // len(export_columns(catalog, empty))
    held, room = [empty], size
    for piece in pieces:
        while len(piece):
            held.append(with_known_delays(piece[:room]))
            piece, room = piece[room:], room - len(held[-1])
            if not room:
                yield export_columns(catalog, Trials.concatenated(held))
                held, room = [empty], size
    yield export_columns(catalog, Trials.concatenated(held))
