"""Whether to ship, and the sentence that says why."""

from typing import Literal

from stream.analysis.result import Report

CONVINCING_BAYES_FACTOR = 20  # equal layouts reach it, at any look, in at most 5% of experiments
SHIP_LOSS = 0.01  # the share of conversions that shipping may be expected to lose
CLEAR_P = 0.005  # thin data and repeat visitors make p < 0.05 too common to call a yes


def decision(winner: bool, expected_loss: float) -> Literal["ship", "keep_going"]:
    return "ship" if winner and expected_loss <= SHIP_LOSS else "keep_going"


def verdict(report: Report) -> str:
    if report.expected_loss is None:
        lack = "no settled impressions" if not report.impressions else "no outcomes that set one layout against another"
        return f"No winner: there are {lack} yet. Keep going."
    loss = f"Shipping it now is expected to lose {percent(report.expected_loss)} of conversions to the true best"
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
