"""The spellings of an experiment's common texts. Trials and models have only their hashes."""

from collections.abc import Callable, Container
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


def spelled(catalog: Catalog, known: Spellings, recent: Lookup, spellable: Container[int]) -> Catalog:
    """The catalog with a name for each text that is `known`, or is `spellable` and was lately met by the reader."""
    columns = []
    for column in catalog.bins:
        own = known.get(column.name, {})
        edges = [edge for edge in column.edges if column.kind == "text" and (edge in own or edge in spellable)]
        found = ((edge, own.get(edge) or recent(column.name, edge)) for edge in edges)
        columns.append(column.spelled({edge: text for edge, text in found if text}))
    return catalog.with_bins(columns)
