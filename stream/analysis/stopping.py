"""Whether to stop and what to do, and if not yet, how much longer it may take."""

import math
from typing import NamedTuple

from scipy.special import expit

from stream.analysis.result import ContextPlan, Estimate, GuardrailCheck, Report, VerdictKind, Wait
from stream.experiment.durations import DAY_MS
from stream.experiment.goal import Guardrail

CONVINCING_BAYES_FACTOR = 20  # equal layouts reach it, at any look, in at most 5% of experiments
SHIP_LOSS = 0.01  # the share of conversions, or of value, that shipping may be expected to lose
# To stop with nothing found, a lift beyond this must be ruled out: the first with two layouts, and at most the second.
_LIFT_WORTH_FINDING = 0.1, 0.2
CLEAR_P = 0.05

_NEARLY = 0.99  # a week's last trial comes a little before the week ends
_MOST_GROWTH = 100  # beyond this many times the data, no wait is given


class Circumstances(NamedTuple):
    """What the decision needs besides the report's own figures."""

    covered_ms: int | None  # by the trials or, if the winner changed, by those since; None if they have no dates
    least_ms: int
    may_be_changing: bool
    loss_of_reference: float | None  # from keeping the control or, with no control, an average layout
    unproven_plan: ContextPlan | None  # one that seems to gain, and is not in the report until that is clear
    daily_impressions: float | None
    layouts: int

    @property
    def missing_ms(self) -> int:
        enough = self.covered_ms is None or self.covered_ms >= _NEARLY * self.least_ms
        return 0 if enough else self.least_ms - (self.covered_ms or 0)


def by_the_figures(report: Report, circumstances: Circumstances) -> VerdictKind:
    plan = report.context_plan
    if report.expected_loss is None:
        return "keep_going"
    if report.winner and _is_ready(report):
        return "ship"
    if plan and _is_ready(plan):
        return "ship_by_context"
    beaten = plan or (report.lift_over_control and report.lift_over_control.low > 0)
    if beaten or _left_to_gain(report, circumstances) > 1:
        return "keep_going"
    if report.control and (report.layouts_differ or report.passed_over or report.ruled_out):
        return "keep_control"
    return "keep_going" if report.layouts_differ else "no_difference"


def _left_to_gain(report: Report, circumstances: Circumstances) -> float:
    """At most 1 once keeping the control, or any layout, is expected to lose little and cannot lose much."""
    if circumstances.loss_of_reference is None or report.largest_lift is None or report.log10_bayes_factor is None:
        return math.inf
    # The figures take it that layouts differ. Before the experiment, that was as likely as not.
    chance_of_differences = float(expit(report.log10_bayes_factor * math.log(10)))
    # The best of many layouts lies further from the rest, by about the root of the log of their number.
    of_two, most = _LIFT_WORTH_FINDING
    worth_finding = min(of_two * math.sqrt(math.log2(max(circumstances.layouts, 2))), most)
    largest = report.largest_lift
    if report.lift_over_runner_up and not report.layouts_differ:
        # Otherwise one unlucky start of a better variant would end the experiment as "no difference".
        largest = max(largest, report.lift_over_runner_up.high)
    return max(circumstances.loss_of_reference * chance_of_differences / SHIP_LOSS, largest / worth_finding)


def _is_ready(choice: Report | ContextPlan) -> bool:
    return is_settled(choice) and all(check.status == "holds" for check in choice.guardrails)


def is_settled(choice: Report | ContextPlan) -> bool:
    beats_control = choice.lift_over_control is None or choice.lift_over_control.low > 0
    return beats_control and choice.expected_loss is not None and choice.expected_loss <= SHIP_LOSS


def wait(report: Report, circumstances: Circumstances, found: VerdictKind) -> Wait:
    growth = 1.0 if found != "keep_going" else _growth(report, circumstances)
    if growth > _MOST_GROWTH:
        return Wait(None, None)
    impressions = (growth - 1) * (report.change.impressions if report.change else report.impressions)
    if not (daily := circumstances.daily_impressions):
        return Wait(math.ceil(impressions), None)
    days = max(impressions / daily, circumstances.missing_ms / DAY_MS, float(circumstances.may_be_changing))
    return Wait(math.ceil(days * daily), days)


def _growth(report: Report, circumstances: Circumstances) -> float:
    """How many times the data would bring the nearest verdict, if the estimates stayed where they are.

    An interval narrows with the root of the data, and an expected loss falls in proportion to it.
    """
    ways = [_growth_to_ship(report, report.context_plan or report), _left_to_gain(report, circumstances) ** 2]
    # Where contexts differ, more data does not shrink what one layout for all loses. It proves the plan instead.
    if plan := circumstances.unproven_plan:
        ways.append(max(_growth_to_ship(report, plan), _growth_to_clear(plan.gain, 0.0)))
    return max(1.1, min(ways))


def _growth_to_ship(report: Report, choice: Report | ContextPlan) -> float:
    if choice.expected_loss is None:
        return math.inf
    needs = [choice.expected_loss / SHIP_LOSS, *map(_growth_for_guardrail, choice.guardrails)]
    if choice.lift_over_control and (report.best != report.control or choice is not report):
        needs.append(_growth_to_clear(choice.lift_over_control, 0.0))
    if not report.layouts_differ and report.lift_over_median:
        needs.append(3 * _growth_to_clear(report.lift_over_median, 0.0))  # its interval is for one look
    return max(needs)


def _growth_for_guardrail(check: GuardrailCheck) -> float:
    if check.status == "holds":
        return 1.0
    bounds = Guardrail(at_most=check.at_most, at_least=check.at_least)
    ratios = (ratio for ratio in (bounds.lowest_ratio, bounds.highest_ratio) if ratio is not None)
    return max(_growth_to_clear(check.change, ratio - 1) for ratio in ratios) if check.change else math.inf


def _growth_to_clear(lift: Estimate, bound: float) -> float:
    """Until the interval no longer has the bound in it."""
    reach = lift.value - lift.low if bound < lift.value else lift.high - lift.value
    return (reach / max(abs(lift.value - bound), 1e-9)) ** 2
