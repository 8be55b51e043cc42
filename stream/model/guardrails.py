"""Whether a whole layout keeps each guardrail, for reports. The learner tests single variants, in breaches.py."""

import math
from typing import Literal, TypeAlias

import msgspec
import numpy as np

from stream.arrays import Codes
from stream.experiment.catalog import Catalog
from stream.experiment.file import Experiment
from stream.experiment.goal import Guardrail
from stream.grouping import group_rows, sums
from stream.model.rate_ratios import Cells, RateRatios
from stream.records.trials import Trials

Verdict: TypeAlias = Literal["holds", "breaks", "unknown"]

_ERROR_RATE = 0.05  # the chance that an interval ever misses the truth, however often it is looked at
_TIGHTEST_AT = 0.5  # the intervals are tuned for log rate ratios of about this size
_WIDEST = 20.0  # in log rate ratio; a wider interval says nothing
_FEWEST_EXPECTED = 2.0  # events, for a layout's count to say how much counts vary
_PRIOR_CELLS = 10


class GuardrailCheck(msgspec.Struct, frozen=True):
    """One layout's rate of one metric, as a multiple of the control's. The figures are None if nothing is known."""

    metric: str
    verdict: Verdict
    ratio: float | None = None
    low: float | None = None  # the interval holds at every look, with a chance of 95%
    high: float | None = None


def check_guardrails(
    experiment: Experiment, catalog: Catalog, trials: Trials, layouts: Codes
) -> list[list[GuardrailCheck]]:
    """For each row of `layouts`, a check for each guardrail, in the file's order. `trials` may be single or summed."""
    checks: list[list[GuardrailCheck]] = [[] for _ in layouts]
    control = catalog.encode(experiment.control_layout or {})
    for metric, guardrail in experiment.guardrails.items():
        seen = trials.of_metric(catalog.metrics.index(metric))
        seen = seen[seen.impressions > 0]
        fit, dispersion = None, 1.0
        if seen.conversions.any():
            cells = Cells.of(seen.period, catalog.padded(seen.codes), seen.impressions, seen.conversions)
            fit = RateRatios(cells, control)
            dispersion = _dispersion(cells, fit)
        for own, layout in zip(checks, catalog.padded(layouts), strict=True):
            if (layout == control)[control > 0].all():
                own.append(GuardrailCheck(metric, "holds", 1.0, 1.0, 1.0))
            else:
                mean, variance = fit.of_layout(layout) if fit else (0.0, math.inf)
                own.append(_check(metric, guardrail, mean, variance * dispersion))
    return checks


def _check(metric: str, guardrail: Guardrail, mean: float, variance: float) -> GuardrailCheck:
    """The interval is Robbins's normal mixture confidence sequence."""
    spread = 1 + variance / _TIGHTEST_AT**2
    reach = math.sqrt(variance * spread * math.log((1 + _TIGHTEST_AT**2 / variance) / _ERROR_RATE**2))
    if not reach < _WIDEST:
        return GuardrailCheck(metric, "unknown")
    low, high = math.exp(mean - reach), math.exp(mean + reach)
    lowest, highest = guardrail.lowest_ratio or 0.0, guardrail.highest_ratio or math.inf
    verdict: Verdict = "unknown"
    if low > highest or high < lowest:
        verdict = "breaks"
    elif lowest <= low and high <= highest:
        verdict = "holds"
    return GuardrailCheck(metric, verdict, math.exp(mean), low, high)


def _dispersion(cells: Cells, fit: RateRatios) -> float:
    """How much more the layouts' counts vary than the fit expects, as they do with repeat visitors. At least 1."""
    expected = cells.trials * np.exp(fit.score)
    expected *= (sums(cells.period, cells.events) / sums(cells.period, expected))[cells.period]
    groups = group_rows(codes=cells.codes)
    expected, found = groups.sums(expected), groups.sums(cells.events)
    enough = expected >= _FEWEST_EXPECTED
    effects = sum(len(np.unique(column)) - 1 for column in cells.codes[groups.first[enough]].T)
    chi_squared = float(((found - expected)[enough] ** 2 / expected[enough]).sum())
    freedom = max(0, int(enough.sum()) - 1 - effects)
    return max(1.0, (chi_squared + _PRIOR_CELLS) / (freedom + _PRIOR_CELLS))
