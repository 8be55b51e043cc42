"""The decision, the sentence that says why, and how much longer it may take."""

import math
from typing import NamedTuple

from msgspec.structs import replace
from scipy.special import expit

from stream.analysis.result import ContextPlan, Decision, Estimate, GuardrailCheck, Report, Wait
from stream.experiment.durations import format_duration
from stream.experiment.goal import Guardrail
from stream.experiment.spans import spoken_time

CONVINCING_BAYES_FACTOR = 20  # equal layouts reach it, at any look, in at most 5% of experiments
SHIP_LOSS = 0.01  # the share of conversions, or of value, that shipping may be expected to lose
# To stop with nothing found, a lift beyond this must be ruled out: the first with two layouts, and at most the second.
_LIFT_WORTH_FINDING = 0.1, 0.2
CLEAR_P = 0.05

_DAY_MS = 86_400_000
_NEARLY = 0.99  # a week's last trial comes a little before the week ends
_WIDEST_LIFT = 4.0  # as from -50% to +350%
_MOST_GROWTH = 100  # beyond this many times the data, no wait is given


class Standing(NamedTuple):
    """What the decision needs besides the report's own figures."""

    covered_ms: int | None  # by the trials or, if the winner changed, by those since; None if they have no dates
    least_ms: int
    may_be_changing: bool
    loss_of_reference: float | None  # from keeping the control or, with no control, an average layout
    daily_impressions: float | None
    layouts: int

    @property
    def missing_ms(self) -> int:
        enough = self.covered_ms is None or self.covered_ms >= _NEARLY * self.least_ms
        return 0 if enough else self.least_ms - (self.covered_ms or 0)


def judged(report: Report, standing: Standing) -> Report:
    """The report with its decision, verdict and wait."""
    if faults := [check.detail for check in report.health if check.withholds]:
        return replace(report, decision="fix_data", verdict=f"Fix the data first. {' '.join(faults)}")
    found = _by_the_figures(report, standing)
    decision = "keep_going" if standing.missing_ms or standing.may_be_changing else found
    if decision == "keep_going":
        report = replace(report, wait=_wait(report, standing, found))
        sentences = [_keep_going(report, standing, found)]
    else:
        sentences = [_advice(report, standing, decision)]
    if change := report.change:
        what = "Variants' effects" if change.best_before == report.best else "The best layout"
        sentences.append(f"{what} changed, so this rests on the trials since {spoken_time(change.since)}.")
    if report.passed_over:
        broken = " and ".join(check.metric for check in report.passed_over.guardrails if check.status == "breaks")
        reason = f"breaks the guardrail on {broken}" if broken else "has a variant that is ruled out"
        sentences.append(f"A layout that may do better on the goal is left out, because it {reason}.")
    return replace(report, decision=decision, verdict=" ".join(sentences))


def _by_the_figures(report: Report, standing: Standing) -> Decision:
    plan = report.context_plan
    if report.expected_loss is None:
        return "keep_going"
    if report.winner and _is_ready(report):
        return "ship"
    if plan and _is_ready(plan):
        return "ship_by_context"
    beaten = plan or (report.lift_over_control and report.lift_over_control.low > 0)
    if beaten or _left_to_gain(report, standing) > 1:
        return "keep_going"
    if report.control and (report.layouts_differ or report.passed_over):
        return "keep_control"
    return "keep_going" if report.layouts_differ else "no_difference"


def _left_to_gain(report: Report, standing: Standing) -> float:
    """At most 1 once keeping the control, or any layout, is expected to lose little and cannot lose much."""
    if standing.loss_of_reference is None or report.largest_lift is None or report.log10_bayes_factor is None:
        return math.inf
    # The figures take it that layouts differ. Before the experiment, that was as likely as not.
    chance_of_differences = float(expit(report.log10_bayes_factor * math.log(10)))
    # The best of many layouts lies further from the rest, by about the root of the log of their number.
    of_two, most = _LIFT_WORTH_FINDING
    worth_finding = min(of_two * math.sqrt(math.log2(max(standing.layouts, 2))), most)
    return max(standing.loss_of_reference * chance_of_differences / SHIP_LOSS, report.largest_lift / worth_finding)


def _is_ready(choice: Report | ContextPlan) -> bool:
    return _is_settled(choice) and not _unproven_guardrails(choice)


def _is_settled(choice: Report | ContextPlan) -> bool:
    beats_control = choice.lift_over_control is None or choice.lift_over_control.low > 0
    return beats_control and choice.expected_loss is not None and choice.expected_loss <= SHIP_LOSS


def _unproven_guardrails(choice: Report | ContextPlan) -> str:
    names = [check.metric for check in choice.guardrails if check.status != "holds"]
    return f"the guardrail{'s' * (len(names) > 1)} on {' and '.join(names)}" if names else ""


def _advice(report: Report, standing: Standing, decision: Decision) -> str:
    plan, lead, most = report.context_plan, report.lift_over_runner_up, f"{report.largest_lift or 0:.1%}"
    if decision == "ship":
        return f"Ship it: {_lead(report)}. {_loss(report, report.expected_loss)}."
    if decision == "ship_by_context" and plan:
        return f"Ship by context: {_lead(report)}. {_loss(report, plan.expected_loss)}."
    if decision == "keep_control" and report.best == report.control and (report.chance_best or 0) > 0.99:
        return f"Keep today's page: it is the best{f', by {_interval(lead)}' if lead else ''}."
    if decision == "keep_control":
        return f"Keep today's page: no layout is shown to beat it, and none can by more than {most}."
    reference = "today's page" if report.control else "the average one"
    return f"No difference: no layout beats {reference} by more than {most}. Stop, or try bolder variants."


def _keep_going(report: Report, standing: Standing, found: Decision) -> str:
    if report.expected_loss is None:
        lack = "no settled impressions" if not report.impressions else "no outcomes that set one layout against another"
        return f"No winner: there are {lack} yet. Keep going."
    choice = report.context_plan or report
    if report.winner or report.context_plan:
        text = f"Keep going: {_lead(report)}."
    elif report.layouts_differ:
        text = "No winner yet: layouts differ, but none is clearly ahead over all traffic. Keep going."
    elif found == "no_difference" or (report.chance_best or 0) < 0.75:
        text = f"No winner yet: the data cannot tell the layouts apart.{_still_possible(report)} Keep going."
    else:
        text = f"No winner yet: {_lead(report)}, which may still be luck. Keep going."
    if standing.missing_ms:
        covered, least = format_duration(standing.covered_ms or 0), format_duration(standing.least_ms)
        text += f" The trials that count cover {covered}, and a verdict needs {least}."
    elif standing.may_be_changing:
        text += " Variants' effects may have changed lately, and more data will tell."
    elif report.winner or report.context_plan:
        if (choice.expected_loss or 0) > SHIP_LOSS:
            text += f" {_loss(report, choice.expected_loss)}; wait for {SHIP_LOSS:.0%} or less."
        elif not _is_settled(choice):
            text += " It is not yet shown to beat today's page."
    if unproven := _unproven_guardrails(choice):
        text += f" The data cannot tell yet whether it keeps {unproven}."
    if report.unseen:
        (slot, variant), more = report.unseen[0], len(report.unseen) - 1
        text += f" Nobody has seen {slot}={variant}{f' or {more:,} more variants' if more else ''}."
    return text


def _lead(report: Report) -> str:
    if plan := report.context_plan if (report.expected_loss or 0) > SHIP_LOSS else None:
        return (
            f"contexts prefer different layouts, and giving each its own gains {_interval(plan.gain)} on the best one"
        )
    if report.lift_over_control and report.best != report.control:
        return f"this layout leads today's page by {_interval(report.lift_over_control)}"
    subject = "today's page" if report.best == report.control else "this layout"
    if report.lift_over_runner_up and (report.chance_best or 0) >= 0.75:
        return f"{subject} leads the next best by {_interval(report.lift_over_runner_up)}"
    return f"{subject} leads the median layout by {_interval(report.lift_over_median or Estimate(0, 0, 0))}"


def _still_possible(report: Report) -> str:
    most = report.largest_lift
    return f" A lift of up to {most:.0%} is still possible." if most and most < 1 else ""


def _loss(report: Report, share: float | None) -> str:
    goal, best = (
        "value" if report.value else "conversions",
        "each context's true best" if report.by_context else "the true best",
    )
    verb = "Keeping" if report.best == report.control and not report.context_plan else "Shipping"
    return f"{verb} it now is expected to lose {percent(share or 0)} of {goal} to {best}"


def is_too_wide(lift: Estimate) -> bool:
    """From a handful of conversions an interval can reach millions of percent, which says only that they are few."""
    return lift.high - lift.low > _WIDEST_LIFT * (1 + max(lift.low, 0))


def _interval(lift: Estimate) -> str:
    if is_too_wide(lift):
        return f"over {lift.low:+,.0%}" if lift.low > 0 else "a margin that so few conversions cannot measure"
    digits = int(lift.high - lift.low < 0.1 or abs(lift.low) < 0.01)
    return f"{lift.value:+.{digits}%} ({lift.low:+.{digits}%} to {lift.high:+.{digits}%})".replace("-", "−")


def _wait(report: Report, standing: Standing, found: Decision) -> Wait:
    growth = 1.0 if found != "keep_going" else _growth(report, standing)
    if growth > _MOST_GROWTH:
        return Wait(None, None)
    impressions = (growth - 1) * (report.change.impressions if report.change else report.impressions)
    if not (daily := standing.daily_impressions):
        return Wait(math.ceil(impressions), None)
    days = max(impressions / daily, standing.missing_ms / _DAY_MS, float(standing.may_be_changing))
    return Wait(math.ceil(days * daily), days)


def _growth(report: Report, standing: Standing) -> float:
    """How many times the data would bring the nearer verdict, if the estimates stayed where they are.

    An interval narrows with the root of the data, and an expected loss falls in proportion to it.
    """
    choice = report.context_plan or report
    if choice.expected_loss is None:
        return math.inf
    needs = [choice.expected_loss / SHIP_LOSS, *map(_growth_for_guardrail, choice.guardrails)]
    if choice.lift_over_control and (report.best != report.control or report.context_plan):
        needs.append(_growth_to_clear(choice.lift_over_control, 0.0))
    if not report.layouts_differ and report.lift_over_median:
        needs.append(3 * _growth_to_clear(report.lift_over_median, 0.0))  # its interval is for one look
    return max(1.1, min(max(needs), _left_to_gain(report, standing) ** 2))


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


def percent(share: float) -> str:
    return "under 0.01%" if share < 0.0001 else f"{share:.2%}"
