"""Opens a table's file, CSV or Parquet, and gives its rows as text."""

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from stream.errors import InputError
from stream.tables.export import check_format
from stream.tables.header import Header


@contextmanager
def as_csv(path: str | os.PathLike[str]) -> Iterator[tuple[str | os.PathLike[str], bool]]:
    """The table as a CSV file, and whether it had types: then decimals have a point, and texts are as they stand."""
    if Path(path).suffix.lower() != ".parquet":
        yield path, False
        return
    check_format("parquet")
    from stream.tables.parquet import parquet_to_csv

    with TemporaryDirectory() as folder:
        parquet_to_csv(path, copy := Path(folder, "table.csv"))
        yield copy, True


def open_csv(path: str | os.PathLike[str]) -> TextIO:
    return open(path, encoding="utf-8-sig", newline="")


def column_cells(path: str | os.PathLike[str], header: Header, place: int) -> Iterator[str]:
    """One column, read afresh."""
    with open_csv(path) as file:
        yield from (row[place] for _, row in numbered_rows(file, header))


def numbered_rows(file: TextIO, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header that are not blank, with their numbers, at the header's width."""
    file.seek(0)
    width, number = len(header.cells), header.row
    rows = csv.reader(file, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        for number, row in enumerate(islice(rows, header.row, None), header.row + 1):
            if not any(map(str.strip, row)):
                continue
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise InputError(
                        f"row {number}: has {len(row)} cells and the header has {width}; "
                        f"put quotes around a cell that holds {header.separator!r}"
                    )
                row = (row + [""] * width)[:width]
            yield number, row
    except csv.Error as error:
        raise InputError(f"row {number + 1}: not valid CSV ({error}); look for a stray quote") from None
