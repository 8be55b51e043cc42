"""The posteriors of one span of an experiment: of its goal, of the rate if the goal has a value, and of guardrails."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from stream.analysis.cell_outcomes import CellOutcomes
from stream.analysis.change_test import ChangeTest, in_time_order
from stream.analysis.counted_values import CountedValues, counted_values
from stream.analysis.design import EVERY_KEY, Design, KeySelection
from stream.analysis.joint import Joint
from stream.analysis.layouts import Layouts
from stream.analysis.rates import Rates
from stream.analysis.ratio_tests import ratio_tests
from stream.analysis.result import RatioTest
from stream.analysis.tallies import Tallies
from stream.arrays import Flags, Ints
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.experiment.spans import Span
from stream.grouping import sums
from stream.records.trials import PERIOD_MS, Trials


class Fits:
    """Each fit is made when it is first asked for, and is None if no period can set one layout against another."""

    def __init__(
        self,
        experiment: Experiment,
        catalog: Catalog,
        tallies: Tallies,
        values: CountedValues | None,
        selection: KeySelection,
        never_seen: Flags | None = None,
    ) -> None:
        self.experiment, self.tallies, self.values = experiment, tallies, values
        self._of_rate = CellOutcomes.of(tallies.rows)
        self._of_goal = CellOutcomes.of_values(tallies.rows, values.squares) if values else self._of_rate
        self.design = Design.largest(catalog, max(len(self._of_rate.cells), len(self._of_goal.cells)), selection)
        rows, sizes = tallies.rows, self.design.sizes
        shown = [sums(codes, rows.impressions, size + 1)[1:] for codes, size in zip(rows.codes.T, sizes, strict=True)]
        self.unseen: Flags = np.concatenate(shown) == 0  # for each level
        # A variant that was seen only before a change may be the new best, so it stays among the layouts.
        self._never_seen = self.unseen if never_seen is None else never_seen
        self.layouts = Layouts.seen(experiment, self.design, self._never_seen)

    @classmethod
    def of(
        cls, experiment: Experiment, catalog: Catalog, tallies: Tallies, selection: KeySelection = EVERY_KEY
    ) -> "Fits":
        with_value = experiment.goal.value
        tallies = _mapped(
            tallies, lambda t: replace(t, codes=catalog.padded(t.codes), value=t.value if with_value else None)
        )
        if not with_value:
            return cls(experiment, catalog, tallies, None, selection)
        values = counted_values(tallies.rows)
        tallies = tallies._replace(rows=values.trials, visits=counted_values(tallies.visits).trials)
        return cls(experiment, catalog, tallies, values, selection)

    def since(self, period: int) -> "Fits":
        span_ms = self.tallies.span_ms and (max(period, self.tallies.span_ms[0]), self.tallies.span_ms[1])
        return self._within(lambda periods: in_time_order(periods) >= in_time_order(np.array(period)), span_ms)

    def before(self, period: int) -> "Fits":
        return self._within(lambda periods: in_time_order(periods) < in_time_order(np.array(period)), None)

    def outside(self, spans: Sequence[Span]) -> "Fits":
        """Without the dated periods that lie wholly in one of these spans."""
        periods = np.unique(self.tallies.rows.period) if spans else np.zeros(0, np.int64)
        inside = wholly_in(spans, periods)
        if not inside.any() or (span_ms := self.tallies.span_ms) is None:
            return self
        kept = periods[~inside & (periods > 0)].tolist()
        span_ms = (max(span_ms[0], kept[0]), min(span_ms[1], kept[-1] + PERIOD_MS - 1)) if kept else None
        return self._within(lambda own: ~np.isin(own, periods[inside]), span_ms)

    @cached_property
    def goal(self) -> Joint | None:
        return self._fit(self._of_goal, self.tallies, self.layouts.retired)

    def goal_without(self, retired: Flags) -> Joint | None:
        """With more variants counted as retired."""
        return self.goal if (retired == self.layouts.retired).all() else self._fit(self._of_goal, self.tallies, retired)

    def rate(self) -> Joint | None:
        return self._fit(self._of_rate, self.tallies, self.layouts.retired)

    def guardrail(self, metric: str) -> Joint | None:
        index = self.design.catalog.metrics.index(metric)
        tallies = _mapped(self.tallies, lambda trials: trials.of_metric(index))
        return self._fit(CellOutcomes.of(tallies.rows), tallies, self.layouts.retired, shrink_variants=False)

    def ratio_tests(self) -> dict[str, RatioTest]:
        """`goal` must not be None."""
        assert self.goal
        unnamed = self.goal.dispersion.proven / self.goal.dispersion.of_visitors  # they measure the rest
        return ratio_tests(self.design, self._of_goal, self.tallies, self.goal.mode.weights, unnamed)

    @cached_property
    def changes(self) -> ChangeTest | None:
        """Of the goal's effects."""
        return ChangeTest(self.goal, bool(self.tallies.labels)) if self.goal else None

    def rates(self, joint: Joint) -> Rates:
        changes = self.changes if joint is self.goal else None
        return Rates(joint, (changes or ChangeTest(joint, bool(self.tallies.labels))).draws())

    def _fit(
        self, outcomes: CellOutcomes, tallies: Tallies, retired: Flags, shrink_variants: bool = True
    ) -> Joint | None:
        if not len(outcomes.cells):
            return None
        return Joint(self.design, outcomes, tallies, retired, shrink_variants=shrink_variants)

    def _within(self, wanted: Callable[[Ints], Flags], span_ms: tuple[int, int] | None) -> "Fits":
        tallies = _mapped(self.tallies, lambda trials: trials[wanted(trials.period)])._replace(span_ms=span_ms)
        values = self.values and self.values._replace(
            trials=tallies.rows, squares=self.values.squares[wanted(self.tallies.rows.period)]
        )
        return Fits(self.experiment, self.design.catalog, tallies, values, self.design.selection, self._never_seen)


def wholly_in(spans: Sequence[Span], periods: Ints) -> Flags:
    inside = np.zeros(len(periods), np.bool_)
    for start, end in spans:
        inside |= (max(start, 1) <= periods) & (periods + PERIOD_MS <= end)
    return inside


def _mapped(tallies: Tallies, change: Callable[[Trials], Trials]) -> Tallies:
    return tallies._replace(rows=change(tallies.rows), visits=change(tallies.visits))
