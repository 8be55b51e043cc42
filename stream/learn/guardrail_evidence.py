"""Feeds an experiment's trials, settled and open, to the tests of its guardrails.

Settled trials wait until they fill a block, and blocks end at fixed counts, so the state does not depend on how they
were split into calls. A look goes on from there, on a copy, with the waiting and the open trials.

Trials in an outage count here. An outage hides events from a variant and the control alike, and a page that is so
broken that nobody buys looks like one. Imported tables do not count: they say nothing of the page as it is served now.
"""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

import numpy as np

from stream.arrays import Codes, Ints
from stream.experiment.revisions import Definition
from stream.experiment.spans import MAX_TIME_MS
from stream.learn.selection import Selection
from stream.learn.visitor_cap import VisitorCap
from stream.model.breaches import Bound, Breaches, TrialBlock, bounds_of
from stream.model.strata import stratified
from stream.records.pages import Page
from stream.records.trials import Trials
from stream.records.withdrawals import EvidenceState

OPEN_AT_EACH_END = 32_768  # a look takes this many of the oldest open trials, and as many of the newest
_MOST_WORK = 1_000_000_000  # a wide page takes fewer: this bounds those trials times bounds times columns squared
_BLOCK = 8_192
_RECENT = 1_024  # trials that show what is being served
_FEWEST_DELAYS = 20
_DELAY_QUANTILE, _DELAY_MARGIN = 0.98, 2


class Look(NamedTuple):
    breaches: list[Breaches]  # for each bound
    recent: Codes  # of the latest trials
    latest_ms: int
    read_until_ms: dict[Bound, int]  # for each bound, no trial dated before this was passed over


class GuardrailEvidence:
    """For the guardrails and the control as they are at the first trial. When those change, make another."""

    def __init__(self) -> None:
        self._breaches: dict[Bound, Breaches] = {}
        self._waiting: list[Trials] = []
        self._selection = Selection()

    def learn(self, page: Page, definition: Definition) -> None:
        if page.table or not len(page.trials) or not definition.experiment.guardrails:
            return
        self._waiting.append(_needed(self._selection.select(page, definition.ignored, ())))
        if sum(map(len, self._waiting)) >= _BLOCK:
            waiting, breaches = Trials.concatenated(self._waiting), self._current(definition)
            whole = len(waiting) // _BLOCK * _BLOCK
            _feed(breaches, waiting[:whole], definition)
            self._breaches = {each.bound: each for each in breaches}
            self._waiting = [waiting[np.arange(whole, len(waiting))]]

    def look(
        self,
        both_ends: Callable[[int], Iterable[Trials]],
        watermark_ms: int,
        definition: Definition,
        at_each_end: int,
        slow_metrics: Container[str],
    ) -> Look:
        """Changes nothing. `both_ends` gives so many of the oldest open trials and of the newest, in any order.

        The oldest have told the most, and the newest show what has just broken. Those between count when they settle.
        """
        catalog, breaches = definition.catalog, self._current(definition)
        nothing = Trials.empty(len(catalog.columns))
        at_each_end = min(at_each_end, _MOST_WORK // (len(breaches) * len(catalog.columns) ** 2) // 2)
        settled = Trials.concatenated([nothing, *self._waiting])
        young = Trials.concatenated([nothing, *both_ends(at_each_end)])
        young = young[np.argsort(young.time_ms, kind="stable")]
        gap_ms = int(young.time_ms[at_each_end - 1]) if len(young) >= 2 * at_each_end else MAX_TIME_MS
        young = self._selection.copy().select(Page(young, ()), definition.ignored, ())
        settled_until_ms, until_ms = int(settled.time_ms.max(initial=0)), {}
        for bound in (each.bound for each in breaches):
            if bound.metric in slow_metrics:
                until_ms[bound] = settled_until_ms
            elif not bound.upper:
                age_ms = _complete_at_ms(young[:at_each_end].of_metric(catalog.metrics.index(bound.metric)))
                until_ms[bound] = settled_until_ms if age_ms is None else max(settled_until_ms, watermark_ms - age_ms)
        trials = Trials.concatenated([settled, _needed(young)])
        _feed(breaches, trials, definition, until_ms)
        read_until_ms = {each.bound: min(gap_ms, until_ms.get(each.bound, gap_ms)) for each in breaches}
        return Look(breaches, trials.codes[-_RECENT:], int(trials.time_ms.max(initial=0)), read_until_ms)

    def state(self) -> EvidenceState | None:
        """None if it has taken no trials."""
        if not self._waiting:
            return None
        self._waiting = [waiting := Trials.concatenated(self._waiting)]
        bounds = [(*bound, each.state()) for bound, each in self._breaches.items()]
        return EvidenceState(
            bounds, Page(waiting, (0,) * waiting.codes.shape[1]).to_bytes(), self._selection.cap.state()
        )

    def restore(self, state: EvidenceState | None) -> None:
        if state is None:
            return
        self._waiting = [_needed(Page.from_bytes(state.waiting).trials)]
        self._selection = Selection(VisitorCap.restored(state.visitors))
        for metric, upper, ratio, text, arrays in state.bounds:
            breaches = Breaches(Bound(metric, upper, ratio, text))
            breaches.restore(arrays)
            self._breaches[breaches.bound] = breaches

    def _current(self, definition: Definition) -> list[Breaches]:
        """Copies, which know of the variants that have been added or restored."""
        since_ms: dict[int, Ints] = {}
        for index, column in enumerate(definition.catalog.columns):
            if column.name in definition.experiment.slots:
                restored = definition.restored_ms.get(column.name, {})
                since_ms[index] = np.array([0, *(restored.get(name, 0) for name in column.values)])
        known = self._breaches
        breaches = [known[b].copy() if b in known else Breaches(b) for b in bounds_of(definition.experiment)]
        for each in breaches:
            each.count_from(since_ms)
        return breaches


def _feed(
    breaches: list[Breaches], trials: Trials, definition: Definition, until_ms: dict[Bound, int] | None = None
) -> None:
    catalog = definition.catalog
    control = catalog.encode(definition.experiment.control_layout or {})
    for start in range(0, len(trials), _BLOCK):
        part = trials[start : start + _BLOCK]
        block = TrialBlock.of(part.with_codes(stratified(catalog, part)))
        for each in breaches:
            each.learn(block, catalog, control, (until_ms or {}).get(each.bound))


def _needed(trials: Trials) -> Trials:
    """Only the columns that the tests read, so that the waiting trials are small to store."""
    zeros = np.zeros(len(trials), np.int64)
    return Trials(
        *(trials.time_ms, zeros, trials.codes, trials.impressions, zeros),
        visitor=trials.visitor,
        metrics=trials.metrics,
        observed=trials.observed,
        readings=trials.readings,
    )


def _complete_at_ms(trials: Trials) -> int | None:
    """An age by which nearly all of the metric's events have come, with a margin; None if too few have.

    A lower bound counts only trials of that age. Before it, a variant that merely puts the event off looks like one
    that prevents it. While events still come at every age so far, this is more than any trial's age.
    """
    if trials.delay_ms is None or np.count_nonzero(trials.conversions) < _FEWEST_DELAYS:
        return None
    return int(_DELAY_MARGIN * np.quantile(trials.delay_ms[trials.conversions > 0], _DELAY_QUANTILE))
