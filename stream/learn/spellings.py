"""The spellings of an experiment's common texts. Trials and models have only their hashes."""

from collections.abc import Callable
from typing import TypeAlias

from stream.experiment.bins import MOST_TEXTS
from stream.experiment.catalog import Catalog

Spellings: TypeAlias = dict[str, dict[int, str]]  # by key and reading
Lookup: TypeAlias = Callable[[str, int], str | None]


def remember(known: Spellings, catalog: Catalog) -> None:
    """Takes those of a catalog, such as one that was fitted to a table. The oldest make room."""
    for column in catalog.bins:
        if column.spellings:
            known[column.name] = dict([*(known.get(column.name, {}) | column.spellings).items()][-2 * MOST_TEXTS :])


def spelled(catalog: Catalog, known: Spellings, recent: Lookup) -> Catalog:
    """The catalog with a name for each common text that is `known`, or that the reader has met lately."""
    columns = []
    for column in catalog.bins:
        own = known.get(column.name, {})
        found = ((edge, own.get(edge) or recent(column.name, edge)) for edge in column.edges if column.kind == "text")
        columns.append(column.spelled({edge: text for edge, text in found if text}))
    return catalog.with_bins(columns)
