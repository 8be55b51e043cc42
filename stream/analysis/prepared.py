"""Trials as the fit takes them: summed and, if their context calls for it, screened."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream.analysis.decision_ages import DECISION_AGE
from stream.analysis.design import EVERY_KEY, KeySelection
from stream.analysis.fits import wholly_in
from stream.analysis.screening import Screening, needs_screening
from stream.analysis.survey import MOST_VISITS, Survey, lacking
from stream.analysis.tallies import Tallies
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.experiment.spans import Span
from stream.records.trials import Trials

_PAGE_ROWS = 50_000
_MANY_REPEATS = 0.02  # the share of visits that come after their visitor's first few
_NO_ROOM = (
    "More context keys change variants' effects than the fit has room for. It has the clearest of them, "
    "so a layout for each context may gain more than the report says."
)


class Prepared(NamedTuple):
    catalog: Catalog  # what the codes of `tallies` mean
    tallies: Tallies
    missing: dict[str, float]  # for each of the experiment's columns, the share of impressions that lack it
    selection: KeySelection = EVERY_KEY
    notes: Sequence[str] = ()


def prepare(
    experiment: Experiment,
    catalog: Catalog,
    trials: Tallies | Trials | Callable[[], Iterable[Trials]],
    shipped: Sequence[Span] = (),
) -> Prepared:
    """The trials in the spans `shipped` have no say in the screening."""
    names = [column.name for column in catalog.columns]
    summed = trials if isinstance(trials, Tallies) else None
    read = trials if callable(trials) else partial(_pages, trials.rows if isinstance(trials, Tallies) else trials)
    # Screening lets a key that was removed move only the base rate, so that no plan depends on it.
    if not needs_screening(catalog) and catalog.context_columns.keys() <= experiment.context.keys():
        tallies = summed or Tallies.of(read(), len(names))
        return _with_decision_ages(
            Prepared(catalog, tallies, dict(zip(names, _missing(catalog, tallies.rows), strict=True)))
        )

    pages = _pages(summed.visits) if summed and _should_survey_visits(summed) else read()
    survey = Survey.of((page[~wholly_in(shipped, page.period)] if shipped else page for page in pages), catalog)
    if summed:
        survey = survey._replace(rows=len(summed.rows), missing=_missing(catalog, summed.rows))
    screening = Screening(experiment, catalog, survey, summed.texts if summed else ())
    tallies = Tallies.of(map(screening.recoded, read()), len(screening.catalog.columns))
    if summed:
        tallies = summed._replace(rows=tallies.rows, visits=screening.recoded(summed.visits))
    missing = dict(zip(names, survey.missing, strict=True))
    notes = [_NO_ROOM] * screening.left_out_matter
    return _with_decision_ages(Prepared(screening.catalog, tallies, missing, screening.selection, notes))


def _with_decision_ages(prepared: Prepared) -> Prepared:
    """As one more key that only moves the base rate, if any visitor kept an earlier decision."""
    catalog, tallies, _, selection, _ = prepared
    if tallies.rows.decision_age is None:
        return prepared

    def coded(trials: Trials) -> Trials:
        ages = np.zeros(len(trials), np.uint8) if trials.decision_age is None else trials.decision_age
        return replace(trials, codes=np.column_stack([catalog.padded(trials.codes), ages]), decision_age=None)

    return prepared._replace(
        catalog=replace(catalog, columns=(*catalog.columns, DECISION_AGE)),
        tallies=tallies._replace(rows=coded(tallies.rows), visits=coded(tallies.visits)),
        selection=selection._replace(base_rates=selection.base_rates + 1),
    )


def _should_survey_visits(summed: Tallies) -> bool:
    """Sums name no visitors, so the visits take their place if they are all the trials, or if many are repeats."""
    visits, due = summed.visits, summed.sampled * summed.rows.impressions.sum()
    if visits.visitor is None or (named := visits.impressions.sum()) < due / 2:
        return False
    repeats = (np.unique_counts(visits.visitor).counts - MOST_VISITS).clip(0).sum()
    return bool(named == summed.rows.impressions.sum() or repeats > _MANY_REPEATS * named)


def _missing(catalog: Catalog, rows: Trials) -> list[float]:
    return list((lacking(catalog, rows) / max(rows.impressions.sum(), 1)).tolist())


def _pages(trials: Trials) -> Iterator[Trials]:
    return (trials[at : at + _PAGE_ROWS] for at in range(0, len(trials), _PAGE_ROWS))
