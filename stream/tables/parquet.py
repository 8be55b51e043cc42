"""Writing and reading Parquet. Only this module needs the optional pyarrow."""

import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet

from stream.errors import InputError
from stream.experiment.readings import numbers_of
from stream.tables.export_columns import ExportColumn


def write_parquet(file: BinaryIO, batches: Iterator[list[ExportColumn]]) -> None:
    """Each batch becomes a row group. There must be at least one, which may be empty."""
    table = _table(next(batches))
    sink = _Sink(file)
    # Without Arrow's own schema, every reader sees names as plain strings.
    with pyarrow.parquet.ParquetWriter(sink, table.schema, compression="zstd", store_schema=False) as writer:
        try:
            writer.write_table(table)
            for columns in batches:
                writer.write_table(_table(columns))
        except BaseException:
            sink.abandoned = True
            raise


def parquet_to_csv(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """Copies it a batch at a time, so that one reader serves both formats. Lists and other nested columns are left."""
    try:
        with open(source, "rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            schema = pyarrow.schema(field for field in table.schema_arrow if not pyarrow.types.is_nested(field.type))
            with pyarrow.csv.CSVWriter(os.fspath(target), schema) as writer:
                for batch in table.iter_batches(columns=schema.names):
                    writer.write_batch(batch)
    except pyarrow.ArrowException as error:
        raise InputError(f"not a Parquet table that can be read ({str(error).splitlines()[0]})") from None


class _Sink:
    """Keeps the footer out of an export that failed, so that no reader takes part of the trials for all of them."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.abandoned = file, False

    def write(self, data: bytes) -> None:
        if not self.abandoned:
            self._file.write(data)


def _table(columns: list[ExportColumn]) -> pyarrow.Table:
    return pyarrow.table([_array(column) for column in columns], [column.title for column in columns])


def _array(column: ExportColumn) -> pyarrow.Array:
    if column.kind == "number":
        return pyarrow.array(numbers_of(column.values), pyarrow.float32(), mask=~column.given)
    if column.kind in ("name", "text"):
        indexes = pyarrow.array(column.values.astype(np.int32), mask=~column.given)
        return pyarrow.DictionaryArray.from_arrays(indexes, pyarrow.array(column.names, pyarrow.string()))
    types = {
        "time": pyarrow.timestamp("ms", "UTC"),
        "count": pyarrow.int64(),
        "chance": pyarrow.float32(),
        "amount": pyarrow.float64(),
    }
    return pyarrow.array(column.values, types[column.kind], mask=~column.given)
