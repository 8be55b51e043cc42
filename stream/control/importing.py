"""Reads, checks and stores the table that an `import` command names."""

import os
from typing import NamedTuple, Self

from msgspec.structs import replace

from stream.control.read import published_snapshot, read_pages, read_sums
from stream.errors import InputError
from stream.experiment.actions import Import
from stream.experiment.revisions import Definition
from stream.kafka.addressed import append
from stream.kafka.settings import Settings
from stream.learn.repeated_table import check_not_imported
from stream.records.pages import table_pages
from stream.records.trial_index import Address, key_of_record
from stream.records.trials import PERIOD_MS, Trials, with_texts_of
from stream.tables.header import ColumnTitles
from stream.tables.table import read_table

MAX_TABLE_CELLS = 400_000_000  # distinct rows times columns
MAX_TABLE_ROWS = 20_000_000


class PastTest(NamedTuple):
    name: str  # the experiment's
    path: str | os.PathLike[str]
    rows: Trials
    action: Import

    @classmethod
    def read(cls, path: str | os.PathLike[str], definition: Definition, titles: ColumnTitles) -> Self:
        rows = read_table(path, definition.catalog, **titles)
        catalog, rows = with_texts_of(rows, definition.catalog), rows.without_arms()
        if len(rows) > (most := min(MAX_TABLE_ROWS, MAX_TABLE_CELLS // len(catalog.columns))):
            raise InputError(f"{path}: has {len(rows):,} distinct rows, and this page takes {most:,}; split it")
        # 0.1.0 dropped some tables' dates, so it knows those by their sums.
        undated = Trials.merged([replace(rows, time_ms=0 * rows.time_ms)]).as_import(catalog)
        action = undated if undated.digest in definition.imported else rows.as_import(catalog)
        return cls(definition.experiment.name, path, rows, action)

    def check_not_counted(self, settings: Settings, definition: Definition) -> None:
        if (snapshot := published_snapshot(settings, self.name)) is not None:
            recent = self.rows[self.rows.time_ms > snapshot.origin.started_ms - PERIOD_MS]
            if len(recent) and any(map(recent.shares_cells_with, read_sums(settings, snapshot))):
                raise InputError(
                    f"{self.path}: has hours that {self.name!r} has already counted; is it its own export?"
                )
            if definition.imported and snapshot.origin.era == definition.era:
                check_not_imported(self.rows, definition.catalog, read_pages(settings, snapshot), str(self.path))

    def store(self, settings: Settings) -> tuple[Address, ...]:
        """The pages mean nothing until a command names them, so an import that is cut short changes nothing."""
        sizes = self.action.catalog.with_bins(()).sizes
        pages = {Address.new(len(page.trials)): page for page in table_pages(self.rows, sizes, self.action.digest)}
        records = ((key_of_record(self.name, address.id), page.to_bytes()) for address, page in pages.items())
        offsets = append(settings, settings.trials, records)
        return tuple(replace(address, offset=offset) for address, offset in zip(pages, offsets, strict=True))
