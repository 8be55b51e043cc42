"""The verdict: the decision, and the sentences that say why."""

from msgspec.structs import replace

from stream.analysis.result import ContextPlan, Estimate, Report, VerdictKind
from stream.analysis.stopping import SHIP_LOSS, Circumstances, by_the_figures, is_settled, wait
from stream.experiment.durations import format_duration
from stream.experiment.spans import spoken_time

_WIDEST_LIFT = 4.0  # as from -50% to +350%
_LIKELY = 0.75  # a layout with this chance of being best is said to lead


def judged(report: Report, circumstances: Circumstances) -> Report:
    """The report with its decision, verdict and wait."""
    if faults := [check.detail for check in report.health if check.withholds]:
        return replace(report, decision="fix_data", verdict=f"Fix the data first. {' '.join(faults)}")
    found = by_the_figures(report, circumstances)
    decision = "keep_going" if circumstances.missing_ms or circumstances.may_be_changing else found
    if decision == "keep_going":
        report = replace(report, wait=wait(report, circumstances, found))
        sentences = [_keep_going(report, circumstances, found)]
    else:
        sentences = [_advice(report, decision)]
    if change := report.change:
        what = "Variants' effects" if change.best_before == report.best else "The best layout"
        sentences.append(f"{what} changed, so this rests on the trials since {spoken_time(change.since)}.")
    if report.unseen:
        (slot, variant), more = report.unseen[0], len(report.unseen) - 1
        others, when = f" or {more:,} more" * bool(more), " since then" * bool(report.change)
        sentences += [f"Nobody has seen {slot}={variant}{others}{when}."] * bool(report.impressions)
        if report.change and decision == "keep_going":
            sentences.append("Take what is no longer shown out of the experiment.")
    if report.passed_over:
        broken = " and ".join(check.metric for check in report.passed_over.guardrails if check.status == "breaks")
        reason = f"breaks the guardrail on {broken}" if broken else "has a variant that is ruled out"
        sentences.append(f"A layout that may do better on the goal is left out, because it {reason}.")
    return replace(report, decision=decision, verdict=" ".join(sentences))


def _advice(report: Report, decision: VerdictKind) -> str:
    plan, lead, most = report.context_plan, report.lift_over_runner_up, f"{report.largest_lift or 0:.1%}"
    if decision == "ship":
        return f"Ship it: {_lead(report)}. {_loss(report, report)}."
    if decision == "ship_by_context" and plan:
        return f"Ship by context: {_lead_of_plan(plan)}. {_loss(report, plan)}."
    layout = "layout that keeps the guardrails" if report.passed_over or report.ruled_out else "layout"
    if decision == "keep_control" and report.best == report.control and (report.chance_best or 0) > 0.99:
        margin = f", by {_interval(lead)}" if lead and lead.low > 0 else ""
        return f"Keep today's page: it is the best {layout}{margin}."
    if decision == "keep_control":
        return f"Keep today's page: no {layout} is shown to beat it, and none can by more than {most}."
    reference = "today's page" if report.control else "the average one"
    return f"No difference: no {layout} beats {reference} by more than {most}. Stop, or try bolder variants."


def _keep_going(report: Report, circumstances: Circumstances, found: VerdictKind) -> str:
    if report.expected_loss is None:
        lack = "no settled impressions" if not report.impressions else "no outcomes that set one layout against another"
        return f"No winner: there are {lack} yet. Keep going."
    plan = report.context_plan if found != "ship" else None
    choice = plan or report
    if plan or report.winner:
        text = f"Keep going: {_lead_of_plan(plan) if plan else _lead(report)}."
    elif report.layouts_differ:
        text = "No winner yet: layouts differ, but none is clearly ahead over all traffic. Keep going."
    elif found == "no_difference" or (report.chance_best or 0) < _LIKELY:
        text = f"No winner yet: the data cannot tell the layouts apart.{_still_possible(report)} Keep going."
    else:
        text = f"No winner yet: {_lead(report)}, but the evidence that layouts differ falls short. Keep going."
    if circumstances.missing_ms:
        covered, least = format_duration(circumstances.covered_ms or 0), format_duration(circumstances.least_ms)
        text += f" The trials that count cover {covered}, and a verdict needs {least}."
    elif circumstances.may_be_changing:
        text += " Variants' effects may have changed lately, and more data will tell."
    elif plan or report.winner:
        if (choice.expected_loss or 0) > SHIP_LOSS:
            text += f" {_loss(report, choice)}; wait for {SHIP_LOSS:.0%} or less."
            if not plan and (keys := " and ".join(each.key for each in report.context_keys if each.matters)):
                text += f" The best layout seems to depend on {keys}, so the advice may become to ship by context."
        elif not is_settled(choice) and (plan or report.best != report.control):
            text += " It is not yet shown to beat today's page."
    if unproven := [check for check in choice.guardrails if check.status != "holds"]:
        names = " and ".join(check.metric for check in unproven)
        text += f" The data cannot tell yet whether it keeps the guardrail{'s' * (len(unproven) > 1)} on {names}."
    if silent := " or ".join(check.metric for check in unproven if check.change is None):
        text += f" There are no events of {silent} to compare: check that they are sent."
    return text


def _lead_of_plan(plan: ContextPlan) -> str:
    return f"contexts prefer different layouts, and giving each its own gains {_interval(plan.gain)} on the best one"


def _lead(report: Report) -> str:
    if report.lift_over_control and report.best != report.control:
        return f"this layout leads today's page by {_interval(report.lift_over_control)}"
    subject = "today's page" if report.best == report.control else "this layout"
    lead = report.lift_over_runner_up
    if lead and (lead.low > 0 or not report.layouts_differ):
        return f"{subject} leads the next best by {_interval(lead)}"
    if report.lift_over_median and report.lift_over_median.low > 0:
        return f"{subject} leads the median layout by {_interval(report.lift_over_median)}"
    return f"some layouts are clearly worse, and {subject} is among the best, which are close"


def _still_possible(report: Report) -> str:
    most = report.largest_lift
    return f" A lift of up to {most:.0%} is still possible." if most and most < 1 else ""


def _loss(report: Report, choice: Report | ContextPlan) -> str:
    goal = "value" if report.value else "conversions"
    best = "each context's true best" if report.by_context else "the true best"
    verb = "Keeping" if choice is report and report.best == report.control else "Shipping"
    return f"{verb} it now is expected to lose {percent(choice.expected_loss or 0)} of {goal} to {best}"


def is_too_wide(lift: Estimate) -> bool:
    """From a handful of conversions an interval can reach millions of percent, which says only that they are few."""
    return lift.high - lift.low > _WIDEST_LIFT * (1 + max(lift.low, 0))


def _interval(lift: Estimate) -> str:
    if is_too_wide(lift):
        return f"over {lift.low:+,.0%}" if lift.low > 0 else "a margin that so few conversions cannot measure"
    digits = int(lift.high - lift.low < 0.1 or abs(lift.low) < 0.01)
    return f"{lift.value:+.{digits}%} ({lift.low:+.{digits}%} to {lift.high:+.{digits}%})".replace("-", "−")


def percent(share: float) -> str:
    return "under 0.01%" if share < 0.0001 else f"{share:.2%}"
