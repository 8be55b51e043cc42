"""Whether to ship, and the sentence that says why."""

from typing import Literal

from stream.analysis.result import Report

CONVINCING_BAYES_FACTOR = 20  # equal layouts reach it, at any look, in at most 5% of experiments
SHIP_LOSS = 0.01  # the share of conversions, or of value, that shipping may be expected to lose
CLEAR_P = 0.005  # thin data and repeat visitors make p < 0.05 too common to call a yes


def decision(report: Report) -> Literal["ship", "keep_going"]:
    return "ship" if _is_settled(report) and not unproven_guardrails(report) else "keep_going"


def unproven_guardrails(report: Report) -> str:
    """Names those that the best layout is not known to keep. Empty if it keeps them all."""
    names = [check.metric for check in report.guardrails if check.status != "holds"]
    return f"the guardrail{'s' * (len(names) > 1)} on {' and '.join(names)}" if names else ""


def verdict(report: Report) -> str:
    text, unproven = _on_the_goal(report), unproven_guardrails(report)
    if unproven and _is_settled(report):
        text = f"Keep going: this layout leads, but the data cannot tell yet whether it keeps {unproven}."
    elif unproven and report.expected_loss is not None:
        text += f" The data cannot tell yet whether this layout keeps {unproven}."
    if report.passed_over:
        broken = " and ".join(check.metric for check in report.passed_over.guardrails if check.status == "breaks")
        reason = f"breaks the guardrail on {broken}" if broken else "has a variant that is ruled out"
        text += f" A layout that may do better on the goal is left out, because it {reason}."
    return text


def _is_settled(report: Report) -> bool:
    return report.winner and report.expected_loss is not None and report.expected_loss <= SHIP_LOSS


def _on_the_goal(report: Report) -> str:
    if report.expected_loss is None:
        lack = "no settled impressions" if not report.impressions else "no outcomes that set one layout against another"
        return f"No winner: there are {lack} yet. Keep going."
    if report.passed_over and not report.winner and report.best == report.control and report.chance_best == 1:
        return "No winner: no layout that keeps the guardrails beats the control. Keep it, or try other variants."
    goal = "value" if report.value else "conversions"
    loss = f"Shipping it now is expected to lose {percent(report.expected_loss)} of {goal} to the true best"
    if report.decision == "ship":
        by_context = any(entry.gain.low > 0 for entry in report.by_context)
        caveat = " Some contexts do better with a layout of their own, which a running bandit gives them." * by_context
        return f"Ship it: layouts differ, and this is the best or close to it. {loss}.{caveat}"
    if report.winner:
        return f"Keep going: layouts differ and this one leads. {loss}; wait for {SHIP_LOSS:.0%} or less."
    if report.layouts_differ:
        return "No winner: layouts differ, but none that may be served is clearly ahead over all traffic. Keep going."
    if report.expected_loss <= SHIP_LOSS:
        return (
            "No winner: the data cannot tell the layouts apart, and any difference is probably small. "
            "Keep going, or try bolder variants."
        )
    return "No winner: the data cannot tell the layouts apart yet. Keep going."


def percent(share: float) -> str:
    return f"{share:.3%}" if 0 < share < 0.001 else f"{share:.2%}"
