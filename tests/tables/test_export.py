"""Exports of trials, read back by the `csv` module, pyarrow and `read_table`."""

import csv
import io
import itertools
import os
import sys
import tracemalloc
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow.parquet
import pytest

from stream import Experiment, InputError, read_table
from stream.cli.export import _opened
from stream.experiment.catalog import Catalog
from stream.records.trials import Trials
from stream.tables import export
from stream.tables.export import write_trials
from tests.support.tables import START_MS

NAMES = ["=1+1", 'a,"b"', "007", "café"]
CATALOG = Catalog.of(Experiment(name="t", window="1h", slots={"title": NAMES}, context={"time": ["day", "night"]}))
TITLES = [
    "mvt_time",
    "period",
    "arm",
    "title",
    "time",
    "impressions",
    "converted",
    "delay_ms",
    "visitor",
    "snapshot",
    "propensity",
]
IMPORTED = Trials.counted(
    np.array([START_MS, -1, 0]), np.uint16([[1], [2], [3]]), *np.array([[10**10, 1, 7], [30, 1, 0]])
)
formats = pytest.mark.parametrize("format", ["csv", "parquet"])


def singles(count, seed=0):
    rng = np.random.default_rng(seed)
    converted = rng.random(count) < 0.3

    def numbers(digits):
        return (10 ** rng.uniform(-1, digits, count)).astype(np.int64)

    return Trials(
        START_MS + rng.integers(10**7, size=count),
        rng.integers(3, size=count).astype(np.uint8),
        rng.integers([1, 0], [5, 3], (count, 2)).astype(np.uint16),
        np.ones(count, np.uint8),
        converted,
        numbers(9.6).astype(np.uint32),
        numbers(7) * converted,
        numbers(5),
        (rng.random(count) ** 9 * (rng.random(count) < 0.8)).astype(np.float32),
    )


def exported(pieces, format):
    file = io.BytesIO()
    write_trials(file, CATALOG, pieces, format)
    return file.getvalue()


def rows_of(data, format):
    if format == "parquet":
        table = pyarrow.parquet.read_table(io.BytesIO(data))
        assert table.column_names == TITLES
        return [list(row.values()) for row in table.to_pylist()]
    titles, *rows = csv.reader(io.StringIO(data.decode()))
    assert titles == TITLES
    types = [datetime.fromisoformat, str, str, lambda cell: cell.removeprefix("'"), str, *[int] * 5, np.float32]
    return [[read(cell) if cell else None for read, cell in zip(types, row, strict=True)] for row in rows]


@formats
def test_every_field_of_every_trial_is_written_in_order(format, monkeypatch):
    monkeypatch.setattr(export, "_BATCH_CELLS", 5_000)
    trials, expected = singles(2_000), []
    for row in range(len(trials)):
        time = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=int(trials.time_ms[row]))
        (title, key), converted = trials.codes[row], int(trials.conversions[row])
        names = [[None, "bandit", "holdout"][trials.arm[row]], NAMES[title - 1], [None, "day", "night"][key]]
        optional = [column[row] or None for column in (trials.visitor, trials.snapshot, trials.propensity)]
        delay_ms = trials.delay_ms[row] if converted else None
        expected.append([time, f"{time:%Y-%m-%dT%H}:00:00Z", *names, 1, converted, delay_ms, *optional])
    pieces = (trials[start:end] for start, end in itertools.pairwise([0, 0, 1, 454, 1_900, 2_000]))
    assert rows_of(exported(pieces, format), format) == expected


@formats
def test_rows_with_a_count_claim_no_more_than_is_known(format):
    assert rows_of(exported([IMPORTED, singles(5)], format), format)[:3] == [
        [datetime(2027, 1, 1, tzinfo=UTC), "2027-01-01T00:00:00Z", None, "=1+1", None, 10**10, 30, *[None] * 4],
        [None, "period 1", None, 'a,"b"', None, 1, 1, *[None] * 4],
        [None, "undated", None, "007", None, 7, 0, *[None] * 4],
    ]


@formats
def test_no_trials_give_only_the_titles(format):
    assert rows_of(exported([], format), format) == []


def test_the_csv_is_safe_in_a_spreadsheet_and_reads_back(tmp_path):
    pieces = [IMPORTED, singles(3_000)]
    (tmp_path / "trials.csv").write_bytes(data := exported(pieces, "csv"))
    assert {row[3] for row in csv.reader(io.StringIO(data.decode()))} == {"title", "'=1+1", 'a,"b"', "'007", "café"}
    found, expected = read_table(tmp_path / "trials.csv", CATALOG), Trials.merged(pieces)
    assert found.digest(CATALOG) == expected.digest(CATALOG)
    assert found.arm.tolist() == expected.arm.tolist()


def test_memory_does_not_grow_with_the_trials(monkeypatch):
    monkeypatch.setattr(export, "_BATCH_CELLS", 20_000)
    peaks = []
    for pieces in (4, 40):
        tracemalloc.start()
        with open(os.devnull, "wb") as file:
            write_trials(file, CATALOG, (singles(2_000, seed) for seed in range(pieces)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_a_parquet_export_that_fails_midway_cannot_be_opened(monkeypatch):
    monkeypatch.setattr(export, "_BATCH_CELLS", 5_000)

    def pieces():
        yield singles(2_000)
        raise TimeoutError

    with pytest.raises(TimeoutError):
        write_trials(file := io.BytesIO(), CATALOG, pieces(), "parquet")
    with pytest.raises(pyarrow.ArrowInvalid):
        pyarrow.parquet.read_table(io.BytesIO(file.getvalue()))


def test_without_pyarrow_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"pip install 'mvt-stream\[parquet\]'"):
        exported([], "parquet")


def test_an_export_goes_through_a_link_and_keeps_the_old_files_permissions(tmp_path):
    old, link = tmp_path / "trials.csv", tmp_path / "latest.csv"
    old.write_text("old")
    old.chmod(0o600)
    link.symlink_to(old)
    with pytest.raises(ZeroDivisionError), _opened(link) as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert old.read_text() == "old"
    with _opened(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), old.read_text(), old.stat().st_mode & 0o777) == (True, "new", 0o600)
    assert sorted(tmp_path.iterdir()) == [link, old]
