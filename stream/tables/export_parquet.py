"""Columns as Parquet. Only this module needs the optional pyarrow."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pyarrow
import pyarrow.parquet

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
    if column.kind == "name":
        indexes = pyarrow.array(column.values.astype(np.int32), mask=~column.given)
        return pyarrow.DictionaryArray.from_arrays(indexes, pyarrow.array(column.names, pyarrow.string()))
    types = {"time": pyarrow.timestamp("ms", "UTC"), "count": pyarrow.int64(), "chance": pyarrow.float32()}
    return pyarrow.array(column.values, types[column.kind], mask=~column.given)
