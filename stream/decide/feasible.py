"""Refusing a change that would leave nothing to serve."""

from stream.experiment.catalog import Catalog
from stream.experiment.features import Features
from stream.experiment.revisions import Definition
from stream.records.withdrawals import all_withdrawn, as_served


def check_a_layout_is_left(definition: Definition) -> None:
    """Raises InputError if the rules forbid every layout that has no withdrawn variant."""
    if definition.experiment.forbid:
        from stream.decide.search import Search  # a command for a page with no rules need not load its kernels

        served = as_served(definition.experiment, all_withdrawn(definition, ()))
        Search.of(served, Features(Catalog.of(served), False))
